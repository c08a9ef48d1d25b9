"""One GPU's memory under IREE's runtime, which all the programs of a process share."""

import contextlib
import math
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright_runtime import tensors
from tilewright_runtime.backends.iree.binding import hal
from tilewright_runtime.backends.iree.devices import bind, immortal, unshared_device
from tilewright_runtime.backends.iree.instance import IREE_FAILURES, cause
from tilewright_runtime.backends.iree.memory_kinds import ON_GPU, STAGING, STAGING_BYTES
from tilewright_runtime.backends.iree.spinning import spinners_demoted
from tilewright_runtime.dtypes import DType
from tilewright_runtime.errors import ArgumentError, LoadError
from tilewright_runtime.format.gpu_info import CUDA, TITLES, VULKAN, GpuInfo, Present
from tilewright_runtime.format.manifest import CPU, GPU
from tilewright_runtime.gpus import cuda_driver as cuda
from tilewright_runtime.gpus import torch_tensors
from tilewright_runtime.gpus.finding import suitable
from tilewright_runtime.gpus.processes import claim_gpus

_opened: dict[tuple[Present, int], "GpuMemory"] = {}
_opening = threading.Lock()


def open_gpu(needed: GpuInfo, cpu_threads: int) -> "GpuMemory":
    """Of the best device that can run such code, with a CPU beside it unless that has 0 threads."""
    key = suitable(needed), cpu_threads
    claim_gpus()
    with _opening:
        if key not in _opened:
            _opened[key] = GpuMemory(*key)
        return _opened[key]


class GpuMemory:
    def __init__(self, gpu: Present, cpu_threads: int) -> None:
        self.gpu = gpu
        self._lock = threading.RLock()
        self._context = cuda.Context(gpu) if gpu.info.api == CUDA else None
        self._staging: Any = None
        self._is_shared_with_torch = False
        partner = {CPU: unshared_device(cpu_threads)} if cpu_threads else {}
        with self.turn(), spinners_demoted() if gpu.is_software else contextlib.nullcontext():
            self.device = _open_device(gpu)
            self.binding = immortal(bind({GPU: self.device} | partner))
            self._copies, self._timeline = 0, immortal(self.device.create_semaphore(0))

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Inside, this thread may use the device. Nothing else may run while it records a trace."""
        claim_gpus()
        with self._lock:
            own = self._context.enter() if self._context else 0
            try:
                yield
            finally:
                if self._context:
                    self._context.leave(own)

    def wait_for_torch(self) -> None:
        """Waits for PyTorch's current stream, which may still write an argument."""
        if self._is_shared_with_torch:
            sys.modules["torch"].cuda.current_stream(self.gpu.number).synchronize()

    def borrow(self, tensor: Any, dtype: DType) -> Any:
        """A view of a tensor on PyTorch's `cuda` device, in its own memory if it is dense."""
        if self._context is None:
            raise ArgumentError(
                f"a tensor is on {tensor.device}, but the program runs on "
                f"{TITLES[self.gpu.info.api]}; move it to the CPU"
            )
        tensor = torch_tensors.dense(tensor, self.gpu)
        self._is_shared_with_torch = True
        if not tensor.numel():
            return self.adopt(np.empty(tensor.shape, dtype.numpy), dtype)
        return tensors.in_place(self.device, tensor, dtype)

    def lend(self, view: Any, dtype: DType) -> Any:
        """Copies a view to PyTorch's `cuda` device. IREE cannot export the buffers of its pools."""
        return tensors.to_torch(self.device, self.copy(view, dtype), dtype, self.gpu.number)

    def adopt(self, array: np.ndarray, dtype: DType) -> Any:
        # Vulkan binds no empty buffer, so a program takes each size to be at least 1.
        length = math.prod(size or 1 for size in array.shape) * array.itemsize
        with self.turn():
            buffer = self._allocate(length)
            for start, piece, staged in self._pieces(np.ascontiguousarray(array, dtype.numpy)):
                staged[...] = piece
                self._transfer(self._staging, buffer, len(piece), target_offset=start)
        return hal.HalBufferView(buffer, array.shape, dtype.hal)

    def read(self, view: Any, dtype: DType) -> np.ndarray:
        view = tensors.as_view(view)
        array = tensors.aligned_empty(view.shape, dtype.numpy)
        with self.turn():
            for start, piece, staged in self._pieces(array):
                self._transfer(view.get_buffer(), self._staging, len(piece), source_offset=start)
                piece[...] = staged
        return array

    def copy(self, view: Any, dtype: DType) -> Any:
        view = tensors.as_view(view)
        if not view.byte_length:
            return view
        with self.turn():
            target = self._allocate(view.byte_length)
            self._transfer(view.get_buffer(), target, view.byte_length)
        return hal.HalBufferView(target, view.shape, dtype.hal)

    def refill(self, view: Any, dtype: DType, values: np.ndarray | None) -> Any:
        shape = tensors.as_view(view).shape
        return self.adopt(np.zeros(shape, dtype.numpy) if values is None else values, dtype)

    def _allocate(self, length: int) -> Any:
        return self.device.allocator.allocate_buffer(*ON_GPU, length)

    def _pieces(self, array: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Its bytes in pieces, each with its offset and with as much of the staging buffer."""
        if self._staging is None:
            self._staging = self.device.allocator.allocate_buffer(*STAGING, STAGING_BYTES)
        contents, staged = (
            array.reshape(-1).view(np.uint8),
            np.frombuffer(self._staging.map(), np.uint8),
        )
        for start in range(0, len(contents), STAGING_BYTES):
            piece = contents[start : start + STAGING_BYTES]
            yield start, piece, staged[: len(piece)]

    def _transfer(self, source: Any, target: Any, length: int, **offsets: int) -> None:
        commands = hal.HalCommandBuffer(self.device)
        commands.copy(source, target, length=length, end=True, **offsets)
        self._copies += 1
        self.device.queue_execute(commands, [], [(self._timeline, self._copies)])
        self._timeline.wait(self._copies)


def _open_device(gpu: Present) -> Any:
    """The device keeps IREE's own allocator, since the caching one frees CUDA's buffers twice."""
    try:
        driver = immortal(hal.create_hal_driver(gpu.info.api))
        return immortal(driver.create_device(_identify(gpu, driver.query_available_devices())))
    except IREE_FAILURES as error:
        problem = f"IREE cannot open the {TITLES[gpu.info.api]} device {gpu.name}: {cause(error)}"
        raise LoadError(problem) from error


def _identify(gpu: Present, listed: Sequence[Mapping[str, Any]]) -> int:
    """Finds IREE's id for a device. Vulkan numbers none, and IREE adds the driver to its name."""
    if gpu.info.api != VULKAN:
        return listed[gpu.number]["device_id"]
    for each in listed:
        if f"{each['name']} (".startswith(f"{gpu.name} ("):
            return each["device_id"]
    raise LoadError(f"IREE does not list the Vulkan device {gpu.name}")
