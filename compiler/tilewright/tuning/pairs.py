"""Compares a candidate with its rival, the baseline: their answers, and their paired times."""

import itertools
import math
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.schedule.tuning_log import Outcome
from tilewright.tuning.workers import Failure

# The share of an integer result's elements that may differ. A schedule reorders sums, which can
# move a float across the threshold that decides an integer.
_CHANGED_INTEGERS = 1e-3
_LEAST_SHARE_OF_WINS = 2 / 3


@dataclass(frozen=True)
class Pairs:
    """The times of a candidate and its rival, taken in pairs because the machine's speed drifts."""

    times: list[float]
    rival_times: list[float]

    @property
    def speedup(self) -> float:
        """The lower of two estimates: the median ratio, which resists drift, and the ratio of the
        means of the faster halves, which resists interruptions."""
        own, rivals = (_mean_of_faster_half(each) for each in (self.times, self.rival_times))
        return min(statistics.median(self._ratios), rivals / own if own else 1)

    @property
    def uncertainty(self) -> float:
        """A rough estimate of the speedup's standard error."""
        low, _, high = statistics.quantiles(self._ratios)
        return (high - low) / math.sqrt(len(self.times))

    def wins_by(self, margin: float) -> bool:
        wins = sum(each > 1 for each in self._ratios)
        return self.speedup >= 1 + margin and wins >= _LEAST_SHARE_OF_WINS * len(self.times)

    @property
    def _ratios(self) -> list[float]:
        return [b / a if a and b else 1 for a, b in zip(self.times, self.rival_times, strict=True)]


def _mean_of_faster_half(times: Sequence[float]) -> float:
    return statistics.fmean(sorted(times)[: (len(times) + 1) // 2])


def turns(count: int, least: int, is_done: Callable[[], bool]) -> Iterator[int]:
    """Yields the index of the program to run next, for at least `least` rounds. Each round runs all
    `count` programs in random order, so that a periodic disturbance favours none."""
    shuffler = random.Random(0)
    for number in itertools.count():
        if number >= least and is_done():
            return
        yield from shuffler.sample(range(count), count)


def check_answers(
    results: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: float
) -> None:
    """Raises Failure if a result differs from the expected one by more than `tolerance` times the
    largest finite magnitude in that one."""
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
