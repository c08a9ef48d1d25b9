"""One GPU's memory, which all the programs of a process share."""

import contextlib
import math
import os
import threading
from typing import Any

import numpy as np
from iree.runtime import _binding as hal

from tilewright_runtime import tensors
from tilewright_runtime.devices import bind, immortal, unshared_device
from tilewright_runtime.dtypes import DType
from tilewright_runtime.errors import LoadError
from tilewright_runtime.gpus.description import TITLES, GpuInfo, Present
from tilewright_runtime.gpus.finding import suitable
from tilewright_runtime.gpus.spinning import spinners_demoted
from tilewright_runtime.instance import IREE_FAILURES, cause
from tilewright_runtime.manifest import CPU, GPU
from tilewright_runtime.memory_kinds import ON_GPU, STAGING

_opened: dict[tuple[Present, int], "GpuMemory"] = {}
_opening = threading.Lock()


def open_gpu(needed: GpuInfo, cpu_threads: int) -> "GpuMemory":
    """Of the best device that can run such code, with a CPU beside it unless that has 0 threads."""
    with _opening:
        for each in _opened.values():
            each.check_process()
        if (key := (suitable(needed), cpu_threads)) not in _opened:
            _opened[key] = GpuMemory(*key)
        return _opened[key]


class GpuMemory:
    def __init__(self, gpu: Present, cpu_threads: int) -> None:
        self.gpu, self._process = gpu, os.getpid()
        self.lock = threading.RLock()
        """Its users take turns, since nothing else may run while the device records a trace."""
        self._staging: Any = None
        """Kept, since pinning memory takes longer than copying it."""
        partner = {CPU: unshared_device(cpu_threads)} if cpu_threads else {}
        with spinners_demoted() if gpu.is_software else contextlib.nullcontext():
            self.device = _open_device(gpu)
            self.binding = immortal(bind({GPU: self.device} | partner))
        self._copies, self._timeline = 0, immortal(self.device.create_semaphore(0))

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise LoadError(
                "a GPU's driver does not survive a fork, and the parent process has used one; "
                "start workers with multiprocessing's method 'spawn'"
            )

    def adopt(self, array: np.ndarray, dtype: DType) -> Any:
        self.check_process()
        allocator = self.device.allocator
        if array.size:
            contents = np.ascontiguousarray(array, dtype.numpy).reshape(-1).view(np.uint8)
            with self.lock:
                buffer = allocator.allocate_buffer_copy(*ON_GPU, self.device, contents)
        else:  # Vulkan binds no empty buffer, so a program takes each size to be at least 1
            length = math.prod(size or 1 for size in array.shape) * array.itemsize
            buffer = allocator.allocate_buffer(*ON_GPU, length)
        return hal.HalBufferView(buffer, array.shape, dtype.hal)

    def read(self, view: Any, dtype: DType) -> np.ndarray:
        self.check_process()
        view = tensors.as_view(view)
        array = tensors.aligned_empty(view.shape, dtype.numpy)
        if array.size:
            source = view.get_buffer()
            with self.lock:
                if self._staging is None or self._staging.byte_length() < source.byte_length():
                    self._staging = None  # before the larger one is made
                    self._staging = self.device.allocator.allocate_buffer(
                        *STAGING, source.byte_length()
                    )
                self._transfer(source, self._staging)
                contents = np.frombuffer(self._staging.map(), np.uint8, array.nbytes)
                array.reshape(-1).view(np.uint8)[...] = contents
        return array

    def copy(self, view: Any, dtype: DType) -> Any:
        view = tensors.as_view(view)
        if not view.byte_length:
            return view
        source = view.get_buffer()
        target = self.device.allocator.allocate_buffer(*ON_GPU, source.byte_length())
        with self.lock:
            self._transfer(source, target)
        return hal.HalBufferView(target, view.shape, dtype.hal)

    def refill(self, view: Any, dtype: DType, values: np.ndarray | None) -> Any:
        shape = tensors.as_view(view).shape
        return self.adopt(np.zeros(shape, dtype.numpy) if values is None else values, dtype)

    def _transfer(self, source: Any, target: Any) -> None:
        self._copies += 1
        self.device.queue_copy(source, target, [], [(self._timeline, self._copies)])
        self._timeline.wait(self._copies)


def _open_device(gpu: Present) -> Any:
    """IREE's name for it starts with the driver's."""
    try:
        driver = immortal(hal.create_hal_driver(gpu.info.api))
        named = [x for x in driver.query_available_devices() if x["name"].startswith(gpu.name)]
        if not named:
            return immortal(driver.create_default_device())
        return immortal(driver.create_device(named[0]["device_id"]))
    except IREE_FAILURES as error:
        problem = f"IREE cannot open the {TITLES[gpu.info.api]} device {gpu.name}: {cause(error)}"
        raise LoadError(problem) from error
