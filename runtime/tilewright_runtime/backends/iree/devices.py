"""IREE's CPU devices, shared among all the programs of a process."""

import ctypes
import os
from functools import cache
from typing import Any, NamedTuple

from tilewright_runtime.backends.iree.binding import hal
from tilewright_runtime.format.manifest import CPU
from tilewright_runtime.system.locks import fork_safe_lock
from tilewright_runtime.system.threads import usable_cpus

# IREE would size a worker's scratch by the L2 cache that it detects, which may be smaller than
# the one that the program was built for.
_WORKER_SCRATCH_BYTES = 2 << 20
# Freed results are kept for the next call, since fresh pages cost more than a cheap kernel does.
# The fields are: the largest block, the total, and the number of blocks.
_RESULT_CACHE = "caching:*=256mib;256mib;16"

_flags_lock = fork_safe_lock()


class Binding(NamedTuple):
    module: Any
    devices: dict[str, Any]
    """The devices in the module's order, keyed by the manifest's names for them."""


def bind(devices: dict[str, Any]) -> Binding:
    """Creates IREE's HAL module. Binding two devices takes each out of any module that it is in."""
    return Binding(hal.create_hal_module(vm_instance(), devices=list(devices.values())), devices)


@cache
def vm_instance() -> Any:
    return immortal(hal.VmInstance())


@cache
def inline_device() -> Any:
    """Returns the shared device that runs kernels on the calling thread."""
    return unshared_device(1)


def cpu(threads: int, is_traced: bool) -> Binding:
    """Binds a shared device with at most so many workers, within the process's affinity."""
    if threads == 1 and not is_traced:
        return bind({CPU: inline_device()})
    with _flags_lock:
        return bind({CPU: _threaded_device(threads, is_traced, usable_cpus())})


def unshared_device(threads: int) -> Any:
    if threads > 1:
        return _new_threaded_device(threads)
    return immortal(hal.create_hal_driver("local-sync").create_default_device([_RESULT_CACHE]))


@cache
def _threaded_device(threads: int, _is_traced: bool, _cpus: frozenset[int]) -> Any:
    """Returns the one device for these arguments, of which the last two only key the cache."""
    return _new_threaded_device(threads)


def _new_threaded_device(threads: int) -> Any:
    """Creates a device with a pool. IREE's flags are process-wide, so they are restored after."""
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


def _forget_devices() -> None:
    """Makes a forked child create its own devices, since it lacks the parent's workers."""
    inline_device.cache_clear()
    _threaded_device.cache_clear()


os.register_at_fork(after_in_child=_forget_devices)


def immortal(owner: Any) -> Any:
    """Keeps an object alive for ever, as a device must be: its results may be freed at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    return owner
