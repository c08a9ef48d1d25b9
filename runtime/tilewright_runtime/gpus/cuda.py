"""What we need of NVIDIA's driver beside IREE: its devices' limits, and a thread's context."""

from ctypes import CDLL, byref, c_char_p, c_int, c_size_t, c_void_p, create_string_buffer
from functools import cache

from tilewright_runtime.errors import LoadError
from tilewright_runtime.gpu_info import CUDA, GpuInfo, Present
from tilewright_runtime.gpus.libraries import open_driver

_NO_DEVICE = 100
# Members of CUdevice_attribute.
_THREADS, _WARP_SIZE, _MAJOR, _MINOR, _SHARED_BYTES = 1, 10, 75, 76, 97


@cache
def _driver() -> CDLL:
    return open_driver("CUDA", ["libcuda.so", "libcuda.so.1"], "install NVIDIA's driver")


def _check(status: int, failure: str) -> None:
    if status:
        reason = c_char_p(b"unknown error")
        _driver().cuGetErrorString(status, byref(reason))
        raise LoadError(f"{failure}: {(reason.value or b'').decode()}")


def _device(number: int) -> c_int:
    _driver().cuDeviceGet(byref(device := c_int()), number)
    return device


def find() -> list[Present]:
    driver = _driver()
    if (status := driver.cuInit(0)) == _NO_DEVICE:
        return []
    _check(status, "the CUDA driver does not start")

    def describe(ordinal: int) -> Present:
        device, name = _device(ordinal), create_string_buffer(256)
        driver.cuDeviceGetName(name, len(name), device)

        def get(attribute: int) -> int:
            value = c_int()
            driver.cuDeviceGetAttribute(byref(value), attribute, device)
            return value.value

        size, memory, threads = map(get, (_WARP_SIZE, _SHARED_BYTES, _THREADS))
        info = GpuInfo(CUDA, f"sm_{get(_MAJOR)}{get(_MINOR)}", size, memory, threads)
        return Present(name.value.decode(), info, number=ordinal)

    count = c_int()
    driver.cuDeviceGetCount(byref(count))
    return list(map(describe, range(count.value)))


def memory_bytes(gpu: Present) -> int:
    _driver().cuDeviceTotalMem_v2(byref(size := c_size_t()), _device(gpu.number))
    return size.value


class Context:
    """Gives a thread the device's context. IREE does so only for the thread that opens it.

    Afterwards the thread has its own again, by which PyTorch knows its current device. A thread
    that had none keeps this one, so that the results that it drops can be freed.
    """

    def __init__(self, gpu: Present) -> None:
        self._driver, self._handle = _driver(), c_void_p()
        status = self._driver.cuDevicePrimaryCtxRetain(byref(self._handle), _device(gpu.number))
        _check(status, f"the CUDA driver cannot open {gpu.name}")

    def enter(self) -> c_void_p | None:
        """Gives what `leave` takes."""
        self._driver.cuCtxGetCurrent(byref(own := c_void_p()))
        if own.value == self._handle.value:
            return None
        self._driver.cuCtxSetCurrent(self._handle)
        return own if own.value else None

    def leave(self, own: c_void_p | None) -> None:
        if own is not None:
            self._driver.cuCtxSetCurrent(own)
