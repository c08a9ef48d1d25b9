"""A program's module, instantiated on one device."""

import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from iree.runtime import _binding as hal

from tilewright_runtime import tensors
from tilewright_runtime.artifact import Artifact
from tilewright_runtime.devices import inline_device, vm_instance
from tilewright_runtime.errors import ArgumentError, LoadError, RunError
from tilewright_runtime.scheduling import wait_politely
from tilewright_runtime.signature import INITIAL_STATE

# The Python exceptions that IREE's status codes become.
_IREE_FAILURES = (RuntimeError, ValueError, IndexError, MemoryError)


class Engine:
    def __init__(self, artifact: Artifact, device: Any) -> None:
        self._device = device
        signature = artifact.manifest.signature
        self._arguments = [spec.dtype for spec in signature.inputs]
        self._state = [spec.dtype for spec in signature.state]
        self._results = [spec.dtype for spec in signature.outputs]
        self._results += [self._arguments[x] for x in signature.updates if x < len(self._arguments)]
        self._borrowed = artifact.manifest.borrowed
        self._lock = threading.Lock()  # a VM context serves one call at a time
        instance = vm_instance()
        try:
            # VmModule.mmap wants a writable file, so the mapping is our own.
            self._module = hal.VmModule.wrap_buffer(instance, artifact.contents)
            modules = [hal.create_hal_module(instance, device), self._module]
            self._context = hal.VmContext(instance, modules)
        except _IREE_FAILURES as error:
            raise LoadError(f"IREE cannot load the program: {error}") from error
        self._main = self._module.lookup_function("main")
        invoke = self._context.invoke
        self._invoke = invoke if device is inline_device() else wait_politely(invoke)

    def run(self, operands: Sequence[Any]) -> list[Any]:
        """Runs checked arguments, followed by the state's buffer views, which come back as such.

        The results are torch tensors if any argument is one. With no arguments to go by, they are
        if the caller uses torch.
        """
        device, wants_torch = self._device, not self._arguments and "torch" in sys.modules
        count = len(self._results) + len(self._state)
        inputs, outputs = hal.VmVariantList(len(operands)), hal.VmVariantList(count)
        try:
            for operand, dtype in zip(operands, self._arguments, strict=False):
                if tensors.is_torch(operand):
                    wants_torch = True
                    inputs.push_ref(tensors.from_torch(device, operand, dtype))
                elif isinstance(operand, np.ndarray | np.generic):
                    inputs.push_ref(tensors.from_numpy(device, operand, dtype))
                else:
                    kind = type(operand).__name__
                    raise ArgumentError(f"expected a numpy array or a torch tensor, got {kind}")
            for view in operands[len(self._arguments) :]:
                inputs.push_ref(view)
            with self._lock:
                self._invoke(self._main, inputs, outputs)
        except _IREE_FAILURES as error:
            raise RunError(f"the call failed: {_cause(error)}") from error
        results = list(map(outputs.get_as_ref, range(count)))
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
                dtype = self._state[index - len(self._results)]
                copy = tensors.copy(tensors.to_numpy(tensors.as_view(results[index]), dtype))
                results[index] = tensors.from_numpy(device, copy, dtype)
        return results

    def initial_state(self) -> list[np.ndarray]:
        dtypes = self._state
        outputs = hal.VmVariantList(len(dtypes))
        with self._lock:
            self._invoke(self._module.lookup_function(INITIAL_STATE), hal.VmVariantList(0), outputs)
        return [
            tensors.to_numpy(outputs.get_as_object(index, hal.HalBufferView), dtype)
            for index, dtype in enumerate(dtypes)
        ]


def _cause(error: Exception) -> str:
    """IREE's message without the C source location before it and the VM stack after it."""
    parts = str(error).splitlines()[0].split("; ")
    causes = [part for part in parts[1:] if part and not part.startswith("while ")]
    return ": ".join(causes) or parts[0]
