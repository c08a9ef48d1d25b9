"""Inserts the transfers that a program on two devices lacks after its dispatches are formed.

    %y = util.call @dispatch_2(%x) {stream.affinity = @accelerator}

becomes, if an earlier pass has replaced its operand by an equal value on the CPU,

    %moved = flow.tensor.transfer %x to #hal.device.affinity<@accelerator>
    %y = util.call @dispatch_2(%moved) {stream.affinity = @accelerator}
"""

from tilewright.analysis.affinities import Affinities
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.stages.devices.transfers import insert_transfers


def restore_transfers(unit: Unit, _options: Options) -> None:
    if (affinities := Affinities(unit.op)).is_split:
        insert_transfers(unit, affinities.device)
