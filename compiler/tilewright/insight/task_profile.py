"""Where the time of a whole task goes: into each entry point's kernels, and into all the rest."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from tilewright_runtime import Program, trace
from tilewright_runtime.tasks.phases import Times, timed_phases
from tilewright_runtime.tracing.events import Command

_REST, _FEWEST_RUNS = "the rest of the task", 2


@dataclass(frozen=True)
class Part:
    name: str
    turns: int
    seconds: float


@dataclass(frozen=True)
class TaskProfile:
    seconds: float
    """The time of the fastest run."""
    inside: list[Part]
    """The kernels of each entry point."""
    outside: list[Part]
    kernels: list[Part]
    """Each kernel, with the slowest first."""


def profile_task(program: Program, task: Callable[[], object], seconds: float) -> TaskProfile:
    """Times the phases in plain runs, and the kernels in traced runs between them."""
    task()
    runs, fastest, deadline = list[tuple[float, Times]](), math.inf, time.perf_counter() + seconds
    while len(runs) < _FEWEST_RUNS or time.perf_counter() < deadline:
        runs.append(_timed(task))
        with trace() as latest:
            took, _ = _timed(task)
        if took < fastest:
            fastest, traced = took, latest
    total, phases = min(runs, key=lambda run: run[0])
    entries = {program[name].manifest.title: name for name in program.entries}
    entry_of = {x.call: entries[x.name] for x in traced.events if x.command is Command.END}
    in_kernels, launches = defaultdict[tuple[str, str], float](float), Counter[str]()
    for event in traced.events:
        if event.command is Command.LAUNCH and event.call in entry_of:
            in_kernels[entry_of[event.call], event.name] += event.seconds or 0
            launches[event.name] += 1
    inside, outside, by_kernel = [], [], defaultdict[str, float](float)
    for name, turns in phases.items():
        own = {kernel: x for (entry, kernel), x in in_kernels.items() if entry == name}
        # A traced run may be slower, and then its kernels are taken to be slower alike.
        scale = min(1, sum(turns) / (sum(own.values()) or 1))
        for kernel, x in own.items():
            by_kernel[kernel] += x * scale
        if spent := sum(own.values()) * scale:
            inside.append(Part(f"kernels of {name}", len(turns), spent))
        title = f"calling {name}: checks, copies and launches" if name in program.entries else name
        outside.append(Part(title, len(turns), sum(turns) - spent))
    outside.append(Part(_REST, 1, total - sum(map(sum, phases.values()))))
    kernels = [Part(name, launches[name], x) for name, x in by_kernel.items()]
    return TaskProfile(total, inside, outside, sorted(kernels, key=lambda x: -x.seconds))


def _timed(task: Callable[[], object]) -> tuple[float, Times]:
    with timed_phases() as phases:
        start = time.perf_counter()
        task()
        return time.perf_counter() - start, phases
