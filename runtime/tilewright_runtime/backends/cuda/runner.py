"""Runs a program that is all on a CUDA device: passes its arguments, and delivers its results."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from tilewright_runtime import tensors
from tilewright_runtime.backends.cuda.host import HostCode
from tilewright_runtime.backends.cuda.memory import DEFAULT_STREAM, CudaMemory, View
from tilewright_runtime.backends.cuda.results import Results
from tilewright_runtime.backends.native.abi import DTYPE_CODES, Entry
from tilewright_runtime.backends.native.library import words
from tilewright_runtime.backends.native.steps import log_steps
from tilewright_runtime.backends.runner import FAILED_CALL, Runner
from tilewright_runtime.dtypes import DType
from tilewright_runtime.errors import LoadError, RunError
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.format.signature import Signature
from tilewright_runtime.gpus import torch_tensors
from tilewright_runtime.gpus.finding import suitable
from tilewright_runtime.gpus.processes import open_once
from tilewright_runtime.gpus.tensor import DeviceTensor, returns_torch
from tilewright_runtime.tracing.log import EventLog

_UNTRACED = nullcontext()
_UPLOADED = -1
"""The arena's kind of block for a copy of an argument. Host code never asks for one."""
_TENSOR_WORDS = 4
"""The words of a tensor's descriptor: its address, dtype and rank, and the address of its shape."""


class _Entry:
    """An entry point, with the descriptors of its arguments and results."""

    def __init__(self, number: int, signature: Signature) -> None:
        self.number, self.signature = number, signature
        self.specs, self.changed = signature.delivered, signature.changed
        self.shapes = [words([0] * len(spec.shape)) for spec in signature.inputs]
        self.inputs = words(
            word
            for spec, shape in zip(signature.inputs, self.shapes, strict=True)
            for word in (0, DTYPE_CODES[spec.dtype.name], len(shape), ctypes.addressof(shape))
        )
        self.blank_results: list[Any] = [0] * (_TENSOR_WORDS * len(self.specs))
        """Cleared descriptors. Host code takes a result with an address for a caller's buffer."""
        self.results = words(self.blank_results)

    def result(self, position: int) -> tuple[int, list[int]]:
        """Returns the address and the shape of a result."""
        address, _, rank, shape = self.results[position * _TENSOR_WORDS :][:_TENSOR_WORDS]
        return address, (ctypes.c_int64 * rank).from_address(shape)[:]


