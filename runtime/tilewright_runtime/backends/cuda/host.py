"""Runs a program's host code, and serves its requests for memory, copies and launches."""

import ctypes
import re
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np

from tilewright_runtime.backends.cuda.abi import Channel, Request, Row
from tilewright_runtime.backends.cuda.arena import Arena
from tilewright_runtime.backends.cuda.launches import Launcher
from tilewright_runtime.backends.cuda.memory import Block, CudaMemory
from tilewright_runtime.backends.native.abi import Step
from tilewright_runtime.backends.native.images import Image
from tilewright_runtime.backends.native.library import Words, words
from tilewright_runtime.backends.runner import FAILED_CALL
from tilewright_runtime.errors import RunError
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.gpus.cuda_driver import cu

_OPERAND_COUNT = 4
_ENTER = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)
_SERVE = ctypes.PYFUNCTYPE(None, ctypes.c_int64)
_MEMSETS = {1: "cuMemsetD8Async", 2: "cuMemsetD16Async", 4: "cuMemsetD32Async"}

AllocateResult = Callable[[int, Sequence[int]], int]
"""A function that takes a size and the live addresses, and returns the address of a block."""


class HostCode:
    """A program's mapped host code, with the memory that it holds. Use needs the device's turn."""

    def __init__(self, artifact: Artifact, memory: CudaMemory) -> None:
        assert artifact.cuda_host is not None
        manifest, self._memory = artifact.manifest, memory
        file = np.frombuffer(artifact.contents, np.uint8).ctypes.data
        image, weights = Image(artifact.cuda_host), words(file + at for at, _ in manifest.constants)
        self._enter, self._kept = _ENTER(image.entry), [artifact.contents, image, weights]
        self._launcher = launcher = Launcher(memory, manifest.cuda_kernels, file)
        self._channel = channel = words([0] * (Channel.OPERANDS + _OPERAND_COUNT))
        channel[Channel.WEIGHTS] = ctypes.addressof(weights)
        channel[Channel.QUEUE] = launcher.queue.ctypes.data
        channel[Channel.ROW_WORDS] = launcher.queue.shape[1]
        self._server, self._uploads = _Server(channel), dict[tuple[int, int], int]()
        self.arena, self._state_count = Arena(memory), len(manifest.signature.state)
        self.steps: list[list[int]] | None = None
        """The five words of each `Step` so far while a call is traced, and otherwise None."""
        self._allocate_result: AllocateResult | None = None

    def run(
        self,
        entry: int,
        inputs: Words | None = None,
        results: Words | None = None,
        allocate_result: AllocateResult | None = None,
    ) -> None:
        """Starts an entry point's work.

        Its results lie in the arena, unless there is an allocator.
        """
        self._allocate_result, self._server.host = allocate_result, self
        try:
            if self._enter(self._channel, entry, inputs, results):
                raise self._server.failure.pop()
            self._submit()
        finally:
            self._channel[Channel.QUEUED] = 0
            self._allocate_result = self._server.host = None

    def state_addresses(self) -> list[int]:
        return _words_at(self._channel[Channel.GLOBALS], self._state_count)

    def serve(self, request: int, a: int, b: int, c: int, d: int) -> int:
        """Carries out a `Request`, and returns its answer, which is never 0."""
        if request == Request.ACQUIRE:
            start, address = self._now(), self._acquire(a, b, _words_at(c, d) if d else ())
            self._record(a, address, b, start)
            return address
        if request == Request.UPLOAD:
            return self._upload(a, b)
        if request == Request.FAIL:
            raise RunError(FAILED_CALL + _printed(ctypes.string_at(a), [b, c]))
        self._submit()
        start = self._now()
        if request == Request.COPY:
            cu.cuMemcpyAsync(a, b, c, self._memory.stream)
            self._record(Step.COPY, a, c, start)
        elif request == Request.FILL:
            self._fill(a, b, c)
            self._record(Step.FILL, a, c, start)
        elif request == Request.WAIT:
            self._memory.wait()
        return 1

    def _acquire(self, kind: int, size: int, live: Sequence[int]) -> int:
        if kind == Step.RESULT and self._allocate_result:
            return self._allocate_result(size, live)
        if kind == Step.GLOBALS:
            self._kept.append(table := ctypes.create_string_buffer(size or 1))
            return ctypes.addressof(table)
        if kind == Step.PERSISTENT:
            self._fill(address := self._keep(self._memory.allocate_lasting(size)), 0, size)
            return address
        return self.arena.acquire(kind, size, live, self._submit)

    def _upload(self, source: int, length: int) -> int:
        """Returns a constant's address on the device. It is copied once, even if each call asks."""
        if (source, length) not in self._uploads:
            address = self._keep(self._memory.allocate_lasting(length))
            cu.cuMemcpyHtoDAsync_v2(address, source, length, self._memory.stream)
            self._uploads[source, length] = address
        return self._uploads[source, length]

    def _keep(self, block: Block) -> int:
        self._kept.append(block)
        return block.address

    def _fill(self, target: int, pattern: int, length: int) -> None:
        """Fills memory with an element of up to four bytes.

        For longer ones IREE launches a kernel.
        """
        contents = pattern.to_bytes(8, "little", signed=True)
        width = next(each for each in _MEMSETS if contents == contents[:each] * (8 // each))
        if length:
            element = int.from_bytes(contents[:width], "little")
            getattr(cu, _MEMSETS[width])(target, element, length // width, self._memory.stream)

    def _submit(self) -> None:
        count, self._channel[Channel.QUEUED] = self._channel[Channel.QUEUED], 0
        if count and self.steps is None:
            self._launcher.submit(count)
        elif count and self.steps is not None:
            lengths = [round(each * 1e9) for each in self._launcher.submit_timed(count)]
            start, numbers = self._now() - sum(lengths), self._launcher.queue[:, Row.DISPATCH]
            for number, length in zip(numbers.tolist(), lengths, strict=False):
                self.steps.append([Step.LAUNCH, number, 1, start, start := start + length])

    def _now(self) -> int:
        """Returns the time once the device has finished its work, or 0 outside a trace."""
        if self.steps is None:
            return 0
        self._memory.wait()
        return time.monotonic_ns()

    def _record(self, step: int, subject: int, size: int, start: int) -> None:
        if self.steps is not None:
            self.steps.append([step, subject, size, start, self._now()])


class _Server:
    """The function that host code calls. It keeps an exception until the host code has returned.

    A signal that arrives during native code raises its exception at Python's next instruction. In a
    plain function that would come before any `try`, and ctypes would swallow it. So the function
    resumes a generator, which is inside its `try` already.
    """

    def __init__(self, channel: Words) -> None:
        self.host: HostCode | None = None
        """The running host code, or None between calls, since a cycle would keep its memory alive.
        """
        self.failure: list[BaseException] = []
        next(requests := self._serve(channel))
        self._function = _SERVE(requests.send)
        channel[Channel.SERVE] = ctypes.cast(self._function, ctypes.c_void_p).value or 0

    def _serve(self, channel: Words) -> Generator[None, int, None]:
        while True:
            try:
                while True:
                    request = yield
                    assert self.host is not None
                    channel[Channel.ANSWER] = self.host.serve(request, *channel[Channel.OPERANDS :])
            except GeneratorExit:
                raise
            except BaseException as error:
                self.failure, channel[Channel.ANSWER] = [error], 0


def _words_at(address: int, count: int) -> list[int]:
    return (ctypes.c_int64 * count).from_address(address)[:]


def _printed(pattern: bytes, values: list[Any]) -> str:
    text = pattern.decode(errors="replace")
    return re.sub("%(%|ld)", lambda x: "%" if x[1] == "%" else str(values.pop(0)), text)
