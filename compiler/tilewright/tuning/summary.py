"""What a tuning run reports."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tilewright.schedule.tuning_log import Outcome, counted
from tilewright_runtime.text import duration, table


@dataclass(frozen=True)
class TunedKernel:
    workload: str
    share: float
    """The kernel's share of the time of all tuned kernels, with the default schedules."""
    tries: int
    """The number of schedules tried, in this run and in earlier ones."""
    speedup: float
    """The accepted schedule's speedup over the default, measured in the whole model."""


@dataclass(frozen=True)
class Tuning:
    """The summary of a tuning run. It acts as its log's path, so `compile` takes it as `tuning`."""

    log: Path
    target: str
    kernels: list[TunedKernel]
    outcomes: Counter[Outcome]
    """The number of this run's candidates that had each outcome."""
    skipped: int
    """The number of candidates that were not tried because the log already had them."""
    default_seconds: float
    """The time of one call of the model with the default schedules."""
    speedup: float
    """The whole model's speedup with the log's schedules, measured in paired runs."""

    def __fspath__(self) -> str:
        return str(self.log)

    def __str__(self) -> str:
        rows = [
            [f"{x.share:.1%}", str(x.tries), f"{x.speedup:.2f}", x.workload] for x in self.kernels
        ]
        lines = [*table([">share", ">tries", ">speedup", "kernel"], rows), ""] if rows else []
        outcomes = "".join(f", {number} {outcome}" for outcome, number in self.outcomes.items())
        tried = f"tried {counted(self.outcomes.total(), 'candidate')} on {self.target}{outcomes}"
        lines.append(f"{tried}; skipped {self.skipped:,} that {self.log} had")
        if not self.kernels:
            lines.append("the model has no kernel to tune")
        elif self.speedup == 1:
            lines.append(
                f"a call takes {duration(self.default_seconds)}; nothing beat the defaults"
            )
        else:
            tuned = duration(self.default_seconds / self.speedup)
            lines.append(
                f"a call takes {duration(self.default_seconds)} by default, and {tuned} with "
                f"--tuning {self.log}: {self.speedup:.2f} times as fast"
            )
        return "\n".join(lines)
