"""The table of the CPU features that code may need, and which of them this machine has.

Python reads the table's columns for numpy and Linux. An exported library has neither, so the
compiler generates code for it that reads the registers and bits of the same rows.
"""

import ctypes
import platform
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from numpy._core._multiarray_umath import __cpu_features__

from tilewright_runtime.system.threads import read_or_empty

TILES = "amx"
"""The feature of a program whose kernels use AMX. LLVM's own names for it are listed by any program
for such a CPU, and go unchecked, since LLVM never uses AMX unasked."""
REQUEST_FOR_TILES = (158, 0x1023, 18)
"""The system call by which a process asks Linux for AMX: `arch_prctl`, and its two arguments."""


class Feature(NamedTuple):
    register: tuple[int, int, str] | int
    """The leaf, the subleaf and the register of `cpuid` on x86-64, or a key of `getauxval` on Arm.
    """
    bit: int
    numpy: str = ""
    """numpy's name. numpy asks the processor, so its answer holds under an emulator too."""
    linux: str = ""
    """The name in /proc/cpuinfo, which serves where numpy does not know the feature."""


_HWCAP, _HWCAP2 = 16, 26
FEATURES = {
    "fma": Feature((1, 0, "ecx"), 12, "FMA3"),
    "sse4.1": Feature((1, 0, "ecx"), 19, "SSE41"),
    "sse4.2": Feature((1, 0, "ecx"), 20, "SSE42"),
    "movbe": Feature((1, 0, "ecx"), 22, linux="movbe"),
    "avx": Feature((1, 0, "ecx"), 28, "AVX"),
    "f16c": Feature((1, 0, "ecx"), 29, "F16C"),
    "bmi": Feature((7, 0, "ebx"), 3, linux="bmi1"),
    "avx2": Feature((7, 0, "ebx"), 5, "AVX2"),
    "bmi2": Feature((7, 0, "ebx"), 8, linux="bmi2"),
    "avx512f": Feature((7, 0, "ebx"), 16, "AVX512F"),
    "avx512dq": Feature((7, 0, "ebx"), 17, "AVX512DQ"),
    "avx512ifma": Feature((7, 0, "ebx"), 21, linux="avx512ifma"),
    "avx512cd": Feature((7, 0, "ebx"), 28, linux="avx512cd"),
    "avx512bw": Feature((7, 0, "ebx"), 30, "AVX512BW"),
    "avx512vl": Feature((7, 0, "ebx"), 31, "AVX512VL"),
    "avx512vbmi": Feature((7, 0, "ecx"), 1, "AVX512VBMI"),
    "avx512vbmi2": Feature((7, 0, "ecx"), 6, "AVX512VBMI2"),
    "gfni": Feature((7, 0, "ecx"), 8, linux="gfni"),
    "avx512vnni": Feature((7, 0, "ecx"), 11, "AVX512VNNI"),
    "avx512bitalg": Feature((7, 0, "ecx"), 12, linux="avx512_bitalg"),
    "avx512vpopcntdq": Feature((7, 0, "ecx"), 14, linux="avx512_vpopcntdq"),
    "avx512fp16": Feature((7, 0, "edx"), 23, "AVX512FP16", "avx512_fp16"),
    TILES: Feature((7, 0, "edx"), 25, linux="amx_int8"),
    "avxvnni": Feature((7, 1, "eax"), 4, linux="avx_vnni"),
    "avx512bf16": Feature((7, 1, "eax"), 5, "AVX512BF16", "avx512_bf16"),
    "lzcnt": Feature((0x80000001, 0, "ecx"), 5, linux="abm"),
    "sse4a": Feature((0x80000001, 0, "ecx"), 6, linux="sse4a"),
    "fullfp16": Feature(_HWCAP, 10, "ASIMDHP"),
    "dotprod": Feature(_HWCAP, 20, "ASIMDDP"),
    "sve": Feature(_HWCAP, 22, "SVE"),
    "fp16fml": Feature(_HWCAP, 23, "ASIMDFHM"),
    "sve2": Feature(_HWCAP2, 1, linux="sve2"),
    "i8mm": Feature(_HWCAP2, 13, linux="i8mm"),
    "bf16": Feature(_HWCAP2, 14, linux="bf16"),
}
"""The features that our kernels use or that LLVM uses unasked, under LLVM's names."""
CHECKED_FEATURES = frozenset(FEATURES)


def host_architecture() -> str:
    """Returns `x86_64` or `aarch64`, however the operating system spells it."""
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def has_tiles() -> bool:
    """Tells whether the CPU has AMX, and Linux lets this process use it."""
    is_listed = FEATURES[TILES].linux in _linux_flags()
    return is_listed and ctypes.CDLL(None).syscall(*REQUEST_FOR_TILES) == 0


def has_feature(name: str) -> bool:
    """Tells whether this CPU has a feature. One that cannot be detected is taken on trust."""
    if name == TILES:
        return has_tiles()
    if (feature := FEATURES.get(name)) is None:
        return True
    if feature.numpy in __cpu_features__:
        return __cpu_features__[feature.numpy]
    return not feature.linux or not _linux_flags() or feature.linux in _linux_flags()


@cache
def _linux_flags() -> list[str]:
    """Returns the flags in /proc/cpuinfo, or none if it describes another architecture's host."""
    title = "Features" if host_architecture() == "aarch64" else "flags"
    line = re.search(rf"^{title}\s*:(.*)", read_or_empty(Path("/proc/cpuinfo")), re.MULTILINE)
    return line[1].split() if line else []
