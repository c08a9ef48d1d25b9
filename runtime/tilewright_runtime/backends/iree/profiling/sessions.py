"""IREE's profiling sessions, which its C API has and its Python bindings cannot begin.

So this calls `profiling_begin` in the device's table of functions, with a sink of ctypes
callbacks. The layouts are those of `hal/device.h`, `profile_options.h` and `profile_sink.h`, and
hold for one revision of IREE.
"""

import ctypes
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, Structure, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from enum import IntFlag
from functools import cache
from importlib.metadata import version
from typing import Any

from tilewright_runtime.backends.iree.binding import hal
from tilewright_runtime.backends.iree.devices import vm_instance
from tilewright_runtime.errors import Error

_RELEASE = "3.14.0"
_PROFILING_BEGIN = 31
_CONTENT_TYPE = "application/vnd.iree.hal.profile."
# IREE retains and releases the sink, which Python owns.
_NEVER_FREED = 1 << 30


class Family(IntFlag):
    QUEUE = 1 << 0
    HOST_EXECUTION = 1 << 1
    DEVICE_QUEUE = 1 << 2
    DISPATCH = 1 << 3
    EXECUTABLES = 1 << 5
    MEMORY = 1 << 7


class Capture:
    """The raw records that one device reported, and the number that it dropped."""

    def __init__(self) -> None:
        self.contents: defaultdict[str, bytearray] = defaultdict(bytearray)
        """The records, by their kind, such as `queue-events`."""
        self.dropped = 0


class _Span(Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t))

    def read(self) -> bytes:
        return ctypes.string_at(self.data, self.size)


class _Chunk(Structure):
    _fields_ = (("content_type", _Span), ("unused", c_uint64 * 9), ("dropped", c_uint64))


class _Resource(Structure):
    _fields_ = (("references", c_int32), ("functions", POINTER(c_void_p)))


class _Options(Structure):
    _fields_ = (
        ("flags", c_uint32),
        ("families", c_uint64),
        ("sink", POINTER(_Resource)),
        ("filters_and_counters", c_uint64 * 8),
    )


_captures: dict[int, Capture] = {}
"""The captures that are being filled, keyed by the address of their sink."""


@ctypes.CFUNCTYPE(c_void_p)
def _accept() -> None:
    """Does nothing, and returns a null status, which means success."""


@ctypes.CFUNCTYPE(c_void_p, c_void_p, POINTER(_Chunk), c_size_t, POINTER(_Span))
def _write(sink: int, chunk: Any, count: int, spans: Any) -> None:
    capture, kind = _captures[sink], chunk[0].content_type.read().decode()
    capture.dropped += chunk[0].dropped
    for span in spans[:count]:
        capture.contents[kind.removeprefix(_CONTENT_TYPE)] += span.read()


# The sink's functions, which destroy it, begin a session, write a chunk, and end a session.
_SINK = (c_void_p * 4)(*(ctypes.cast(x, c_void_p) for x in (_accept, _accept, _write, _accept)))
_Begin = ctypes.CFUNCTYPE(c_void_p, c_void_p, POINTER(_Options))


@contextmanager
def profiled(device: Any, address: int, families: Family) -> Iterator[Capture]:
    """Profiles a device, which nothing else may use meanwhile. The capture is filled at the end."""
    sink = _Resource(_NEVER_FREED, _SINK)
    capture = _captures[ctypes.addressof(sink)] = Capture()
    try:
        begin = _Begin(_Resource.from_address(address).functions[_PROFILING_BEGIN])
        if begin(address, _Options(0, families, ctypes.pointer(sink))):
            raise Error("the device's driver refuses to record its commands")
        try:
            yield capture
        finally:
            device.end_profiling()
    finally:
        del _captures[ctypes.addressof(sink)]


@cache
def address_of(hal_module: Any, position: int) -> int:
    """Returns the address of one of a module's devices, which only a reference's `repr` reveals."""
    if not version("iree-base-runtime").startswith(_RELEASE):
        raise Error(
            f"tracing needs iree-base-runtime {_RELEASE}, not {version('iree-base-runtime')}"
        )
    arguments, results = hal.VmVariantList(1), hal.VmVariantList(1)
    arguments.push_int(position)
    context = hal.VmContext(vm_instance(), [hal_module])
    context.invoke(hal_module.lookup_function("devices.get"), arguments, results)
    return int(repr(results.get_as_ref(0)).split()[-1].rstrip(">"), 16)
