"""Chooses which schedule of which kernel to try next.

Each kernel's search changes one parameter at a time in its best schedule so far. The target's cost
model drops the hopeless changes. The rest are ordered by that model, and by what the same change
has gained so far, in this kernel and in the others.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.schedule.tuning_log import Fields, Outcome, TuningRecord
from tilewright.tuning.tasks import Task

# A change is not tried if the cost model expects it to multiply the time by more than this.
_HOPELESS = 1.15
# When all changes to the best schedule are tried, this many next best schedules are changed.
_RUNNERS_UP = 2
# Each try of a parameter adds this to the expected cost of its next, which spreads the tries.
_REPETITION = 0.004
# This is added to a kernel's count of tries, since its first try is hardly likelier to gain than
# the next few.
_PATIENCE = 2


@dataclass(frozen=True)
class Candidate:
    search: "Search"
    plan: Any
    change: str
    base_speedup: float

    @property
    def fields(self) -> Fields:
        return self.plan.to_fields()


class Search:
    def __init__(self, task: Task, records: Iterable[TuningRecord]) -> None:
        """Starts from `records`, the measurements that earlier runs made of this task."""
        self.task, self._space, self._setting = task, task.space, task.setting
        self.speedups: dict[Any, float] = {task.space.default: 1}
        self._tried = {self._essence(task.space.default)}
        self._parameters, self.is_exhausted = Counter[str](), False
        for record in records:
            if plan := task.space.parse(record.schedule):
                self.note(plan, record)

    @property
    def tries(self) -> int:
        return len(self._tried) - 1

    @property
    def ranking(self) -> list[Any]:
        return sorted(self.speedups, key=lambda each: -self.speedups[each])

    def finalists(self, margin: float) -> list[Any]:
        """Returns the schedules that beat the default by `margin`, each family's best first."""
        better = [each for each in self.ranking if self.speedups[each] > 1 + margin]
        heads = {self._space.family(each, self._setting): each for each in reversed(better)}
        return sorted(better, key=lambda each: each not in heads.values())

    def note(self, plan: Any, record: TuningRecord) -> None:
        self._tried.add(self._essence(plan))
        if record.outcome is Outcome.OK and record.speedup:
            self.speedups[plan] = record.speedup

    def propose(self, experience: "Experience") -> Candidate | None:
        for base in self.ranking[: 1 + _RUNNERS_UP]:
            if options := self._options(base, experience):
                _, change, plan = min(options, key=lambda each: each[0])
                self._tried.add(self._essence(plan))
                self._parameters[_parameter(change)] += 1
                return Candidate(self, plan, change, self.speedups[base])
        self.is_exhausted = True
        return None

    def _options(self, base: Any, experience: "Experience") -> list[tuple[float, str, Any]]:
        """Lists the untried changes to `base` as (score, change, schedule). The score estimates the
        logarithm of the new time over the base's, so lower is better."""
        own, options = self._space.estimate(base, self._setting), []
        for change, plan in self._space.changes(base, self._setting):
            if self._space.allows(plan) and self._essence(plan) not in self._tried:
                ratio = self._space.estimate(plan, self._setting) / own
                expected = math.log(ratio) / 2 - experience.gain(self, change)
                if ratio <= _HOPELESS:
                    expected += _REPETITION * self._parameters[_parameter(change)]
                    options.append((expected, change, plan))
        return options

    def _essence(self, plan: Any) -> object:
        return self._space.essence(plan, self._setting)


class Experience:
    """The gains that each change of a parameter has brought so far, as logarithms of speedups."""

    def __init__(self) -> None:
        self._gains = defaultdict[tuple[type, str], list[tuple[Search, float]]](list)

    def note(self, candidate: Candidate, speedup: float) -> None:
        key = type(candidate.search.task.space), candidate.change
        self._gains[key].append((candidate.search, math.log(speedup / candidate.base_speedup)))

    def gain(self, search: Search, change: str) -> float:
        """Predicts a change's gain: the mean of a prior of zero and the gains seen, in which those
        of this kernel count double."""
        seen = [
            (1 + (x is search), gain) for x, gain in self._gains[type(search.task.space), change]
        ]
        return sum(weight * gain for weight, gain in seen) / (1 + sum(x for x, _ in seen))


def next_candidate(searches: Sequence[Search], experience: Experience) -> Candidate | None:
    """Proposes the next try. Slower kernels get more tries, with diminishing returns."""
    while remaining := [each for each in searches if not each.is_exhausted]:
        search = max(
            remaining, key=lambda each: each.task.seconds / (each.tries + _PATIENCE) ** 1.5
        )
        if candidate := search.propose(experience):
            return candidate
    return None


def _parameter(change: str) -> str:
    """Names the parameter that a change sets: the first purely alphabetic word of its text."""
    return next(word for word in change.split() if word.isalpha())
