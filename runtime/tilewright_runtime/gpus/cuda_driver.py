"""Calls NVIDIA's driver: its functions with their statuses checked, its devices, and contexts."""

from collections.abc import Callable
from ctypes import CDLL, byref, c_char_p, c_int64, c_void_p, create_string_buffer
from functools import cache
from typing import Any

from tilewright_runtime.errors import LoadError, RunError
from tilewright_runtime.format.gpu_info import CUDA, GpuInfo, Present
from tilewright_runtime.gpus.libraries import open_driver

_NO_DEVICE = 100
# Members of CUdevice_attribute.
_THREADS, _WARP_SIZE, _MAJOR, _MINOR, _SHARED_BYTES = 1, 10, 75, 76, 97


@cache
def _library() -> CDLL:
    return open_driver("CUDA", ["libcuda.so", "libcuda.so.1"], "install NVIDIA's driver")


class _Functions:
    """The driver's functions as attributes, each of which raises RunError if it fails.

    All the parameters are integers or pointers, and so travel as words.
    """

    def __getattr__(self, name: str) -> Callable[..., None]:
        function = _library()[name]

        def call(*arguments: Any) -> None:
            if function.argtypes is None:
                function.argtypes = [c_void_p] * len(arguments)
            if status := function(*arguments):
                raise RunError(f"the CUDA driver fails in {name}: {_describe(status)}")

        setattr(self, name, call)
        return call


cu = _Functions()


def obtain(function: Callable[..., None], *arguments: Any) -> int:
    """Calls a function that returns a handle, an address or a size through its first parameter."""
    function(byref(result := c_int64()), *arguments)
    return result.value


def _describe(status: int) -> str:
    _library().cuGetErrorString(status, byref(reason := c_char_p(b"unknown error")))
    return (reason.value or b"unknown error").decode()


def find() -> list[Present]:
    if (status := _library().cuInit(0)) == _NO_DEVICE:
        return []
    if status:
        raise LoadError(f"the CUDA driver does not start: {_describe(status)}")

    def describe(number: int) -> Present:
        cu.cuDeviceGetName(name := create_string_buffer(256), len(name), device := _handle(number))
        size, memory, threads, major, minor = (
            obtain(cu.cuDeviceGetAttribute, x, device)
            for x in (_WARP_SIZE, _SHARED_BYTES, _THREADS, _MAJOR, _MINOR)
        )
        info = GpuInfo(CUDA, f"sm_{major}{minor}", size, memory, threads)
        return Present(name.value.decode(), info, number=number)

    return list(map(describe, range(obtain(cu.cuDeviceGetCount))))


def memory_bytes(gpu: Present) -> int:
    return obtain(cu.cuDeviceTotalMem_v2, _handle(gpu.number))


def _handle(number: int) -> int:
    return obtain(cu.cuDeviceGet, number)


class Context:
    """Gives a thread the device's primary context, which PyTorch and IREE use too.

    Afterwards the thread has its own again, by which PyTorch knows its current device. A thread
    that had none keeps this one, so that the results that it drops can be freed.
    """

    def __init__(self, gpu: Present) -> None:
        try:
            self._handle = obtain(cu.cuDevicePrimaryCtxRetain, _handle(gpu.number))
        except RunError as error:
            raise LoadError(f"{gpu.name} cannot be opened: {error}") from None

    def enter(self) -> int:
        """Returns the context that `leave` must restore, or 0."""
        if (own := obtain(cu.cuCtxGetCurrent)) == self._handle:
            return 0
        cu.cuCtxSetCurrent(self._handle)
        return own

    def leave(self, own: int) -> None:
        if own:
            cu.cuCtxSetCurrent(own)
