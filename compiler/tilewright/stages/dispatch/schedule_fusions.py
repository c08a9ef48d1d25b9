"""Chooses the loops of each fusion for each CPU, by the cost model, and records them.

    util.func private @forces_dispatch_1_reduction_Dx3_f32(...)

gains

    tilewright.fusion = {cpu0 = {order = [0], unrolled = [1], lanes = [0], vectors = 1, ...}}

The numbers are axes of the function's first result. They can be edited before the kernels exist.
"""

from tilewright.analysis.affinities import Affinities
from tilewright.analysis.dispatches import KIND, Kind, dispatch_calls, text_of
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.loops.fusion import Fusion
from tilewright.loops.scheduling import Scheduler
from tilewright.mlir import attributes
from tilewright.schedule.schedules import FusionSchedule
from tilewright.targets.costs import costs_of


def schedule_fusions(unit: Unit, _options: Options) -> None:
    affinities, chosen = Affinities(unit.op), dict[str, list[FusionSchedule]]()
    for call, function in dispatch_calls(unit):
        if attributes.get(function, KIND) != Kind.FUSION or not (cpus := affinities.cpus(call)):
            continue
        if (text := text_of(function)) not in chosen:
            fusion = Fusion.read(function)
            chosen[text] = [Scheduler(fusion, costs_of(cpu)).best() for cpu in cpus]
        for position, schedule in enumerate(chosen[text]):
            schedule.record(function, position)
