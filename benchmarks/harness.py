"""Timing on a noisy machine: engines take turns in short bursts, and each keeps its best burst."""

import platform
import re
import statistics
import time
import timeit
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from limits import CPUS

Engine = Callable[[], Any]
Rows = Iterator[Sequence[object]]
"""The titles come first."""

_BURST_SECONDS = 0.15
_MIN_CALLS = 3
# Long enough for the previous engine's spinning threads to go to sleep.
_PAUSE_SECONDS = 0.2
TOLERANCE = 1e-4


def race(
    engines: Mapping[str, Engine], rounds: int, pause: float = _PAUSE_SECONDS
) -> dict[str, float]:
    """Each engine's best burst median, in seconds for one call."""
    best = dict.fromkeys(engines, float("inf"))
    for _ in range(rounds):
        for name, engine in engines.items():
            time.sleep(pause)
            best[name] = min(best[name], _burst(engine))
    return best


def time_over(engine: Engine, other: Engine, seconds: float) -> float:
    """The median ratio of calls in turn. For engines that do not spin, it resolves a percent."""
    ratios, deadline = list[float](), time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        order = [engine, other][:: -1 if len(ratios) % 2 else 1]
        times = {each: timeit.repeat(each, number=1, repeat=2)[-1] for each in order}
        ratios.append(times[engine] / times[other])
    return statistics.median(ratios)


def relative_error(result: Any, expected: np.ndarray) -> float:
    """The largest error, as a fraction of the result's scale."""
    return float(np.abs(np.asarray(result) - expected).max() / np.abs(expected).max())


def check_answers(engines: Mapping[str, Engine], expected: np.ndarray) -> None:
    for name, engine in engines.items():
        error = relative_error(engine(), expected)
        if not error <= TOLERANCE:
            raise SystemExit(f"{name} is wrong: its error is {error:.1e} of the result's scale")


def fastest(times: Mapping[str, float], prefix: str | tuple[str, ...]) -> float:
    """The best time among the engines whose name starts so."""
    return min(seconds for name, seconds in times.items() if name.startswith(prefix))


def print_machine(*packages: str) -> None:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    print(f"{model[1] if model else platform.machine()}, {len(CPUS)} cores; {versions}\n")


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(titles: Sequence[str]) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_table(rows: Rows) -> None:
    print_header(list(map(str, next(rows))))
    for row in rows:
        print_row(*row)
    print()


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 1 else f"{seconds * 1e3:.0f}"


def _burst(engine: Engine) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + _BURST_SECONDS
    while len(times) < _MIN_CALLS or time.perf_counter() < deadline:
        start = time.perf_counter()
        engine()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
