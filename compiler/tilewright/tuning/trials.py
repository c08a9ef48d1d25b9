"""Tries schedules for the kernels, each alone and against its default, until the time is up."""

import statistics
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from tilewright.schedule.tuning_log import TuningRecord
from tilewright.tuning.pairs import Pairs
from tilewright.tuning.run import TuningRun
from tilewright.tuning.search import Candidate, Experience, Search, next_candidate
from tilewright.tuning.workers import Failure

# How far a candidate's result may lie from the default schedule's, as a share of its scale.
_TOLERANCE = 1e-4


class Trials:
    def __init__(self, run: TuningRun, searches: Sequence[Search]) -> None:
        self._run, self._searches, self._experience = run, list(searches), Experience()
        self._defaults: dict[Search, Path] = {}
        self._default_rates: dict[Search, float] = {}

    def until(self, deadline: float) -> None:
        """Tries batches of candidates until the deadline, and at least one batch. The workers
        compile a batch in parallel, and then one worker times its candidates in turn."""
        while batch := self._next_batch():
            for candidate, built in zip(batch, self._build(batch), strict=True):
                self._note(candidate, self._measure(candidate.search, built))
            if time.monotonic() >= deadline:
                return

    def _next_batch(self) -> list[Candidate]:
        count = len(self._run.workers)
        return list(
            filter(None, (next_candidate(self._searches, self._experience) for _ in range(count)))
        )

    def _build(self, batch: list[Candidate]) -> list[Path | Failure]:
        """Builds the candidates, and any of their kernels' defaults that is not built yet. If a
        default fails to build, so do its candidates, and the next batch tries it again."""
        run = self._run
        new = list(dict.fromkeys(x.search for x in batch if x.search not in self._defaults))
        wanted = [(x.search, x.fields) for x in batch] + [
            (x, x.task.space.default.to_fields()) for x in new
        ]
        paths = [run.new_path() for _ in wanted]
        jobs = [
            partial(x.task.harness.build, y, z) for (x, y), z in zip(wanted, paths, strict=True)
        ]
        failures = run.workers.run(jobs, run.timeout or run.limit)
        built = [failure or path for failure, path in zip(failures, paths, strict=True)]
        defaults = dict(zip(new, built[len(batch) :], strict=True))
        self._defaults |= {search: x for search, x in defaults.items() if isinstance(x, Path)}
        return [
            failure if isinstance(failure := defaults.get(each.search), Failure) else own
            for each, own in zip(batch, built, strict=False)
        ]

    def _measure(self, search: Search, built: Path | Failure) -> Pairs | Failure:
        if isinstance(built, Failure):
            return built
        run, harness = self._run, search.task.harness
        tolerance = max([_TOLERANCE, *(x.kernel_tolerance for x in run.model.options.schemes)])
        settings = run.model.threads, tolerance, max(search.speedups.values())
        job = partial(harness.measure, built, self._defaults[search], *settings)
        (result,) = run.workers.run([job], run.timeout or run.limit)
        built.unlink()
        return result

    def _note(self, candidate: Candidate, result: Pairs | Failure) -> None:
        run, search, task = self._run, candidate.search, candidate.search.task
        record = run.record(task.space.workload, task.setting.sizes, candidate.fields, result)
        run.log.append(record)
        search.note(candidate.plan, record)
        if isinstance(result, Pairs):
            self._experience.note(candidate, result.speedup)
            rate = task.operations / statistics.median(result.rival_times) / 1e9
            self._default_rates.setdefault(search, rate)
        self._show(search, record)

    def _show(self, search: Search, record: TuningRecord) -> None:
        """Reports a trial. Its speed is given as the default's first measured speed times the
        speedup, which hides the machine's drift."""
        rate = self._default_rates.get(search, 0.0)
        self._run.display.trial(
            f"{self._searches.index(search) + 1}/{len(self._searches)}",
            record.workload,
            rate * record.speedup if record.speedup else record.outcome,
            rate * max(search.speedups.values()),
        )
