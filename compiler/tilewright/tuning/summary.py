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
    """Of the model's time, before this run."""
    tries: int
    """In this run and in earlier ones."""
    speedup: float
    """Of the accepted schedule over the default, in the model."""


@dataclass(frozen=True)
class Tuning:
    """It stands for its log's path, so `compile` takes it as `tuning`."""

    log: Path
    target: str
    kernels: list[TunedKernel]
    outcomes: Counter[Outcome]
    """Of the candidates that this run tried."""
    skipped: int
    """Candidates that the log had already."""
    default_seconds: float
    """Of one call of the model."""
    speedup: float
    """Of the model with the log, in paired runs."""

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
