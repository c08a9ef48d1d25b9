"""One row of a table before it is measured: engines that do the same job, and how to judge them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from harness import Engine, race
from results import OURS, Row

# After so many rounds, a peer's set-ups that take so much longer than its best one drop out.
_HEAT_ROUNDS, _HEAT_MARGIN = 2, 1.3


class WrongAnswer(Exception):
    """Tilewright's answer is outside the tolerance, so its time means nothing."""


@dataclass(frozen=True)
class Metric:
    """A way to measure the error of an answer."""

    tolerance: float
    """The largest error that Tilewright may have."""
    title: str = ""
    """The title of its column. Without one, errors are checked but not shown."""
    format: str = ".1%"


EXACT = Metric(1e-4)
"""The largest error of an f32 result, as a share of the result's scale."""


@dataclass(frozen=True)
class Limit:
    """A bound on the speed that the machine sets, which takes its turns beside the engines."""

    engine: Engine
    calls: float = 1
    """The number of its calls that do as much work as one call of the contest."""


@dataclass(frozen=True)
class Contest:
    title: str
    engines: Mapping[str, Engine]
    """The engines by name: `OURS`, a peer's name, or `"PEER: SET-UP"` where a peer has several."""
    error: Callable[[str], float] | None
    """Runs the engine of that name and returns its error. It is None if there is no answer."""
    metric: Metric = EXACT
    tokens: int = 0
    limits: Mapping[str, Limit] = field(default_factory=dict)
    details: Callable[[], Mapping[str, str]] = dict
    """Returns further cells by the titles of their columns. It is called after the race."""

    def run(self, rounds: int, pause: float) -> Row:
        """Checks every answer, and then races the engines.

        A peer whose answer is wrong stays in the race, since leaving it out could only favour us.
        """
        errors = {name: self.error(name) for name in self.engines} if self.error else {}
        if not errors.get(OURS, 0) <= self.metric.tolerance:
            raise WrongAnswer(
                f"{self.title}: the error is {errors[OURS]:.1e}, "
                f"and {self.metric.tolerance:.1e} is allowed"
            )
        times = self._race(rounds, pause)
        winners = self._best_setups(times)
        details = {
            f"share of {name}": f"{times[name] * limit.calls / times[OURS]:.0%}"
            for name, limit in self.limits.items()
        }
        if self.metric.title:
            rival = sorted(set(winners.values()) - {OURS}, key=times.__getitem__)[:1]
            cells = (format(errors[name], self.metric.format) for name in (OURS, *rival))
            details[f"{self.metric.title}: ours, the peer's"] = ", ".join(cells)
        notes = [
            f"{self.title}: the answer of {peer} has an error of {errors[name]:.1e}."
            for peer, name in winners.items()
            if not errors.get(name, 0) <= max(self.metric.tolerance, EXACT.tolerance)
        ]
        seconds = {peer: times[name] for peer, name in winners.items()}
        return Row(self.title, seconds, {**details, **self.details()}, self.tokens, notes)

    def _race(self, rounds: int, pause: float) -> dict[str, float]:
        engines = {**self.engines, **{name: each.engine for name, each in self.limits.items()}}
        heat = race(engines, min(rounds, _HEAT_ROUNDS), pause)
        winners = self._best_setups(heat)
        finalists = {
            name: engine
            for name, engine in engines.items()
            if heat[name] <= _HEAT_MARGIN * heat[winners.get(_peer(name), name)]
        }
        final = race(finalists, rounds - _HEAT_ROUNDS, pause)
        return {name: min(seconds, final.get(name, seconds)) for name, seconds in heat.items()}

    def _best_setups(self, times: Mapping[str, float]) -> dict[str, str]:
        """Returns the name of the fastest engine of each peer, and `OURS` for Tilewright."""
        setups: dict[str, list[str]] = {}
        for name in self.engines:
            setups.setdefault(_peer(name), []).append(name)
        return {peer: min(names, key=times.__getitem__) for peer, names in setups.items()}


def exact_contest(
    title: str, engines: Mapping[str, Engine], reference: Engine, **fields: Any
) -> Contest:
    """Returns a contest whose engines must give the reference's first result, as f32 allows."""
    expected = cache(lambda: _first(reference()))

    def error(name: str) -> float:
        return float(np.abs(_first(engines[name]()) - expected()).max() / np.abs(expected()).max())

    return Contest(title, engines, error, **fields)


def _first(result: Any) -> np.ndarray:
    array = np.asarray(result[0] if isinstance(result, tuple | list) else result)
    return array.astype(np.result_type(array, np.float64))


def _peer(engine_name: str) -> str:
    return engine_name.partition(": ")[0]
