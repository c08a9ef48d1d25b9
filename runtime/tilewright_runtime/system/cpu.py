"""Refuses code that this CPU cannot run. IREE's loader would let it die of SIGILL."""

import ctypes
import platform
import re
from functools import cache
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__

from tilewright_runtime.errors import LoadError
from tilewright_runtime.format.manifest import TargetInfo

# LLVM's names for the features that numpy detects. numpy asks the processor itself, so its
# answers hold under an emulator too, where /proc/cpuinfo describes the host.
_NUMPY_NAMES = {
    "sse4.1": "SSE41",
    "sse4.2": "SSE42",
    "avx": "AVX",
    "avx2": "AVX2",
    "fma": "FMA3",
    "f16c": "F16C",
    "avx512f": "AVX512F",
    "avx512bw": "AVX512BW",
    "avx512dq": "AVX512DQ",
    "avx512vl": "AVX512VL",
    "avx512vnni": "AVX512VNNI",
    "avx512vbmi": "AVX512VBMI",
    "avx512vbmi2": "AVX512VBMI2",
    "avx512bf16": "AVX512BF16",
    "avx512fp16": "AVX512FP16",
    "fullfp16": "ASIMDHP",
    "dotprod": "ASIMDDP",
    "fp16fml": "ASIMDFHM",
    "sve": "SVE",
}
# Linux's names for the features that LLVM uses unasked, where numpy does not know them.
_LINUX_NAMES = {
    **{name: name for name in ("bmi2", "movbe", "sse4a", "gfni", "avx512cd", "avx512ifma")},
    **{f"avx512{name}": f"avx512_{name}" for name in ("bf16", "fp16", "bitalg", "vpopcntdq")},
    **{name: name for name in ("i8mm", "bf16", "sve2")},
    "bmi": "bmi1",
    "lzcnt": "abm",
    "avxvnni": "avx_vnni",
}
TILES = "amx"
"""The feature of a program whose kernels use AMX. LLVM's own names for it are listed by any program
for such a CPU, and go unchecked, since LLVM never uses AMX unasked."""
REQUEST_FOR_TILES = (158, 0x1023, 18)
"""The system call by which a process asks Linux for AMX: `arch_prctl`, and its two arguments."""
CHECKED_FEATURES = frozenset({*_NUMPY_NAMES, *_LINUX_NAMES, TILES})


def host_architecture() -> str:
    """`x86_64` or `aarch64`, however the operating system spells it."""
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def obstacle(target: TargetInfo) -> str | None:
    """Why this machine cannot run the target's code, or None if it can."""
    if target.architecture != host_architecture():
        return f"it is {target.architecture} code and this machine is {host_architecture()}"
    missing = [name for name in target.features if not _has(name)]
    return f"this CPU lacks {', '.join(missing)}" if missing else None


def check_runs_here(target: TargetInfo) -> None:
    if problem := obstacle(target):
        raise LoadError(
            f"the program was built for {target.cpu}, but {problem}; "
            "compile it with the target 'host'"
        )


def has_tiles() -> bool:
    """Whether the CPU has AMX, and Linux lets this process use it."""
    return "amx_int8" in _linux_flags() and ctypes.CDLL(None).syscall(*REQUEST_FOR_TILES) == 0


def _has(feature: str) -> bool:
    if feature == TILES:
        return has_tiles()
    if _NUMPY_NAMES.get(feature) in __cpu_features__:
        return __cpu_features__[_NUMPY_NAMES[feature]]
    flags = _linux_flags()
    return not flags or feature not in _LINUX_NAMES or _LINUX_NAMES[feature] in flags


@cache
def _linux_flags() -> list[str]:
    """Empty if they are unknown, or are those of an emulator's host of another architecture."""
    title = "Features" if host_architecture() == "aarch64" else "flags"
    try:
        line = re.search(rf"^{title}\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        return []
    return line[1].split() if line else []