class CudaRunner(Runner):
    def __init__(self, artifact: Artifact, log: EventLog | None) -> None:
        super().__init__(artifact)
        assert artifact.manifest.gpu is not None
        self._memory = memory = open_once(CudaMemory, suitable(artifact.manifest.gpu))
        self._state = artifact.manifest.signature.state
        self._entries = {
            name: _Entry(number, each.signature)
            for number, (name, each) in enumerate(self._views.items(), Entry.MAIN)
        }
        try:
            with memory:
                self._host = HostCode(artifact, memory)
                self._prepare(Entry.INITIALIZE)
        except RunError as error:
            raise LoadError(f"the program cannot be loaded on {memory.gpu.name}: {error}") from None
        if log:
            log.weights()

    def run(
        self, entry: str, arguments: Sequence[Any], log: EventLog | None, keep: bool
    ) -> list[Any]:
        """Runs a call, on PyTorch's current stream if any argument is on its `cuda` device.

        If all the arguments are there, the call returns without waiting for the device.
        """
        self._check_once(entry, arguments)
        point, memory, host = self._entries[entry], self._memory, self._host
        on_cuda = sum(map(tensors.is_on_cuda, arguments))
        stream = torch_tensors.current_stream(memory.gpu) if on_cuda else DEFAULT_STREAM
        results = Results(memory, is_torchs=not keep) if keep or on_cuda else None
        memory.enter(stream)
        try:
            held = self._pass_arguments(point, arguments, log)
            point.results[:] = point.blank_results
            with self._traced(log) if log else _UNTRACED:
                allocate = results.allocate if results else None
                host.run(point.number, point.inputs, point.results, allocate)
            values = self._deliver(point, arguments, results, log)
            if keep or on_cuda < len(held):
                memory.wait()
        finally:
            host.arena.end_call()
            memory.leave()
        return values

    def upload(self, tensor: Any, dtype: DType) -> DeviceTensor:
        memory = self._memory
        if not tensors.is_on_cuda(tensor):
            view = memory.adopt(tensors.checked_array(tensor, dtype), dtype)
            return DeviceTensor(memory, view, dtype, returns_torch([tensor]))
        memory.enter(torch_tensors.current_stream(memory.gpu))
        try:
            dense = torch_tensors.dense(tensor, memory.gpu)
            view = memory.copy(View(dense, dense.data_ptr(), dense.shape, dense.nbytes))
        finally:
            memory.leave()
        return DeviceTensor(memory, view, dtype, is_torch=True)

    def wrote_nothing(self, error: RunError) -> bool:
        # Any error but a failed check is the driver's, which may come after the last write.
        return str(error).startswith(FAILED_CALL) and self._precedes_writes(is_failed_check=True)

    def reset(self) -> None:
        with self._memory:
            self._prepare(Entry.RESET)

    def save(self) -> list[np.ndarray]:
        return [
            self._memory.read(View(self, address, spec.static_shape, 0), spec.dtype)
            for address, spec in zip(self._host.state_addresses(), self._state, strict=True)
        ]

    def write(self, position: int, values: np.ndarray) -> None:
        dense = tensors.dense_array(values, self._state[position].dtype)
        with self._memory:
            self._memory.write(self._host.state_addresses()[position], dense)
            self._memory.wait()

    def _prepare(self, entry: Entry) -> None:
        self._host.run(entry)
        self._memory.wait()
        self._host.arena.clear()

    def _pass_arguments(
        self, entry: _Entry, arguments: Sequence[Any], log: EventLog | None
    ) -> list[Any]:
        """Fills in the descriptors, and returns what must stay alive until the work has started."""
        memory, held, copies = self._memory, [], list[int]()
        for at, (argument, spec) in enumerate(zip(arguments, entry.signature.inputs, strict=True)):
            entry.shapes[at][:] = shape = argument.shape
            is_there = 0 not in shape
            if is_there and tensors.is_on_cuda(argument):
                address = (argument := torch_tensors.dense(argument, memory.gpu)).data_ptr()
            elif is_there and isinstance(argument, DeviceTensor) and argument.memory is memory:
                address = argument.view.address
            else:
                # The kernels take each size to be at least 1; see the pass `allow-empty-tensors`.
                size = spec.byte_length([each or 1 for each in shape])
                copies.append(address := self._host.arena.acquire(_UPLOADED, size, copies))
                if is_there:
                    array = argument.numpy() if isinstance(argument, DeviceTensor) else argument
                    memory.write(address, argument := tensors.dense_array(array, spec.dtype))
            entry.inputs[at * _TENSOR_WORDS] = address
            held.append(argument)
            if log:
                log.argument(at, spec.byte_length(shape), is_there=address not in copies)
        return held

    @contextmanager
    def _traced(self, log: EventLog) -> Iterator[None]:
        log.residents()
        steps = self._host.steps = []
        try:
            yield
        finally:
            self._host.steps = None
            with log.paused():
                log_steps(log, steps)

    def _deliver(
        self, entry: _Entry, arguments: Sequence[Any], results: Results | None, log: EventLog | None
    ) -> list[Any]:
        """Makes the caller's tensors. A changed argument's new value goes where the old one is."""
        memory, values = self._memory, []
        is_torch = returns_torch(arguments)
        outputs = len(entry.signature.outputs)
        for at, spec in enumerate(entry.specs):
            address, shape = entry.result(at)
            old = arguments[entry.changed[at - outputs]] if at >= outputs else None
            view = View(None, address, shape, spec.byte_length(shape))
            if results and (old is None or results.suits(old)):
                value = results.tensor(view, spec.dtype, is_torch)
            elif tensors.is_on_cuda(old):
                value = tensors.as_torch(memory.read(view, spec.dtype))
            elif isinstance(old, DeviceTensor):
                if old.memory is memory:
                    view = memory.copy(view)
                else:
                    view = old.memory.adopt(memory.read(view, spec.dtype), spec.dtype)
                value = DeviceTensor(old.memory, view, spec.dtype, is_torch)
            else:
                array = memory.read(view, spec.dtype)
                value = tensors.as_torch(array) if is_torch else array
            values.append(value)
            if log:
                stays = isinstance(value, DeviceTensor) or tensors.is_on_cuda(value)
                log.result(at, view.byte_length, stays=stays)
        return values
