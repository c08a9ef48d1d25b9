"""Runs a program for the CPU by its own host code, in a context of the native library."""

import ctypes
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright_runtime import tensors
from tilewright_runtime.backends.limits import check_call
from tilewright_runtime.backends.native.abi import Entry
from tilewright_runtime.backends.native.images import Image
from tilewright_runtime.backends.native.library import Library, library_of, words
from tilewright_runtime.backends.native.steps import log_steps
from tilewright_runtime.backends.runner import DirectCall, Runner
from tilewright_runtime.errors import ArgumentError, RunError
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.gpus.tensor import returns_torch
from tilewright_runtime.tracing.log import EventLog

_STEP_WORDS = 5


class NativeRunner(Runner):
    _library_class = Library

    def __init__(self, artifact: Artifact, threads: int, log: EventLog | None) -> None:
        super().__init__(artifact)
        assert artifact.native is not None
        self._library = library = library_of(self._library_class, artifact.native.library)
        start = np.frombuffer(artifact.contents, np.uint8).ctypes.data
        weights = words(start + offset for offset, _ in artifact.manifest.constants)
        host, *kernels = map(Image, [artifact.native.host, *artifact.libraries.values()])
        addresses = host.entry, kernels[0].address if kernels else 0, ctypes.addressof(weights)
        if not (context := library("create", *addresses)):
            raise RunError("no memory is left to start the program")
        # At exit a daemon thread may still be inside a call.
        weakref.finalize(self, library, "destroy", context).atexit = False
        self._context = context
        library.use_cpus()
        library.meet_torch()
        self.set_threads(threads)
        self._prepare(Entry.INITIALIZE)
        bindings = [
            words([context, len(x.signature.inputs), len(x.signature.delivered), id(None), number])
            for number, x in enumerate(self._views.values(), Entry.MAIN)
        ]
        self._calls = dict(zip(self._views, map(library.bind, bindings), strict=True))
        self._kept = artifact.contents, weights, host, kernels, bindings
        if log:
            log.weights()

    def run(
        self, entry: str, arguments: Sequence[Any], log: EventLog | None, keep: bool
    ) -> list[Any]:
        call = self._calls[entry]
        if log is None and arguments and (results := call(tuple(arguments))) is not None:
            return results
        # The host code has declined. Either Python finds the fault and names it, or the arguments
        # only need to become dense arrays.
        signature = self._views[entry].signature
        self._library.meet_torch()
        check_call(signature, arguments)
        specs = zip(arguments, signature.inputs, strict=True)
        arrays = tuple(tensors.dense_array(each, spec.dtype) for each, spec in specs)
        results = call(arrays) if log is None else self._traced(call, arrays, arguments, log)
        if results is None:
            raise ArgumentError(self._message())
        return list(map(tensors.as_torch, results)) if returns_torch(arguments) else results

    def direct_call(self, entry: str) -> DirectCall | None:
        """Returns the entry point's built-in function, which is valid while this runner lives."""
        self.is_inside_direct_call = self._library.partial("is_inside_call", self._context)
        return self._calls[entry]

    def wrote_nothing(self, error: RunError) -> bool:
        *_, is_half_written = self._globals(len(self._manifest.signature.state) + 1)
        return not is_half_written

    def reset(self) -> None:
        self._prepare(Entry.RESET)

    def save(self) -> list[np.ndarray]:
        return [each.copy() for each in self.state()]

    def write(self, position: int, values: np.ndarray) -> None:
        self.state()[position][...] = values

    def set_threads(self, threads: int) -> None:
        self._library("set_threads", self._context, threads)

    def after_fork(self) -> None:
        self._library("after_fork", self._context)

    def state(self) -> list[np.ndarray]:
        """Returns arrays over the state's own memory, which is valid while this runner lives."""
        specs = self._manifest.signature.state
        pairs = zip(self._globals(len(specs)), specs, strict=True)
        return [_array_at(address, x.static_shape, x.dtype.numpy) for address, x in pairs]

    def start_trace(self) -> None:
        self._library("trace", self._context, 1)

    def end_trace(self) -> list[list[int]]:
        """Stops recording, and returns the words of each `Step` since `start_trace`."""
        count = self._library("trace", self._context, 0)
        steps = self._library("steps", self._context)
        return _array_at(steps, (count, _STEP_WORDS), np.dtype(np.int64)).tolist() if count else []

    def _traced(
        self, call: DirectCall, arrays: tuple[Any, ...], arguments: Sequence[Any], log: EventLog
    ) -> list[Any] | None:
        with log.paused():
            for at, (array, argument) in enumerate(zip(arrays, arguments, strict=True)):
                is_aligned = array.ctypes.data % log.manifest.alignments[at] == 0
                is_shared = is_aligned and tensors.overlap(argument, array)
                log.argument(at, array.nbytes, is_shared=is_shared)
            log.residents()
            self.start_trace()
        try:
            results = call(arrays)
        finally:
            with log.paused():
                log_steps(log, self.end_trace())
        for position, result in enumerate(results or []):
            log.result(position, result.nbytes, is_shared=True)
        return results

    def _globals(self, count: int) -> list[int]:
        """Reads the host code's table: the state's addresses, then the flag for half-written."""
        return (ctypes.c_int64 * count).from_address(self._library("state_table", self._context))[:]

    def _prepare(self, entry: Entry) -> None:
        if self._library("prepare", self._context, entry):
            raise RunError(f"the program cannot {entry.name.lower()} its state: {self._message()}")

    def _message(self) -> str:
        return ctypes.string_at(self._library("message", self._context)).decode(errors="replace")


def _array_at(address: int, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memoryview(memory))
