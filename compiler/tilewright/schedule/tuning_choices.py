"""The schedules that a log recommends."""

import os
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tilewright.schedule.tuning_log import Fields, Outcome, TuningLog, TuningRecord
from tilewright_runtime import UsageError

CONVOLUTION = "convolution3x3_"
"""The prefix of a workload that is no kernel, but a choice between direct and Winograd's form."""


class TuningWarning(UserWarning):
    """A warning that part of a tuning log does not apply, or that a kernel has no record in it."""


@dataclass(frozen=True)
class Choices:
    best: Mapping[tuple[str, str], TuningRecord] = field(default_factory=dict)
    """The record to apply, for each target and workload."""
    log: TuningLog | None = None
    """The log that they come from. The tuner's own choices have none, and cause no warnings."""

    @staticmethod
    def of(records: Iterable[TuningRecord]) -> "Choices":
        """Picks the best accepted records. A schedule's latest verdict counts, by its time."""
        verdicts = sorted((each for each in records if each.is_verdict), key=lambda x: x.time)
        last = {each.key: each for each in verdicts}.values()
        accepted = (each for each in last if each.outcome is Outcome.ACCEPTED)
        return Choices().adding(sorted(accepted, key=lambda x: (x.speedup or 1, x.time)))

    def adding(self, records: Iterable[TuningRecord]) -> "Choices":
        """Returns choices in which these records replace those for the same workloads."""
        return replace(self, best={**self.best, **{(x.target, x.workload): x for x in records}})

    def schedule(self, target: str, workload: str) -> Fields | None:
        record = self.best.get((target, workload))
        return None if record is None else record.schedule

    def speedup(self, target: str, workload: str) -> float:
        """Returns the chosen schedule's speedup over the default, or 1 if none is chosen."""
        record = self.best.get((target, workload))
        return (record and record.speedup) or 1

    def warn(self, text: str) -> None:
        if self.log:
            warnings.warn(f"{self.log.path}: {text}", TuningWarning, stacklevel=1)

    def warn_of_algorithms(self, targets: Collection[str], reason: str) -> None:
        """Warns that the log's choices of an algorithm for convolutions cannot be applied."""
        workloads = [
            x for target, x in self.best if target in targets and x.startswith(CONVOLUTION)
        ]
        if workloads:
            self.warn(
                f"ignoring the choice of Winograd's form for {', '.join(workloads)}: {reason}"
            )


def read_choices(path: str | os.PathLike[str] | None) -> Choices | None:
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"tuning must be the path of a tuning log or None, got {path!r}")
    log = TuningLog.read(Path(path))
    return replace(Choices.of(log.records), log=log)
