"""Chooses which schedule of which kernel to try next.

Each kernel's search changes one thing at a time in the best schedule that it has. The target's
model drops the hopeless changes. The rest go by that model, and by how the same change has fared
so far, in this kernel and in the others.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.schedule.tuning_log import Fields, Outcome, TuningRecord
from tilewright.tuning.tasks import Task

# A change that the model expects to cost more than this is not tried.
_HOPELESS = 1.15
# When the best schedule's changes run out, those of this many next best ones follow.
_RUNNERS_UP = 2
# Each try of the same knob counts against the next as a loss of so much, which spreads the tries.
_REPETITION = 0.004
# A kernel's first tries are not much more likely to gain than the next few.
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
        """The records are earlier measurements of this task."""
        self.task, self._space, self._setting = task, task.space, task.setting
        self.speedups: dict[Any, float] = {task.space.default: 1}
        self._tried = {self._essence(task.space.default)}
        self._knobs, self.is_exhausted = Counter[str](), False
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
        """Those that beat the default: the best of each family, and then the others."""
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
                self._knobs[_knob(change)] += 1
                return Candidate(self, plan, change, self.speedups[base])
        self.is_exhausted = True
        return None

    def _options(self, base: Any, experience: "Experience") -> list[tuple[float, str, Any]]:
        """Each with the logarithm of the time that it is expected to take, over the base's."""
        own, options = self._space.estimate(base, self._setting), []
        for change, plan in self._space.changes(base, self._setting):
            if self._space.allows(plan) and self._essence(plan) not in self._tried:
                ratio = self._space.estimate(plan, self._setting) / own
                expected = math.log(ratio) / 2 - experience.gain(self, change)
                if ratio <= _HOPELESS:
                    options.append(
                        (expected + _REPETITION * self._knobs[_knob(change)], change, plan)
                    )
        return options

    def _essence(self, plan: Any) -> object:
        return self._space.essence(plan, self._setting)


class Experience:
    """What each change has gained, as the logarithm of a speedup."""

    def __init__(self) -> None:
        self._gains = defaultdict[tuple[type, str], list[tuple[Search, float]]](list)

    def note(self, candidate: Candidate, speedup: float) -> None:
        key = type(candidate.search.task.space), candidate.change
        self._gains[key].append((candidate.search, math.log(speedup / candidate.base_speedup)))

    def gain(self, search: Search, change: str) -> float:
        """A mean that starts at zero, and in which the kernel's own tries count double."""
        seen = [
            (1 + (x is search), gain) for x, gain in self._gains[type(search.task.space), change]
        ]
        return sum(weight * gain for weight, gain in seen) / (1 + sum(x for x, _ in seen))


def next_candidate(searches: Sequence[Search], experience: Experience) -> Candidate | None:
    """Kernels get tries by their share of the model's time, with diminishing returns."""
    while remaining := [each for each in searches if not each.is_exhausted]:
        search = max(
            remaining, key=lambda each: each.task.seconds / (each.tries + _PATIENCE) ** 1.5
        )
        if candidate := search.propose(experience):
            return candidate
    return None


def _knob(change: str) -> str:
    """Its first word without digits."""
    return next(word for word in change.split() if word.isalpha())
