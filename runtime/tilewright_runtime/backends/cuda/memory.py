"""One CUDA device's memory and its order of work, which all the programs of a process share."""

from __future__ import annotations

import struct
import sys
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_uint64
from functools import partial
from typing import NamedTuple

import numpy as np

from tilewright_runtime import tensors
from tilewright_runtime.dtypes import DType
from tilewright_runtime.errors import UsageError
from tilewright_runtime.format.gpu_info import Present
from tilewright_runtime.gpus import cuda_driver as driver
from tilewright_runtime.gpus.cuda_driver import cu, obtain
from tilewright_runtime.gpus.processes import claim_gpus, has_lost_gpus

DEFAULT_STREAM = 0
# The pool keeps freed memory for later calls, until it holds this share of the device's. The driver
# takes that memory back when another library of the process needs it.
_POOL_SHARE = 8
# CUmemPoolProps, for pinned memory on a device, and the attribute that holds the pool's limit.
_POOL_PROPERTIES, _RELEASE_THRESHOLD = struct.Struct("=iiii72x"), 4
_EVENT_WITHOUT_TIMING = 2
# A smaller block goes back to the pool with the next allocation, which saves taking a turn for it.
_SMALL_BYTES = 16 << 20


class Block:
    """An allocation, which is freed with the last reference to it."""

    __slots__ = ("_free", "address", "size")

    def __init__(self, address: int, size: int, free: Callable[[int], None]) -> None:
        self.address, self.size, self._free = address, size, free

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and not has_lost_gpus():
            self._free(self.address)


class View(NamedTuple):
    """A dense tensor on the device."""

    owner: object
    """The object that keeps the memory alive."""
    address: int
    shape: Sequence[int]
    byte_length: int


class CudaMemory:
    """A device's memory and stream. Between `enter` and `leave`, one thread has both to itself."""

    def __init__(self, gpu: Present) -> None:
        self.gpu, self.stream = gpu, DEFAULT_STREAM
        self._context, self._lock = driver.Context(gpu), threading.RLock()
        self._outer_contexts: list[int] = []
        self._dropped: list[int] = []
        with self:
            properties = _POOL_PROPERTIES.pack(1, 0, 1, gpu.number)
            self._pool = obtain(cu.cuMemPoolCreate, properties)
            limit = c_uint64(driver.memory_bytes(gpu) // _POOL_SHARE)
            cu.cuMemPoolSetAttribute(self._pool, _RELEASE_THRESHOLD, byref(limit))
            self._last_work = obtain(cu.cuEventCreate, _EVENT_WITHOUT_TIMING)

    def enter(self, stream: int = DEFAULT_STREAM) -> None:
        """Begins a turn on a stream. A turn inside another keeps that one's stream."""
        claim_gpus()
        self._lock.acquire()
        self._outer_contexts.append(0)
        try:
            self._outer_contexts[-1] = self._context.enter()
            if len(self._outer_contexts) == 1 and (stream or self.stream):
                self._follow_last_turn(stream)
        except BaseException:
            self._end_turn()
            raise

    def leave(self) -> None:
        try:
            # The stream is the caller's, who may destroy it before the next turn.
            if self.stream != DEFAULT_STREAM:
                cu.cuEventRecord(self._last_work, self.stream)
        finally:
            self._end_turn()

    __enter__ = enter

    def __exit__(self, *_exception: object) -> None:
        self.leave()

    def wait(self) -> None:
        cu.cuStreamSynchronize(self.stream)

    def allocate(self, size: int) -> Block:
        """Takes memory from the pool, in the order of the stream."""
        while self._dropped:
            cu.cuMemFreeAsync(self._dropped.pop(), self.stream)
        address = obtain(cu.cuMemAllocFromPoolAsync, size or 1, self._pool, self.stream)
        return Block(
            address, size, self._dropped.append if size < _SMALL_BYTES else self._give_back
        )

    def allocate_lasting(self, size: int) -> Block:
        """Takes memory outside the pool, whose limit would count it."""
        address = obtain(cu.cuMemAlloc_v2, size or 1)
        return Block(address, size, partial(self._free, cu.cuMemFree_v2))

    def allocate_pinned(self, size: int) -> Block:
        address = obtain(cu.cuMemHostAlloc, size or 1, 0)
        return Block(address, size, partial(self._free, cu.cuMemFreeHost))

    def write(self, address: int, array: np.ndarray) -> None:
        """Starts to copy a dense array. It must not change before the next `wait`."""
        if array.size:
            cu.cuMemcpyHtoDAsync_v2(address, array.ctypes.data, array.nbytes, self.stream)

    def adopt(self, array: np.ndarray, dtype: DType) -> View:
        with self:
            block = self.allocate_lasting(array.nbytes)
            self.write(block.address, dense := tensors.dense_array(array, dtype))
            self.wait()
        return View(block, block.address, dense.shape, dense.nbytes)

    def read(self, view: View, dtype: DType) -> np.ndarray:
        array = tensors.aligned_empty(view.shape, dtype.numpy)
        with self:
            if array.size:
                cu.cuMemcpyDtoHAsync_v2(array.ctypes.data, view.address, array.nbytes, self.stream)
            self.wait()
        return array

    def copy(self, view: View) -> View:
        with self:
            block = self.allocate_lasting(view.byte_length)
            if view.byte_length:
                cu.cuMemcpyAsync(block.address, view.address, view.byte_length, self.stream)
            self.wait()
        return view._replace(owner=block, address=block.address)

    def _give_back(self, address: int) -> None:
        with self:
            cu.cuMemFreeAsync(address, self.stream)

    def _free(self, free: Callable[[int], None], address: int) -> None:
        with self:
            self.wait()
            free(address)

    def _follow_last_turn(self, stream: int) -> None:
        """Makes a new stream wait for the last turn's, since programs reuse memory from call to
        call."""
        cu.cuStreamIsCapturing(stream, byref(is_capturing := c_int()))
        if is_capturing.value:
            raise UsageError(
                "a program cannot be captured in a CUDA graph, since its working memory may move; "
                "call it directly, and it replays graphs of its own"
            )
        if stream != self.stream:
            if self.stream == DEFAULT_STREAM:
                cu.cuEventRecord(self._last_work, DEFAULT_STREAM)
            cu.cuStreamWaitEvent(stream, self._last_work, 0)
            self.stream = stream

    def _end_turn(self) -> None:
        try:
            self._context.leave(self._outer_contexts.pop())
        finally:
            self._lock.release()
