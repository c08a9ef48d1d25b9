"""Refuses code that this CPU cannot run. IREE's loader would let it die of SIGILL."""

import platform

from numpy._core._multiarray_umath import __cpu_features__

from tilewright_runtime.errors import LoadError
from tilewright_runtime.manifest import TargetInfo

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


def host_architecture() -> str:
    """`x86_64` or `aarch64`, however the operating system spells it."""
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def check_runs_here(target: TargetInfo) -> None:
    if target.architecture != host_architecture():
        problem = f"it is {target.architecture} code and this machine is {host_architecture()}"
    elif missing := [
        name for name in target.features if not __cpu_features__.get(_NUMPY_NAMES.get(name), True)
    ]:
        problem = f"this CPU lacks {', '.join(missing)}"
    else:
        return
    raise LoadError(
        f"the program was built for {target.cpu}, but {problem}; compile it with the target 'host'"
    )
