"""Runs a program that is all for the CPU, on the caller's own memory."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright_runtime import tensors
from tilewright_runtime.backends.iree.devices import bind
from tilewright_runtime.backends.iree.instance import IREE_FAILURES, Instance, failed_call
from tilewright_runtime.backends.iree.memory import HOST
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.format.manifest import CPU
from tilewright_runtime.format.signature import INITIAL_STATE
from tilewright_runtime.tracing.log import EventLog


class Engine:
    def __init__(
        self, artifact: Artifact, device: Any, has_workers: bool, log: EventLog | None = None
    ) -> None:
        self._device = device
        signature = artifact.manifest.signature
        self._arguments = [spec.dtype for spec in signature.inputs]
        self._state = [spec.dtype for spec in signature.state]
        self._results = [spec.dtype for spec in signature.outputs]
        self._results += [self._arguments[x] for x in signature.updates if x < len(self._arguments)]
        self._borrowed = artifact.manifest.borrowed
        self._instance = Instance(artifact, bind({CPU: device}), has_workers, log)
        self._main = self._instance.function(artifact.manifest.entry)

    def run(self, operands: Sequence[Any], log: EventLog | None = None) -> list[Any]:
        """Runs checked arguments, followed by the state's buffer views, which come back as such.

        The results are torch tensors if any argument is one. With no arguments to go by, they are
        if the caller uses torch.
        """
        device, wants_torch = self._device, not self._arguments and "torch" in sys.modules
        views = list(operands)
        try:
            for at, dtype in enumerate(self._arguments):
                if tensors.is_torch(operand := views[at]):
                    wants_torch = True
                    views[at] = tensors.from_torch(device, operand, dtype)
                else:
                    views[at] = tensors.from_numpy(device, tensors.checked_array(operand), dtype)
                if log:
                    log.argument(at, operand, views[at])
            results = self._instance.call(
                self._main, views, len(self._results) + len(self._state), log
            )
        except IREE_FAILURES as error:
            raise failed_call(error) from error
        for index, dtype in enumerate(self._results):
            view = tensors.as_view(results[index])
            results[index] = (
                tensors.to_torch(device, view, dtype)
                if wants_torch
                else tensors.to_numpy(view, dtype)
            )
        for index in self._borrowed:
            if index < len(self._results):
                results[index] = tensors.copy(results[index])
            else:
                results[index] = HOST.copy(results[index], self._state[index - len(self._results)])
        if log:
            for index in range(len(self._results)):
                log.result(index, results[index].nbytes)
        return results

    def initial_state(self) -> list[np.ndarray]:
        views = self._instance.call(self._instance.function(INITIAL_STATE), [], len(self._state))
        return list(map(HOST.read, views, self._state))
