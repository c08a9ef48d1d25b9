"""Decides which schedules are accepted.

A kernel that runs alone sees other cache contents than it does in the model. So each kernel's best
few schedules, its finalists, are timed again inside the model, and the winners together must then
make the whole model faster.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.schedule.tuning_choices import Choices
from tilewright.schedule.tuning_log import Outcome, TuningRecord
from tilewright.tuning.pairs import Pairs
from tilewright.tuning.run import TuningRun
from tilewright.tuning.search import Search
from tilewright.tuning.workers import Failure

# The least relative gain that is not taken for noise.
_MARGIN = 0.01
# If the budget covers this many builds of the model, each kernel has four finalists, not two.
_AMPLE_BUILDS = 20


@dataclass(frozen=True)
class Verdicts:
    run: TuningRun
    searches: Sequence[Search]
    accepted: Choices
    """The schedules that earlier runs accepted."""
    algorithms: Sequence[TuningRecord]
    """The convolution algorithms that this run chose. The kernels that it tuned depend on them."""

    @property
    def seconds_needed(self) -> float:
        builds = -(-self._finalists // len(self.run.workers)) + 1
        return 1.25 * builds * self.run.build_seconds + 2.5 * self.run.comparing_seconds

    def decide(self) -> Pairs | None:
        """Accepts or rejects the finalists, and logs the verdicts.

        Returns the model's times with the accepted schedules, paired with the default's. Returns
        None if there was nothing to time or the timing failed.
        """
        winners = [*self.algorithms, *self._time_finalists()]
        if not winners and not self.accepted.best:
            self._confirm_defaults()
            return None
        self.run.display.step("timing the whole model")
        try:
            default, earlier, tuned = self._time_whole(winners)
        except Failure as failure:
            self._log(winners, Outcome.REJECTED, f"in the whole model, {failure}")
            return None
        gains = all(Pairs(tuned, rival).speedup > 1 for rival in (earlier, default))
        note = (
            f"the whole model ran {Pairs(tuned, default).speedup:.3f} times as fast as the default"
        )
        self._log(winners, Outcome.ACCEPTED if gains else Outcome.REJECTED, note)
        if not gains and Pairs(default, earlier).wins_by(_MARGIN):
            own = list(self.accepted.best.values())
            self._log(own, Outcome.REJECTED, "the whole model ran faster by default")
            earlier = default
        self._confirm_defaults()
        return Pairs(tuned if gains else earlier, default)

    @property
    def _finalists(self) -> int:
        return 4 if self.run.budget >= _AMPLE_BUILDS * self.run.build_seconds else 2

    def _time_finalists(self) -> list[TuningRecord]:
        """Times the finalists in the model, logs the losers, and returns the winners. The nth build
        has the nth finalist of every kernel, so a few builds serve them all."""
        run, base = self.run, self.accepted.adding(self.algorithms)
        entries = {search: self._entries(search) for search in self.searches}
        builds = [
            {search: own[rank] for search, own in entries.items() if rank < len(own)}
            for rank in range(max(map(len, entries.values()), default=0))
        ]
        if not builds:
            return []
        run.display.step("timing the best schedules in the model")
        try:
            paths = run.build(base, *(base.adding(each.values()) for each in builds))
            rival, *timings = run.time(paths, by_dispatch=True, share=1.5)
        except Failure as failure:
            finalists = [x for build in builds for x in build.values()]
            self._log(finalists, Outcome.REJECTED, f"in the whole model, {failure}")
            return []
        winners = []
        for search, own in entries.items():
            numbers, results = search.task.dispatches, []
            rival_speedup = self.accepted.speedup(run.target, search.task.space.workload)
            for entry, timing in zip(own, timings, strict=False):
                pairs = Pairs(timing.of(numbers), rival.of(numbers))
                record = run.record(
                    entry.workload, entry.sizes, entry.schedule, pairs, rival_speedup
                )
                results.append((pairs.wins_by(_MARGIN), pairs.speedup, record))
            results.sort(key=lambda each: each[:2], reverse=True)
            won = [record for wins, _, record in results[:1] if wins]
            losers = [record for *_, record in results[len(won) :]]
            self._log(losers, Outcome.REJECTED, "in the model, another schedule was as fast")
            winners += won
        return winners

    def _entries(self, search: Search) -> list[TuningRecord]:
        workload, sizes = search.task.space.workload, search.task.setting.sizes
        judged = [x.schedule for x in self.run.records_of(workload, sizes) if x.is_verdict]
        best = search.finalists(_MARGIN)[: self._finalists]
        return [
            self.run.record(workload, sizes, x.to_fields(), None)
            for x in best
            if x.to_fields() not in judged
        ]

    def _time_whole(self, winners: Sequence[TuningRecord]) -> list[list[float]]:
        """Times the whole model by default, with the schedules accepted earlier, and with the
        winners added to those."""
        paths = self.run.build(Choices(), self.accepted, self.accepted.adding(winners))
        distinct = list(dict.fromkeys(paths))
        timings = self.run.time(distinct, by_dispatch=False)
        return [timings[distinct.index(each)].calls for each in paths]

    def _confirm_defaults(self) -> None:
        """Logs the default as accepted wherever nothing beat it, so that `--tuning` does not report
        the kernel as untuned."""
        chosen = Choices.of(self.run.log.records)
        for search in self.searches:
            space, sizes = search.task.space, search.task.setting.sizes
            if search.tries and chosen.schedule(self.run.target, space.workload) is None:
                record = self.run.record(space.workload, sizes, space.default.to_fields(), None)
                self._log([record], Outcome.ACCEPTED, "nothing beat the default")

    def _log(self, records: Sequence[TuningRecord], outcome: Outcome, note: str) -> None:
        for each in records:
            self.run.log.append(replace(each, outcome=outcome, note=note, time=time.time()))
