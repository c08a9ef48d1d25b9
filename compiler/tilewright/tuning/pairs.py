"""Compares a candidate with its rival: their answers, and their times in paired runs."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.tuning.log import Outcome
from tilewright.tuning.workers import Failure

# A schedule reorders sums, and so may move a value across a threshold that an integer comes from.
_CHANGED_INTEGERS = 1e-3
_LEAST_SHARE_OF_WINS = 2 / 3


@dataclass(frozen=True)
class Pairs:
    """The machine's pace drifts, so only times that were taken together compare."""

    times: list[float]
    rival_times: list[float]

    @property
    def speedup(self) -> float:
        return statistics.median(self._ratios)

    def wins_by(self, margin: float) -> bool:
        wins = sum(each > 1 for each in self._ratios)
        return self.speedup >= 1 + margin and wins >= _LEAST_SHARE_OF_WINS * len(self.times)

    @property
    def _ratios(self) -> list[float]:
        return [b / a if a and b else 1 for a, b in zip(self.times, self.rival_times, strict=True)]


def turns(count: int, seconds: float, least: int, most: int) -> Iterator[int]:
    """Whose turn it is. Each round has all of them, and every other one goes backwards."""
    deadline = time.monotonic() + seconds
    for number in range(most):
        if number >= least and time.monotonic() > deadline:
            return
        yield from reversed(range(count)) if number % 2 else range(count)


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def check_answers(
    results: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: float
) -> None:
    """The tolerance is a share of a result's scale. Raises Failure."""
    for result, wanted in zip(results, expected, strict=True):
        if result.shape != wanted.shape:
            raise Failure(Outcome.WRONG, f"a result has the shape {result.shape}")
        if "float" not in wanted.dtype.name:
            if np.count_nonzero(result != wanted) > _CHANGED_INTEGERS * wanted.size:
                raise Failure(Outcome.WRONG, "a result of integers differs")
            continue
        share = max(tolerance, 2 * float(np.spacing(wanted.dtype.type(1))))
        with np.errstate(all="ignore"):
            result, wanted = result.astype(np.float64), wanted.astype(np.float64)
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            if not np.isclose(result, wanted, 0, share * scale, equal_nan=True).all():
                raise Failure(
                    Outcome.WRONG, f"a result is off by more than {share:.0e} of its scale"
                )
