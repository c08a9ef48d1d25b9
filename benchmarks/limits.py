"""The machine's limits, as engines that take their turns beside the others. Needs a C compiler."""

import ctypes
import os
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tilewright_runtime import aligned_empty
from tilewright_runtime.system.cpu import host_architecture

CPUS = sorted(os.sched_getaffinity(0))


def fma_peak(flops: float) -> Callable[[], object]:
    """Returns an engine that does `flops` operations on registers, shared among all cores."""
    library, seed = _library(), aligned_empty([32, 16], np.float32)
    seed[...] = 0.5
    rounds = ctypes.c_long(round(flops / len(CPUS) / library.flops_per_round()))
    return _on_all_cores(lambda _: library.multiply_add(ctypes.c_void_p(seed.ctypes.data), rounds))


def read_stream(size: int) -> Callable[[], object]:
    """Returns an engine that reads `size` bytes, shared among all cores."""
    library = _library()
    data = aligned_empty([len(CPUS), size // len(CPUS) // 64, 16], np.float32)
    data[...] = 1
    share = ctypes.c_size_t(data[0].nbytes)
    return _on_all_cores(lambda i: library.stream(ctypes.c_void_p(data[i].ctypes.data), share))


def _on_all_cores(work: Callable[[int], object]) -> Callable[[], object]:
    pools = [
        ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, {cpu})) for cpu in CPUS
    ]
    return lambda: [job.result() for job in [pool.submit(work, i) for i, pool in enumerate(pools)]]


@cache
def _library() -> ctypes.CDLL:
    choice = "-march=native" if host_architecture() == "x86_64" else "-mcpu=native"
    flags = ["-O3", choice, "-ffp-contract=fast", "-shared", "-fPIC"]
    with TemporaryDirectory() as folder:
        path = Path(folder, "limits.so")
        subprocess.run(["cc", *flags, Path(__file__).with_suffix(".c"), "-o", path], check=True)
        library = ctypes.CDLL(str(path))
    library.flops_per_round.restype = ctypes.c_long
    return library
