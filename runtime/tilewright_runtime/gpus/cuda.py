"""Asks NVIDIA's driver for its devices. IREE would tell their names only."""

from ctypes import byref, c_char_p, c_int, create_string_buffer

from tilewright_runtime.errors import LoadError
from tilewright_runtime.gpus.description import CUDA, GpuInfo, Present
from tilewright_runtime.gpus.libraries import open_driver

_NO_DEVICE = 100
# Members of CUdevice_attribute.
_THREADS, _WARP_SIZE, _MAJOR, _MINOR, _SHARED_BYTES = 1, 10, 75, 76, 97


def find() -> list[Present]:
    driver = open_driver("CUDA", ["libcuda.so", "libcuda.so.1"], "install NVIDIA's driver")
    if status := driver.cuInit(0):
        if status == _NO_DEVICE:
            return []
        reason = c_char_p(b"unknown error")
        driver.cuGetErrorString(status, byref(reason))
        raise LoadError(f"the CUDA driver does not start: {(reason.value or b'').decode()}")

    def describe(ordinal: int) -> Present:
        device, name = c_int(), create_string_buffer(256)
        driver.cuDeviceGet(byref(device), ordinal)
        driver.cuDeviceGetName(name, len(name), device)

        def get(attribute: int) -> int:
            value = c_int()
            driver.cuDeviceGetAttribute(byref(value), attribute, device)
            return value.value

        size, memory, threads = map(get, (_WARP_SIZE, _SHARED_BYTES, _THREADS))
        info = GpuInfo(CUDA, f"sm_{get(_MAJOR)}{get(_MINOR)}", size, memory, threads)
        return Present(name.value.decode(), info)

    count = c_int()
    driver.cuDeviceGetCount(byref(count))
    return list(map(describe, range(count.value)))
