"""One running copy of a program for the CPU, with its state and its arena."""

import ctypes
import math
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from tilewright_runtime import tensors
from tilewright_runtime.backends.limits import check_size
from tilewright_runtime.backends.native.abi import Entry
from tilewright_runtime.backends.native.images import Image
from tilewright_runtime.backends.native.library import Library, library_of, words
from tilewright_runtime.errors import ArgumentError, RunError
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.format.signature import Signature

_STEP_WORDS = 5


class NativeEntry:
    def __init__(self, library: Library, context: int, number: int, signature: Signature) -> None:
        self._library, self._context, self._signature = library, context, signature
        results = len(signature.results) - len(signature.state)
        self._binding = words([context, len(signature.inputs), results, id(None), number])
        self.call = library.bind(self._binding)
        """Gives None, and does nothing, unless the arguments are plain and dense, and fit."""

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        """The results are torch tensors if any argument is one.

        With no arguments to go by, they are if the caller uses torch.
        """
        if not arguments or (results := self.call(tuple(arguments))) is None:
            return self.run_arrays(self.arrays(arguments), arguments)
        return results

    def arrays(self, arguments: Sequence[Any]) -> tuple[np.ndarray, ...]:
        """Checks the arguments, and gives each as a dense array: over its own memory if it can."""
        signature = self._signature
        self._library.meet_torch()
        check_size(signature, arguments, signature.check(arguments))
        specs = zip(arguments, signature.inputs, strict=True)
        return tuple(tensors.dense_array(each, spec.dtype) for each, spec in specs)

    def run_arrays(self, arrays: tuple[np.ndarray, ...], arguments: Sequence[Any]) -> list[Any]:
        if (results := self.call(arrays)) is None:
            raise ArgumentError(_message(self._library, self._context))
        wants_torch = any(map(tensors.is_torch, arguments)) if arguments else "torch" in sys.modules
        return list(map(tensors.as_torch, results)) if wants_torch else results


class NativeEngine:
    def __init__(self, artifact: Artifact, threads: int) -> None:
        assert artifact.native is not None
        self._state = artifact.manifest.signature.state
        self._library = library = library_of(artifact.native.library)
        start = np.frombuffer(artifact.contents, np.uint8).ctypes.data
        weights = words(start + offset for offset, _ in artifact.manifest.constants)
        host, *kernels = images = [
            *map(Image, [artifact.native.host, *artifact.libraries.values()])
        ]
        places = host.entry, kernels[0].address if kernels else 0, ctypes.addressof(weights)
        if not (context := library("create", *places)):
            raise RunError("no memory is left to start the program")
        # At exit a daemon thread may still be inside a call.
        weakref.finalize(self, library, "destroy", context).atexit = False
        self._context, self._kept = context, (artifact.contents, weights, images)
        library.use_cpus()
        library.meet_torch()
        self.set_threads(threads)
        self._prepare(Entry.INITIALIZE)
        self.entries = {
            name: NativeEntry(library, context, number, each.signature)
            for number, (name, each) in enumerate(artifact.manifest.by_entry().items(), Entry.MAIN)
        }
        """They serve only as long as this engine lives."""
        self.guards_calls = library.guards_calls

    def set_threads(self, threads: int) -> None:
        self._library("set_threads", self._context, threads)

    def reset(self) -> None:
        self._prepare(Entry.RESET)

    def state(self) -> list[np.ndarray]:
        """Over the context's own memory, which lives only as long as this engine."""
        specs = self._state
        table = (ctypes.c_int64 * len(specs)).from_address(
            self._library("state_table", self._context)
        )
        shapes = [cast(tuple[int, ...], spec.shape) for spec in specs]
        return [
            _array_at(address, shape, spec.dtype.numpy)
            for address, shape, spec in zip(table, shapes, specs, strict=True)
        ]

    def is_half_written(self) -> bool:
        """Reads the flag that follows the state's addresses. It needs `guards_calls`."""
        table = self._library("state_table", self._context)
        return bool((ctypes.c_int64 * (len(self._state) + 1)).from_address(table)[-1])

    def inside_call_test(self) -> Callable[[], int]:
        """A function that tells whether its thread is inside a call. It needs `guards_calls`."""
        return self._library.partial("is_inside_call", self._context)

    def start_trace(self) -> None:
        self._library("trace", self._context, 1)

    def end_trace(self) -> list[list[int]]:
        """The words of each `Step`."""
        count = self._library("trace", self._context, 0)
        steps = self._library("steps", self._context)
        return _array_at(steps, (count, _STEP_WORDS), np.dtype(np.int64)).tolist() if count else []

    def after_fork(self) -> None:
        """A thread of the parent may have been inside a call."""
        self._library("after_fork", self._context)

    def _prepare(self, entry: Entry) -> None:
        if self._library("prepare", self._context, entry):
            reason = _message(self._library, self._context)
            raise RunError(f"the program cannot {entry.name.lower()} its state: {reason}")


def _message(library: Library, context: int) -> str:
    return ctypes.string_at(library("message", context)).decode(errors="replace")


def _array_at(address: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memoryview(memory))
