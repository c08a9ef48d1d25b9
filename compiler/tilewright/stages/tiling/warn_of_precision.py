"""Warns if the type that `precision` asks for multiplies no faster than f32 on a target."""

import warnings

from tilewright.core.errors import PrecisionWarning
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.stages.tiling.int8.activations import takes_unsigned
from tilewright.targets import Cpu, Targets


def warn_of_precision(unit: Unit, options: Options) -> None:
    targets, precision = Targets.of(unit.op), options.precision
    slow = [each.name for each in targets.cpus if not _gains(each.cpu, precision)]
    activations = "ui8" if takes_unsigned(targets) else "i8"
    if precision == "int8" and targets.gpu and not targets.gpu.units_for(activations):
        slow.append(targets.gpu.name)
    if slow and not (targets.gpu and precision == "bf16"):
        remedy = "the weights shrink all the same"
        text = f"{precision} multiplies no faster than f32 on {' and '.join(slow)}; {remedy}"
        warnings.warn(text, PrecisionWarning, stacklevel=1)


def _gains(cpu: Cpu, precision: str) -> bool:
    if precision == "bf16":
        return cpu.vectors.for_pairs().products > 1
    return precision != "int8" or cpu.vectors.for_bytes().products > 1
