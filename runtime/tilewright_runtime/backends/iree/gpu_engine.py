"""Runs a program with a GPU through IREE's runtime. Its weights go there once, as this starts."""

import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tilewright_runtime import tensors
from tilewright_runtime.backends.iree.gpu_memory import open_gpu
from tilewright_runtime.backends.iree.instance import IREE_FAILURES, Instance, failed_call
from tilewright_runtime.backends.iree.memory import HOST, Memory
from tilewright_runtime.dtypes import DType
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.format.manifest import Manifest
from tilewright_runtime.format.signature import INITIAL_STATE
from tilewright_runtime.gpus.tensor import DeviceMemory, DeviceTensor, leads_to_torch
from tilewright_runtime.system.cpu import check_runs_here
from tilewright_runtime.tracing.log import EventLog

_CUDA = "cuda"
_Destination: TypeAlias = DeviceMemory | str | None
"""Where a result goes: into a `DeviceTensor`, to PyTorch's `cuda` device, or to the host."""


class GpuEngine:
    def __init__(self, artifact: Artifact, workers: int, log: EventLog | None) -> None:
        self._manifest = manifest = artifact.manifest
        assert manifest.gpu is not None
        self._signature, threads = manifest.signature, workers if manifest.target else 0
        if manifest.target is not None:
            check_runs_here(manifest.target)
        self._gpu = open_gpu(manifest.gpu, threads)
        with self._gpu.turn():
            self._instance = Instance(artifact, self._gpu.binding, threads > 1, log)
        self._entries = {
            name: (each, self._instance.function(name), [x.dtype for x in each.signature.results])
            for name, each in manifest.by_entry().items()
        }

    def memory_of(self, operand: int, manifest: Manifest | None = None) -> Memory:
        """Of the first entry point, unless told."""
        return HOST if operand in (manifest or self._manifest).cpu_operands else self._gpu

    def run(
        self, entry: str, operands: Sequence[Any], log: EventLog | None = None, keep: bool = False
    ) -> list[Any]:
        """As `Engine.run`, but with `keep` the outputs stay on the GPU.

        If an argument is on PyTorch's `cuda` device, so are the outputs. The new value of a changed
        argument comes back to where the old one was.
        """
        manifest, function, dtypes = self._entries[entry]
        signature, count = manifest.signature, len(manifest.signature.inputs)
        arguments, views = operands[:count], list(operands)
        wants_torch = any(map(leads_to_torch, arguments)) if arguments else "torch" in sys.modules
        on_cuda = _CUDA if any(map(tensors.is_on_cuda, arguments)) else None
        destinations: list[_Destination] = [self._gpu if keep else on_cuda] * len(signature.outputs)
        destinations += [_destination_of(arguments[at]) for at in signature.updates if at < count]
        try:
            with self._gpu.turn():
                for at, spec in enumerate(signature.inputs):
                    views[at] = self._view_in(
                        self.memory_of(at, manifest), arguments[at], spec.dtype
                    )
                    if log:
                        log.argument(at, arguments[at], views[at])
                self._gpu.wait_for_torch()
                results = self._instance.call(function, views, len(dtypes), log)
            for at, (view, dtype) in enumerate(zip(results, dtypes, strict=True)):
                memory = HOST if at in manifest.cpu_results else self._gpu
                destination = destinations[at] if at < len(destinations) else memory
                is_read = destination is not memory
                if at in manifest.borrowed and (memory is HOST or not is_read):
                    view = memory.copy(view, dtype)
                if at >= len(destinations):
                    results[at] = view
                    continue
                results[at] = self._delivered(memory, view, dtype, destinations[at], wants_torch)
                if log:
                    is_kept = not is_read or (destination == _CUDA and memory is self._gpu)
                    log.result(at, tensors.as_view(view).byte_length, stays=is_kept)
        except IREE_FAILURES as error:
            raise failed_call(error) from error
        return results

    def upload(self, tensor: Any, dtype: DType) -> DeviceTensor:
        try:
            view = self._view_in(self._gpu, tensor, dtype)
            if tensors.is_on_cuda(tensor):
                self._gpu.wait_for_torch()
                view = self._gpu.copy(view, dtype)
            return DeviceTensor(self._gpu, view, dtype, leads_to_torch(tensor))
        except IREE_FAILURES as error:
            raise failed_call(error) from error

    def initial_state(self) -> list[np.ndarray]:
        dtypes = [spec.dtype for spec in self._signature.state]
        with self._gpu.turn():
            views = self._instance.call(self._instance.function(INITIAL_STATE), [], len(dtypes))
        return list(map(self._gpu.read, views, dtypes))

    def _view_in(self, memory: Memory | DeviceMemory, tensor: Any, dtype: DType) -> Any:
        if isinstance(tensor, DeviceTensor):
            return tensor.view if tensor.memory is memory else memory.adopt(tensor.numpy(), dtype)
        if tensors.is_on_cuda(tensor):
            view = self._gpu.borrow(tensor, dtype)
            if memory is self._gpu:
                return view
            tensor = tensor.cpu()
        return memory.adopt(tensors.checked_array(tensor, dtype), dtype)

    def _delivered(
        self,
        memory: Memory | DeviceMemory,
        view: Any,
        dtype: DType,
        destination: _Destination,
        wants_torch: bool,
    ) -> Any:
        if destination is None:
            array = memory.read(view, dtype)
            return tensors.as_torch(array) if wants_torch else array
        target = self._gpu if isinstance(destination, str) else destination
        if target is not memory:
            view = target.adopt(memory.read(view, dtype), dtype)
        if destination == _CUDA:
            return self._gpu.lend(view, dtype)
        return DeviceTensor(target, view, dtype, wants_torch)


def _destination_of(tensor: Any) -> _Destination:
    if isinstance(tensor, DeviceTensor):
        return tensor.memory
    return _CUDA if tensors.is_on_cuda(tensor) else None
