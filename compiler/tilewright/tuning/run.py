"""The state that the steps of a tuning run share: its log, workers, deadline and builds."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tilewright.schedule.tuning_choices import Choices
from tilewright.schedule.tuning_log import Fields, Outcome, TuningLog, TuningRecord
from tilewright.tuning.display import Display
from tilewright.tuning.pairs import Pairs
from tilewright.tuning.whole_model import Timing, WholeModel
from tilewright.tuning.workers import Failure, Workers

# The time limit of the first build. A later job counts as hung after the least time plus this
# multiple of the first build's.
_FIRST_SECONDS, _LEAST_SECONDS, _SLOWDOWN = 3600, 20, 10
# Each comparison of whole models gets this share of the budget, within these bounds.
_COMPARING_SHARE, _COMPARING_SECONDS = 0.04, (0.5, 20)


@dataclass
class TuningRun:
    model: WholeModel
    target: str
    log: TuningLog
    workers: Workers
    display: Display
    folder: Path
    budget: float
    deadline: float
    timeout: float | None
    """The user's limit in seconds for compiling or running one candidate."""
    build_seconds: float = 0
    """The time that the first build of the whole model took."""
    _builds: dict[frozenset[object], Path] = field(default_factory=dict)
    _numbers: "itertools.count[int]" = field(default_factory=itertools.count)

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def comparing_seconds(self) -> float:
        least, most = _COMPARING_SECONDS
        return min(max(least, _COMPARING_SHARE * self.budget), most)

    @property
    def limit(self) -> float:
        """The time limit in seconds for a job that should take no longer than a build."""
        if not self.build_seconds:
            return _FIRST_SECONDS
        return _LEAST_SECONDS + _SLOWDOWN * self.build_seconds

    def new_path(self) -> Path:
        return self.folder / f"{next(self._numbers)}.vmfb"

    def build(self, *choices: Choices) -> list[Path]:
        """Builds the model with each set of schedules, reusing earlier builds. Raises Failure."""
        keys = [frozenset(x.key for x in each.best.values()) for each in choices]
        new = {
            x: (each, self.new_path())
            for x, each in zip(keys, choices, strict=True)
            if x not in self._builds
        }
        jobs, start = [partial(self.model.build, *each) for each in new.values()], time.monotonic()
        self.workers.run_or_raise(jobs, self.limit)
        self._builds |= {key: path for key, (_, path) in new.items()}
        self.build_seconds = self.build_seconds or time.monotonic() - start
        return [self._builds[each] for each in keys]

    def time(self, paths: Sequence[Path], by_dispatch: bool, share: float = 1) -> list[Timing]:
        job = partial(self.model.time, paths, share * self.comparing_seconds, by_dispatch)
        return self.workers.run_or_raise([job], len(paths) * self.limit + self.comparing_seconds)[0]

    def records_of(self, workload: str, sizes: Sequence[int]) -> list[TuningRecord]:
        """Returns the log's records of a workload at these sizes, on this target and threads."""
        alike = self.target, workload, list(sizes), self.model.threads
        return [x for x in self.log.records if (x.target, x.workload, x.sizes, x.threads) == alike]

    def record(
        self,
        workload: str,
        sizes: Sequence[int],
        schedule: Fields,
        result: Pairs | Failure | None,
        rival_speedup: float = 1,
    ) -> TuningRecord:
        """Makes a record without logging it. With no `result`, it has a speedup of 1."""
        fields: dict[str, Any] = {"outcome": Outcome.OK, "speedup": 1.0}
        if isinstance(result, Failure):
            fields = {"outcome": result.outcome, "note": result.note}
        elif result is not None:
            fields |= vars(result) | {"speedup": round(result.speedup * rival_speedup, 4)}
        threads = self.model.threads
        return TuningRecord(
            self.target, workload, schedule, sizes=list(sizes), threads=threads, **fields
        )
