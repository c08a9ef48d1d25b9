"""Under `calibration=`, runs the examples, and marks each operation whose input was observed.

    %y = linalg.generic ins(%x, %w)

becomes

    %y = linalg.generic {tilewright.observed = 0} ins(%x, %w)

The number is a position in the unit's statistics, which the quantizing passes of this stage read.
"""

from tilewright.core.constants import Constants
from tilewright.core.options import Options
from tilewright.core.statistics import Probe
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ops
from tilewright.stages.tiling.layers import OBSERVED, layers


def calibrate(unit: Unit, options: Options) -> None:
    if options.calibration is None:
        return
    probes: dict[Probe, int] = {}
    for layer in layers(unit.op, Constants(unit)):
        # Only what the entry point always computes can be one of its results.
        if layer.op.block == ops.body(unit.entry) and not options.excludes(layer.op):
            position = probes.setdefault(
                layer.probe(with_samples=options.precision == "int8"), len(probes)
            )
            attributes.put(layer.op, OBSERVED, position)
    unit.statistics = options.calibration.observe(unit, list(probes))
