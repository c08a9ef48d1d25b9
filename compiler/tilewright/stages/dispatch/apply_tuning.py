"""Gives each kernel the schedule that the tuning log recommends, and says which have none.

    %tiles = linalg.mmt4d {tilewright.schedule = [{mr = 8, nr = 48, ...}]}

becomes, with `--tuning`,

    %tiles = linalg.mmt4d {tilewright.schedule = [{mr = 7, nr = 64, ...}]}

The packs around it keep their tiles. They are the reference, which the kernel reads through.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from tilewright.analysis.affinities import Affinities
from tilewright.analysis.dispatches import dispatch_calls
from tilewright.codegen.kinds import spaces_of
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ir
from tilewright.schedule.tuning_choices import Choices
from tilewright.schedule.tuning_log import TuningLog, counted
from tilewright.targets import Target


def apply_tuning(unit: Unit, options: Options) -> None:
    if (choices := options.tuning) is None:
        return
    affinities, notices = Affinities(unit.op), list[str]()
    on_cpu = (function for call, function in dispatch_calls(unit) if affinities.cpus(call))
    functions = list(dict.fromkeys(on_cpu))
    for position, target in enumerate(affinities.targets.cpus):
        notices += _apply(choices, functions, target, position)
    if affinities.targets.gpu:
        notices.append(f"the kernels for {affinities.targets.gpu.name} are not tuned: it is a GPU")
    if log := choices.log:
        for text in [*log.notices, *_other_targets(log, affinities.targets.names), *notices]:
            choices.warn(text)


def _apply(
    choices: Choices, functions: Sequence[ir.Operation], target: Target, position: int
) -> Iterator[str]:
    """Records the log's schedules for one target, and yields the notices for the user."""
    has_record, unfit = {}, dict[str, None]()
    for function in functions:
        spaces = spaces_of(function, target.cpu, position)
        recorded = [(x, choices.schedule(target.name, x.workload)) for x in spaces]
        for space, fields in recorded:
            if fields is not None and (plan := space.parse(fields)):
                space.record(plan)
            elif fields is not None:
                unfit[space.workload] = None
        if spaces:
            has_record[spaces[-1].workload] = any(fields is not None for _, fields in recorded)
    for workload in unfit:
        yield f"ignoring the record for {workload}, whose kernel cannot have that schedule"
    if missing := [name for name, has_one in has_record.items() if not has_one]:
        share = f"{len(missing)} of {counted(len(has_record), 'kernel')}"
        yield f"no record on {target.name} for {share}: {', '.join(missing)}"


def _other_targets(log: TuningLog, names: set[str]) -> Iterator[str]:
    others = Counter(each.target for each in log.records if each.target not in names)
    for name, number in others.items():
        yield f"ignoring {counted(number)} for the target {name}, which this build is not for"
