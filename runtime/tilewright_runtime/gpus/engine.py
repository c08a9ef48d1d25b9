"""Runs a program of which some or all is for a GPU. Its weights go there once, as this starts."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright_runtime import tensors
from tilewright_runtime.artifact import Artifact
from tilewright_runtime.cpu import check_runs_here
from tilewright_runtime.dtypes import DType
from tilewright_runtime.gpus.memory import open_gpu
from tilewright_runtime.gpus.tensor import DeviceTensor
from tilewright_runtime.instance import IREE_FAILURES, Instance, failed_call
from tilewright_runtime.memory import HOST, Memory
from tilewright_runtime.signature import INITIAL_STATE
from tilewright_runtime.tracing.log import Log


class GpuEngine:
    def __init__(self, artifact: Artifact, workers: int, log: Log | None) -> None:
        self._manifest = manifest = artifact.manifest
        assert manifest.gpu is not None
        self._signature, threads = manifest.signature, workers if manifest.target else 0
        if manifest.target is not None:
            check_runs_here(manifest.target)
        self._gpu = open_gpu(manifest.gpu, threads)
        with self._gpu.lock:
            self._instance = Instance(artifact, self._gpu.binding, threads > 1, log)
        self._main = self._instance.function("main")
        self._results = [each.dtype for each in self._signature.results]

    def memory_of(self, operand: int) -> Memory:
        return HOST if operand in self._manifest.cpu_operands else self._gpu

    def run(self, operands: Sequence[Any], log: Log | None = None, keep: bool = False) -> list[Any]:
        """As `Engine.run`, but with `keep` the outputs stay on the GPU.

        The new value of a changed argument comes back to where the old one was.
        """
        self._gpu.check_process()
        signature, count = self._signature, len(self._signature.inputs)
        arguments, views = operands[:count], list(operands)
        wants_torch = any(map(_is_torch, arguments)) if arguments else "torch" in sys.modules
        changed = [arguments[at] for at in signature.updates if at < count]
        homes = [self._gpu if keep else None] * len(signature.outputs)
        homes += [each.memory if isinstance(each, DeviceTensor) else None for each in changed]
        try:
            for at, spec in enumerate(signature.inputs):
                views[at] = _view_in(self.memory_of(at), arguments[at], spec.dtype)
                if log:
                    log.argument(at, arguments[at], views[at])
            with self._gpu.lock:
                results = self._instance.call(self._main, views, len(self._results), log)
            for at, (view, dtype) in enumerate(zip(results, self._results, strict=True)):
                memory = HOST if at in self._manifest.cpu_results else self._gpu
                is_read = at < len(homes) and homes[at] is not memory
                if at in self._manifest.borrowed and (memory is HOST or not is_read):
                    view = memory.copy(view, dtype)
                if at >= len(homes):
                    results[at] = view
                elif home := homes[at]:
                    moved = home.adopt(memory.read(view, dtype), dtype) if is_read else view
                    results[at] = DeviceTensor(home, moved, dtype, wants_torch)
                else:
                    array = memory.read(view, dtype)
                    results[at] = tensors.as_torch(array) if wants_torch else array
                if log and at < len(homes):
                    log.result(at, tensors.as_view(view).byte_length, stays=not is_read)
        except IREE_FAILURES as error:
            raise failed_call(error) from error
        return results

    def upload(self, tensor: Any, dtype: DType) -> DeviceTensor:
        try:
            return DeviceTensor(
                self._gpu, _view_in(self._gpu, tensor, dtype), dtype, _is_torch(tensor)
            )
        except IREE_FAILURES as error:
            raise failed_call(error) from error

    def initial_state(self) -> list[np.ndarray]:
        dtypes = [spec.dtype for spec in self._signature.state]
        with self._gpu.lock:
            views = self._instance.call(self._instance.function(INITIAL_STATE), [], len(dtypes))
        return list(map(self._gpu.read, views, dtypes))


def _is_torch(tensor: Any) -> bool:
    return tensor.is_torch if isinstance(tensor, DeviceTensor) else tensors.is_torch(tensor)


def _view_in(memory: Memory, tensor: Any, dtype: DType) -> Any:
    if not isinstance(tensor, DeviceTensor):
        return memory.adopt(tensors.checked_array(tensor, dtype), dtype)
    return tensor.view if tensor.memory is memory else memory.adopt(tensor.numpy(), dtype)
