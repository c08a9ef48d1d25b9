"""Builds and times the whole model. Worker processes call these methods."""

import pickle
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from tilewright import pipeline
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.insight.profile import time_shares
from tilewright.schedule.tuning_choices import Choices
from tilewright.tuning.pairs import check_answers, turns
from tilewright_runtime import Program, load, trace
from tilewright_runtime.examples import aligned
from tilewright_runtime.timing import time_calls, warm_up

_LEAST_ROUNDS, _MOST_ROUNDS = 9, 300
_WARM_UP_SECONDS = 0.1


@dataclass(frozen=True)
class Timing:
    """One program's times in each round: of the whole call, and of each dispatch if traced."""

    calls: list[float] = field(default_factory=list)
    dispatches: list[dict[int | None, float]] = field(default_factory=list)

    def of(self, numbers: Sequence[int]) -> list[float]:
        return [sum(each.get(number, 0) for number in numbers) for each in self.dispatches]


@dataclass(frozen=True)
class WholeModel:
    source: Path
    """The file with the model's IR from before any schedule is chosen."""
    inputs: Path
    options: Options
    threads: int
    tolerance: float

    def build(self, choices: Choices, output: Path) -> None:
        options = replace(self.options, tuning=choices)
        with pipeline.compilation(options):
            pipeline.build(Unit.read(self.source), output, options)

    def time(self, paths: Sequence[Path], seconds: float, by_dispatch: bool) -> list[Timing]:
        """Times the programs in alternation. Raises Failure if their answers differ."""
        programs, timings = [load(each, self.threads) for each in paths], [Timing() for _ in paths]
        for program in programs:
            program.seed(0)  # all must draw the same random numbers
        expected, *others = (each.call_flat(self._read_inputs()) for each in programs)
        for results in others:
            check_answers(results, expected, self.tolerance)
        inputs = self._read_inputs()
        for program in programs:
            program.reset()
            warm_up(program, inputs, _WARM_UP_SECONDS)
        deadline = time.monotonic() + seconds

        def is_done() -> bool:
            return time.monotonic() > deadline or len(timings[0].calls) >= _MOST_ROUNDS

        for at in turns(len(programs), _LEAST_ROUNDS, is_done):
            programs[at].reset()
            (_trace_turn if by_dispatch else _time_turn)(programs[at], inputs, timings[at])
        return timings

    def _read_inputs(self) -> list[np.ndarray]:
        return list(map(aligned, pickle.loads(self.inputs.read_bytes())))


def _time_turn(program: Program, inputs: list[np.ndarray], timing: Timing) -> None:
    """Times the second of two calls. The first brings the program back into the caches."""
    timing.calls.append(time_calls(program, inputs, 0, least=2)[1])


def _trace_turn(program: Program, inputs: list[np.ndarray], timing: Timing) -> None:
    with trace() as recorded:
        _time_turn(program, inputs, timing)
    timing.dispatches.append(dict(time_shares([x for x in recorded.events if x.call == 2])))
