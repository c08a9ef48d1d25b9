"""Chooses between a direct convolution and Winograd's, by timing each in the whole model.

The choice changes the dispatches and the layouts between them, so a convolution's time is that of
all the dispatches from its source line, including the transforms and any copies.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.core.unit import Unit
from tilewright.mlir.locations import module_path, source_line, stored_line
from tilewright.schedule.tuning_choices import Choices
from tilewright.schedule.tuning_log import Outcome, TuningRecord
from tilewright.stages.tiling.transform_convolutions import ALGORITHMS, TILE, eligible_convolutions
from tilewright.tuning.pairs import Pairs
from tilewright.tuning.run import TuningRun
from tilewright.tuning.whole_model import Timing
from tilewright.tuning.workers import Failure
from tilewright.weights.constants import Constants
from tilewright_runtime.format.artifact import Artifact

# The least gain for which the algorithm is changed. Tuning the kernels could undo a smaller one.
_MARGIN = 0.03
# The comparison is skipped unless there is time for this many builds of the model. It takes two
# itself and a third for the winners, and the kernels' search must still follow.
_BUILDS_NEEDED = 8


@dataclass(frozen=True)
class _Convolution:
    workload: str
    locations: set[tuple[str, str | None]]
    tile: int
    """The size of Winograd's tile in the baseline build, or 0 for a direct convolution."""
    speedup: float


def choose_algorithms(run: TuningRun, unit: Unit, accepted: Choices) -> list[TuningRecord]:
    """Times the algorithms that the log lacks, and returns the best for each convolution that one
    speeds up. `Verdicts` accepts or rejects them later."""
    convolutions, winners = _convolutions(run, unit, accepted), []
    trials: list[dict[str, TuningRecord]] = [{} for _ in ALGORITHMS[1:]]
    for each in convolutions:
        known = [x.schedule for x in run.records_of(each.workload, [])]
        untried = [x for x in ALGORITHMS if x != each.tile and {TILE: x} not in known]
        for trial, tile in zip(trials, untried, strict=False):
            trial[each.workload] = run.record(each.workload, [], {TILE: tile}, None)
    if trials[0] and run.seconds_left > _BUILDS_NEEDED * run.build_seconds:
        run.display.step("comparing the algorithms for convolutions")
        _measure(run, convolutions, accepted, list(filter(None, trials)))
    for each in convolutions:
        records = run.records_of(each.workload, [])
        judged = [x.schedule for x in records if x.is_verdict]
        fresh = [x for x in records if x.outcome is Outcome.OK and x.schedule not in judged]
        better = [x for x in fresh if (x.speedup or 0) >= each.speedup * (1 + _MARGIN)]
        winners += sorted(better, key=lambda x: x.speedup or 0)[-1:]
    return winners


def _convolutions(run: TuningRun, unit: Unit, accepted: Choices) -> list[_Convolution]:
    locations, tiles = defaultdict[str, set[tuple[str, str | None]]](set), {}
    for product, workload, tile in eligible_convolutions(unit, Constants(unit)):
        line = source_line(product.op.location)
        locations[workload].add((module_path(product.op.location), line and stored_line(line)))
        tiles[workload] = tile
    found = []
    for workload, tile in tiles.items():
        tile = (accepted.schedule(run.target, workload) or {}).get(TILE, tile)
        speedup = accepted.speedup(run.target, workload)
        found.append(_Convolution(workload, locations[workload], tile, speedup))
    return found


def _measure(
    run: TuningRun,
    convolutions: Sequence[_Convolution],
    accepted: Choices,
    trials: list[dict[str, TuningRecord]],
) -> None:
    try:
        paths = run.build(accepted, *(accepted.adding(each.values()) for each in trials))
        timings = run.time(paths, by_dispatch=True)
    except Failure as failure:
        for record in (x for trial in trials for x in trial.values()):
            run.log.append(run.record(record.workload, [], record.schedule, failure))
        return
    for each in convolutions:
        rival, *others = (_times(each, *build) for build in zip(paths, timings, strict=True))
        for trial, times in zip(trials, others, strict=True):
            if tried := trial.get(each.workload):
                pairs = Pairs(times, rival)
                run.log.append(run.record(each.workload, [], tried.schedule, pairs, each.speedup))


def _times(convolution: _Convolution, path: Path, timing: Timing) -> list[float]:
    dispatches = enumerate(Artifact(path, check_weights=False).manifest.dispatches)
    return timing.of([at for at, x in dispatches if (x.module, x.source) in convolution.locations])
