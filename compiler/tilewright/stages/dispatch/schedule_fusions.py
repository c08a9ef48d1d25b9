"""Chooses the loops of each fusion for each CPU, by the cost model, and records them.

    util.func private @forces_dispatch_1_reduction_Dx3_f32(...)

gains

    tilewright.fusion = {cpu0 = {order = [0], unrolled = [1], lanes = [0], vectors = 1, ...}}

The numbers are axes of the function's first result. They can be edited before the kernels exist.
In a chain, the last operation of each stage has the attribute.
"""

from tilewright.analysis.affinities import Affinities
from tilewright.analysis.dispatches import Kind, dispatch_calls, text_of
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.loops.chains import Chain
from tilewright.loops.fusion import Fusion
from tilewright.loops.scheduling import Scheduler
from tilewright.mlir import attributes, memo, tags
from tilewright.schedule.schedules import FusionSchedule
from tilewright.targets.costs import costs_of


@memo.reading_only()
def schedule_fusions(unit: Unit, _options: Options) -> None:
    affinities, chosen = Affinities(unit.op), dict[str, list[list[FusionSchedule]]]()
    for call, function in dispatch_calls(unit):
        kind, cpus = attributes.get(function, tags.KIND), affinities.cpus(call)
        if kind not in (Kind.FUSION, Kind.CHAIN) or not cpus:
            continue
        stages = Chain.read(function).fusions if kind == Kind.CHAIN else []
        if (text := text_of(function)) not in chosen:
            fusions = stages or [Fusion.read(function)]
            chosen[text] = [[Scheduler(x, costs_of(cpu)).best() for cpu in cpus] for x in fusions]
        for holder, own in zip([x.root for x in stages] or [function], chosen[text], strict=True):
            for position, schedule in enumerate(own):
                schedule.record(holder, position)
