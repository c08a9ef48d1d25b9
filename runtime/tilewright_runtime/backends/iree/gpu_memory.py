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
from tilewright_runtime.backends.iree.memory import as_view
from tilewright_runtime.backends.iree.memory_kinds import ON_GPU, STAGING, STAGING_BYTES
from tilewright_runtime.backends.iree.spinning import spinners_demoted
from tilewright_runtime.dtypes import DTYPES, DType
from tilewright_runtime.errors import ArgumentError, LoadError
from tilewright_runtime.format.gpu_info import CUDA, TITLES, VULKAN, GpuInfo, Present
from tilewright_runtime.format.manifest import CPU, GPU
from tilewright_runtime.gpus import cuda_driver as cuda
from tilewright_runtime.gpus import torch_tensors
from tilewright_runtime.gpus.finding import suitable
from tilewright_runtime.gpus.processes import claim_gpus, open_once

_DLPACK_CUDA = 2


def open_gpu(needed: GpuInfo, cpu_threads: int) -> "GpuMemory":
    """Opens the best GPU that meets the needs, with a CPU device unless `cpu_threads` is 0."""
    return open_once(GpuMemory, suitable(needed), cpu_threads)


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
        """Gives this thread the device to itself, as a trace requires."""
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
        """Returns a view of a tensor on PyTorch's `cuda` device, in place if dense and aligned."""
        if self._context is None:
            raise ArgumentError(
                f"a tensor is on {tensor.device}, but the program runs on "
                f"{TITLES[self.gpu.info.api]}; move it to the CPU"
            )
        tensor = torch_tensors.dense(tensor, self.gpu)
        self._is_shared_with_torch = True
        if not tensor.numel():  # IREE's DLPack import would crash
            return self.adopt(np.empty(tensor.shape, dtype.numpy), dtype)
        if tensor.data_ptr() % tensors.ALIGNMENT:
            tensor = tensor.detach().clone()
        torch = sys.modules["torch"]
        if dtype.is_float8:  # IREE's DLPack knows no such type
            view = self.device.from_dlpack_capsule(torch._C._to_dlpack(tensor.view(torch.uint8)))
            return hal.HalBufferView(view.get_buffer(), tensor.shape, dtype.hal)
        return self.device.from_dlpack_capsule(torch._C._to_dlpack(tensor))

    def lend(self, view: Any, dtype: DType) -> Any:
        """Copies a view to PyTorch's `cuda` device. IREE cannot export the buffers of its pools."""
        torch, view = sys.modules["torch"], self.copy(view, dtype)
        wanted = getattr(torch, dtype.numpy.name)
        if not view.byte_length:
            return torch.empty(view.shape, dtype=wanted, device=f"cuda:{self.gpu.number}")
        known = DTYPES["ui8"] if dtype.is_float8 else dtype
        view = hal.HalBufferView(view.get_buffer(), view.shape, known.hal)
        capsule = self.device.create_dlpack_capsule(view, _DLPACK_CUDA, self.gpu.number)
        tensor = torch._C._from_dlpack(capsule)
        return tensor.view(wanted) if dtype.is_float8 else tensor

    def adopt(self, array: np.ndarray, dtype: DType) -> Any:
        # Vulkan binds no empty buffer, so a program takes each size to be at least 1.
        length = math.prod(size or 1 for size in array.shape) * array.itemsize
        with self.turn():
            buffer = self.device.allocator.allocate_buffer(*ON_GPU, length)
            for start, chunk, staged in self._chunks(np.ascontiguousarray(array, dtype.numpy)):
                staged[...] = chunk
                self._transfer(self._staging, buffer, len(chunk), target_offset=start)
        return hal.HalBufferView(buffer, array.shape, dtype.hal)

    def read(self, view: Any, dtype: DType) -> np.ndarray:
        view = as_view(view)
        array = tensors.aligned_empty(view.shape, dtype.numpy)
        with self.turn():
            for start, chunk, staged in self._chunks(array):
                self._transfer(view.get_buffer(), self._staging, len(chunk), source_offset=start)
                chunk[...] = staged
        return array

    def copy(self, view: Any, dtype: DType) -> Any:
        view = as_view(view)
        if not view.byte_length:
            return view
        with self.turn():
            target = self.device.allocator.allocate_buffer(*ON_GPU, view.byte_length)
            self._transfer(view.get_buffer(), target, view.byte_length)
        return hal.HalBufferView(target, view.shape, dtype.hal)

    def refill(self, view: Any, dtype: DType, values: np.ndarray | None) -> Any:
        shape = as_view(view).shape
        return self.adopt(np.zeros(shape, dtype.numpy) if values is None else values, dtype)

    def _chunks(self, array: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yields each chunk of an array's bytes, with its offset and its staging area."""
        if self._staging is None:
            self._staging = self.device.allocator.allocate_buffer(*STAGING, STAGING_BYTES)
        contents = array.reshape(-1).view(np.uint8)
        staged = np.frombuffer(self._staging.map(), np.uint8)
        for start in range(0, len(contents), STAGING_BYTES):
            chunk = contents[start : start + STAGING_BYTES]
            yield start, chunk, staged[: len(chunk)]

    def _transfer(self, source: Any, target: Any, length: int, **offsets: int) -> None:
        commands = hal.HalCommandBuffer(self.device)
        commands.copy(source, target, length=length, end=True, **offsets)
        self._copies += 1
        self.device.queue_execute(commands, [], [(self._timeline, self._copies)])
        self._timeline.wait(self._copies)


def _open_device(gpu: Present) -> Any:
    """Opens a device with IREE's own allocator. The caching one frees CUDA's buffers twice."""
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
