"""Runs a program through IREE's runtime: on a GPU, on the CPU, or split between the two."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tilewright_runtime import tensors
from tilewright_runtime.backends.iree import devices
from tilewright_runtime.backends.iree.gpu_memory import open_gpu
from tilewright_runtime.backends.iree.instance import IREE_FAILURES, Instance, cause
from tilewright_runtime.backends.iree.memory import HOST, Memory, as_view
from tilewright_runtime.backends.iree.profiling.drivers import traced_call
from tilewright_runtime.backends.runner import FAILED_CALL, Runner
from tilewright_runtime.dtypes import DType
from tilewright_runtime.errors import RunError
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.format.manifest import CPU, GPU, Manifest
from tilewright_runtime.format.signature import INITIAL_STATE
from tilewright_runtime.gpus.tensor import DeviceMemory, DeviceTensor, returns_torch
from tilewright_runtime.system.locks import exclusive, fork_safe_lock
from tilewright_runtime.tracing.log import EventLog

# The status that IREE gives to a `cf.assert` that fails.
_FAILED_CHECK = "FAILED_PRECONDITION"
_CUDA = "cuda"
_Destination: TypeAlias = DeviceMemory | str | None
"""The place for a result: a `DeviceTensor`'s memory, PyTorch's `cuda` device, or the host."""

_tracing_lock = fork_safe_lock()
"""The lock of the traced CPU devices. A device that records can serve nobody else."""


class IreeRunner(Runner):
    """Keeps the state in IREE's buffers, which each call takes after its arguments and returns."""

    def __init__(self, artifact: Artifact, threads: int, log: EventLog | None) -> None:
        super().__init__(artifact)
        manifest, signature = self._manifest, self._manifest.signature
        self._artifact, self._threads = artifact, threads if manifest.target else 0
        self._gpu = open_gpu(manifest.gpu, self._threads) if manifest.gpu else None
        self._memories: dict[str, Memory] = {CPU: HOST, GPU: self._gpu or HOST}
        self._instances: dict[bool, Instance] = {}
        self._instance(log)
        self._parts = [
            (self._memories[manifest.device_of_operand(at)], spec.dtype)
            for at, spec in enumerate(signature.state, len(signature.inputs))
        ]
        """The memory and the dtype of each part of the state."""
        # The host's zeros take no memory until they are written to.
        self._state = [
            memory.adopt(tensors.aligned_zeros(spec.static_shape, dtype.numpy), dtype)
            for (memory, dtype), spec in zip(self._parts, signature.state, strict=True)
        ]
        self._restore_values()

    def run(
        self, entry: str, arguments: Sequence[Any], log: EventLog | None, keep: bool
    ) -> list[Any]:
        self._check_once(entry, arguments)
        manifest, instance = self._views[entry], self._instance(log)
        try:
            with self._turn(log):
                views = [self._argument(manifest, at, x, log) for at, x in enumerate(arguments)]
                if self._gpu:
                    self._gpu.wait_for_torch()
                count = len(manifest.signature.results)
                call = partial(instance.call, entry, views + self._state, count)
                results = traced_call(log, instance.binding, call) if log else call()
            return self._deliver(manifest, arguments, results, log, keep)
        except IREE_FAILURES as error:
            raise RunError(FAILED_CALL + cause(error)) from error

    def upload(self, tensor: Any, dtype: DType) -> DeviceTensor:
        assert self._gpu is not None
        try:
            view = self._view_in(self._gpu, tensor, dtype)
            if tensors.is_on_cuda(tensor):
                self._gpu.wait_for_torch()
                view = self._gpu.copy(view, dtype)
            return DeviceTensor(self._gpu, view, dtype, returns_torch([tensor]))
        except IREE_FAILURES as error:
            raise RunError(FAILED_CALL + cause(error)) from error

    def wrote_nothing(self, error: RunError) -> bool:
        return self._precedes_writes(_FAILED_CHECK in str(error.__cause__))

    def reset(self) -> None:
        for position in self._manifest.signature.zeroed:
            self.write(position, None)
        self._restore_values()

    def save(self) -> list[np.ndarray]:
        parts = zip(self._parts, self._state, strict=True)
        return [memory.read(view, dtype).copy() for (memory, dtype), view in parts]

    def write(self, position: int, values: np.ndarray | None) -> None:
        memory, dtype = self._parts[position]
        self._state[position] = memory.refill(self._state[position], dtype, values)

    def after_fork(self) -> None:
        """Abandons the instances, since freeing one would wait for the parent's threads."""
        devices.immortal(self._instances)
        self._instances = {}

    def _instance(self, log: EventLog | None) -> Instance:
        """Loads the module on first use. On the CPU, traced calls need a device of their own."""
        is_traced = log is not None and self._gpu is None
        if is_traced not in self._instances:
            with self._turn(log):
                binding = self._gpu.binding if self._gpu else devices.cpu(self._threads, is_traced)
                has_workers = is_traced or self._threads > 1
                self._instances[is_traced] = Instance(self._artifact, binding, has_workers, log)
        return self._instances[is_traced]

    def _turn(self, log: EventLog | None) -> AbstractContextManager[Any]:
        """Returns the lock of the devices, if they serve only one program at a time."""
        if self._gpu:
            return self._gpu.turn()
        return exclusive(_tracing_lock) if log else nullcontext()

    def _restore_values(self) -> None:
        """Writes the first values of the parts of the state that do not start as zeros."""
        if len(zeroed := self._manifest.signature.zeroed) < len(self._state):
            with self._turn(None):
                views = self._instance(None).call(INITIAL_STATE, [], len(self._state))
            for at, (view, (_, dtype)) in enumerate(zip(views, self._parts, strict=True)):
                if at not in zeroed:
                    self.write(at, (self._gpu or HOST).read(view, dtype))

    def _argument(self, manifest: Manifest, at: int, given: Any, log: EventLog | None) -> Any:
        """Returns a view of an argument in the memory from which the entry point reads it."""
        memory = self._memories[manifest.device_of_operand(at)]
        view = self._view_in(memory, given, dtype := manifest.signature.inputs[at].dtype)
        if log:
            with log.paused():
                on_cuda = memory is not HOST and tensors.is_on_cuda(given)
                is_there = on_cuda or getattr(given, "view", None) is view
                is_shared = memory is HOST and tensors.overlap(given, HOST.read(view, dtype))
                log.argument(at, view.byte_length, is_there=is_there, is_shared=is_shared)
        return view

    def _view_in(self, memory: Memory, tensor: Any, dtype: DType) -> Any:
        if self._gpu and isinstance(tensor, DeviceTensor):
            is_there = tensor.memory is self._gpu and memory is self._gpu
            return tensor.view if is_there else memory.adopt(tensor.numpy(), dtype)
        if self._gpu and tensors.is_on_cuda(tensor):
            view = self._gpu.borrow(tensor, dtype)
            if memory is self._gpu:
                return view
            tensor = tensor.cpu()
        return memory.adopt(tensors.checked_array(tensor, dtype), dtype)

    def _deliver(
        self,
        manifest: Manifest,
        arguments: Sequence[Any],
        views: list[Any],
        log: EventLog | None,
        keep: bool,
    ) -> list[Any]:
        """Makes the caller's tensors of what the entry point returned, and keeps the new state."""
        signature, is_torch = manifest.signature, returns_torch(arguments)
        on_cuda = _CUDA if self._gpu and any(map(tensors.is_on_cuda, arguments)) else None
        destinations: list[_Destination] = [self._gpu if keep else on_cuda] * len(signature.outputs)
        destinations += [_destination_of(arguments[at]) for at in signature.changed]
        for at, (view, spec) in enumerate(zip(views, signature.results, strict=True)):
            memory: Any = self._memories[manifest.device_of_result(at)]
            stays = at >= len(destinations) or destinations[at] is memory
            is_borrowed = at in manifest.borrowed
            if is_borrowed and (memory is HOST or stays):
                views[at] = view = memory.copy(view, spec.dtype)
            if at < len(destinations):
                view = as_view(view)
                views[at] = self._tensor(memory, view, spec.dtype, destinations[at], is_torch)
                if log:
                    stays |= destinations[at] == _CUDA and memory is not HOST
                    is_shared = memory is HOST and not is_borrowed
                    log.result(at, view.byte_length, stays=stays, is_shared=is_shared)
        self._state = views[len(destinations) :]
        return views[: len(destinations)]

    def _tensor(
        self, memory: Any, view: Any, dtype: DType, destination: _Destination, is_torch: bool
    ) -> Any:
        if destination is None:
            array = memory.read(view, dtype)
            return tensors.as_torch(array) if is_torch else array
        assert self._gpu is not None
        target = self._gpu if isinstance(destination, str) else destination
        if target is not memory:
            view = target.adopt(memory.read(view, dtype), dtype)
        if destination == _CUDA:
            return self._gpu.lend(view, dtype)
        return DeviceTensor(target, view, dtype, is_torch)


def _destination_of(tensor: Any) -> _Destination:
    if isinstance(tensor, DeviceTensor):
        return tensor.memory
    return _CUDA if tensors.is_on_cuda(tensor) else None
