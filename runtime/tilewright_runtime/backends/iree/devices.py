"""IREE's CPU devices, shared among all the programs of a process."""

import ctypes
import threading
from functools import cache
from typing import Any, NamedTuple

from tilewright_runtime.backends.iree.binding import hal
from tilewright_runtime.system.threads import usable_cpus

# IREE would size a worker's scratch by the L2 cache that it detects, which may be smaller than
# the one that the program was built for.
_WORKER_SCRATCH_BYTES = 2 << 20
# Freed results are kept for the next call, since fresh pages cost more than a cheap kernel does.
# The fields are: the largest block, the total, and the number of blocks.
_RESULT_CACHE = "caching:*=256mib;256mib;16"

_flags_lock = threading.RLock()
tracing_lock = threading.RLock()
"""Held while a traced device is in use."""


class Binding(NamedTuple):
    module: Any
    devices: dict[str, Any]
    """By the manifest's names for them, in the module's order."""


def bind(devices: dict[str, Any]) -> Binding:
    """IREE's module for these devices. Binding two takes each out of any module that it is in."""
    return Binding(hal.create_hal_module(vm_instance(), devices=list(devices.values())), devices)


@cache
def vm_instance() -> Any:
    return immortal(hal.VmInstance())


@cache
def inline_device() -> Any:
    """Runs kernels on the calling thread."""
    return _new_inline_device()


def threaded_device(threads: int) -> Any:
    """Runs kernels on a pool of at most `threads` workers, within the process's affinity."""
    with _flags_lock:
        return _threaded_device(threads, usable_cpus())


def unshared_device(threads: int) -> Any:
    with _flags_lock:
        return _new_inline_device() if threads == 1 else _new_threaded_device(threads)


def traced_device(threads: int) -> Any:
    """A device that records can serve nobody else."""
    with _flags_lock:
        return _traced_device(threads, usable_cpus())


@cache
def _traced_device(threads: int, _cpus: frozenset[int]) -> Any:
    return _new_threaded_device(threads)


def _new_inline_device() -> Any:
    return immortal(hal.create_hal_driver("local-sync").create_default_device([_RESULT_CACHE]))


@cache
def _threaded_device(threads: int, _cpus: frozenset[int]) -> Any:
    return _new_threaded_device(threads)


def _new_threaded_device(threads: int) -> Any:
    """IREE's flags are process-wide and a driver reads them once, so they are put back after."""
    ours_and_usual = {
        "task_topology_max_group_count": (threads, 64),
        "task_worker_local_memory": (_WORKER_SCRATCH_BYTES, 0),
    }
    with _flags_lock:
        hal.parse_flags(*(f"--{flag}={ours}" for flag, (ours, _) in ours_and_usual.items()))
        try:
            driver = immortal(hal.create_hal_driver("local-task"))
        finally:
            hal.parse_flags(*(f"--{flag}={usual}" for flag, (_, usual) in ours_and_usual.items()))
    return immortal(driver.create_default_device())


def forget() -> None:
    """Makes the next use create new devices."""
    global _flags_lock, tracing_lock
    _flags_lock, tracing_lock = threading.RLock(), threading.RLock()
    inline_device.cache_clear()
    _threaded_device.cache_clear()
    _traced_device.cache_clear()


def immortal(owner: Any) -> Any:
    """Results point into their device's allocator, and may be freed after it at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    return owner
