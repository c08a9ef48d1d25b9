"""Finds how many threads this process can keep busy, and on which CPUs."""

import ctypes
import math
import os
import re
from contextlib import suppress
from pathlib import Path

CGROUPS, MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}
"""The files that hold a control group's CPU time and then its period, by tree under `CGROUPS`.

The trees are those of versions 2 and 1. An exported library's `quota` reads the same files.
"""
_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


def usable_cpus() -> frozenset[int]:
    """Returns the CPUs that this process may run on.

    Told to bind its threads, OpenMP pins the main one to its first place as it loads, which is when
    torch does. Its places are then all that is left of the process's own affinity, unless the
    process has since chosen another.
    """
    own, places = frozenset(os.sched_getaffinity(0)), _openmp_places()
    return own.union(*places) if places and own == places[0] else own


def usable_threads() -> int:
    """Counts the usable CPUs, or fewer if a container's quota allows fewer."""
    return max(1, math.ceil(min(len(usable_cpus()), _quota())))


def _openmp_places() -> list[set[int]]:
    places = []
    with suppress(OSError, AttributeError):
        if any(name in os.environ for name in _BINDING):
            openmp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
            for place in range(openmp.omp_get_num_places()):
                found = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
                openmp.omp_get_place_proc_ids(place, found)
                places.append(set(found))
    return places


def _quota() -> float:
    """Returns the least CPU quota of the process's control groups and of all those above them."""
    shares = [math.inf]
    for group in control_groups("cpu"):
        limit = " ".join(read_or_empty(group / x) for files in QUOTA_FILES.values() for x in files)
        if found := re.match(r"\s*(\d+)\s+(\d+)", limit):
            shares.append(int(found[1]) / int(found[2]))
    return min(shares)


def control_groups(controller: str) -> list[Path]:
    """Returns the folders whose limits hold for this process: its groups' and their ancestors'.

    Version 2 of control groups has one tree, and version 1 has a tree for each controller.
    """
    roots, text = {"": CGROUPS, controller: CGROUPS / controller}, read_or_empty(MEMBERSHIPS)
    folders = list(roots.values())
    for names, path in re.findall(r"^\d+:([^:\n]*):/(.*)", text, re.MULTILINE):
        for name in roots.keys() & names.split(","):
            folders += [roots[name] / each for each in (Path(path), *Path(path).parents)]
    return list(dict.fromkeys(folders))


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
