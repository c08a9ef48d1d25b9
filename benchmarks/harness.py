"""Timing on a noisy machine: engines take turns in short bursts, and each keeps its best burst.

A GPU bundle carries this module, so it imports neither the compiler nor a peer.
"""

import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from limits import CPUS

Engine = Callable[[], Any]

PAUSE_SECONDS = 0.2
"""The pause before a burst, in which the previous engine's spinning threads go to sleep."""

_BURST_SECONDS = 0.15
_MIN_CALLS = 3
# Calls that take this long together average out the noise, however few they are.
_LONG_BURST_SECONDS = 1.0
_FEATURES = {
    "avx2": "AVX2",
    "avx512f": "AVX-512",
    "avx512_vnni": "VNNI",
    "avx512_bf16": "bf16",
    "amx_tile": "AMX",
}


def race(
    engines: Mapping[str, Engine], rounds: int, pause: float = PAUSE_SECONDS
) -> dict[str, float]:
    """Returns each engine's best burst median, in seconds for one call."""
    best = dict.fromkeys(engines, float("inf"))
    for _ in range(rounds):
        for name, engine in engines.items():
            time.sleep(pause)
            best[name] = min(best[name], _burst(engine))
    return best


def fastest(times: Mapping[str, float], prefix: str) -> float:
    """Returns the best time among the engines whose name starts with `prefix`."""
    return min(seconds for name, seconds in times.items() if name.startswith(prefix))


def cpu_description() -> str:
    """Returns the number of usable cores, the CPU's name, and its features that decide speed."""
    info = Path("/proc/cpuinfo").read_text()
    model, flags = re.search(r"model name\s*: (.*)", info), set(info.split())
    features = ", ".join(title for flag, title in _FEATURES.items() if flag in flags)
    cores = f"{len(CPUS)} cores of {model[1] if model else platform.machine()}"
    return f"{cores} with {features}" if features else cores


def figure(value: float) -> str:
    """Formats a measurement with three significant digits, or as a whole number if it has more."""
    return f"{value:#.3g}" if value < 99.95 else f"{value:,.0f}"


def _burst(engine: Engine) -> float:
    times: list[float] = []
    first = end = time.perf_counter()
    while end - first < (_LONG_BURST_SECONDS if len(times) < _MIN_CALLS else _BURST_SECONDS):
        start = time.perf_counter()
        engine()
        end = time.perf_counter()
        times.append(end - start)
    return statistics.median(times)
