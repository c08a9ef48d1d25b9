"""How many threads this process can keep busy, and on which CPUs."""

import ctypes
import math
import os
import re
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


def usable_cpus() -> frozenset[int]:
    """The CPUs that this process may run on."""
    return frozenset(os.sched_getaffinity(0)) | _openmp_places()


def usable_threads() -> int:
    """A container's quota may allow fewer than there are CPUs."""
    return max(1, math.ceil(min(len(usable_cpus()), _quota())))


def _openmp_places() -> set[int]:
    """Told to bind its threads, OpenMP pins the main one as it loads, which is when torch does.

    Its places are then all that is left of the process's own affinity.
    """
    cpus = set[int]()
    with suppress(OSError, AttributeError):
        if any(name in os.environ for name in _BINDING):
            openmp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
            for place in range(openmp.omp_get_num_places()):
                found = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
                openmp.omp_get_place_proc_ids(place, found)
                cpus.update(found)
    return cpus


def _quota() -> float:
    """In CPUs: the least of the process's control group and of those above it."""
    own = re.findall(r"^0::/(.*)", read_or_empty(Path("/proc/self/cgroup")), re.MULTILINE)
    groups = [_CGROUPS / each for path in map(Path, own or ["."]) for each in (path, *path.parents)]
    limits = [read_or_empty(each / "cpu.max").split() for each in groups]
    limits.append([read_or_empty(_CGROUPS / f"cpu/cpu.cfs_{x}_us") for x in ("quota", "period")])
    shares = (int(x[0]) / int(x[1]) for x in limits if x and x[0].strip().isdecimal())
    return min(shares, default=math.inf)


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
