"""Under `calibration=`, runs the examples, and marks each operation whose input was observed.

    %y = linalg.generic ins(%x, %w)

becomes

    %y = linalg.generic {tilewright.observed = 0} ins(%x, %w)

The number is a position in the unit's statistics, which the quantizing passes of this stage read.
"""

from tilewright.core.options import Options
from tilewright.core.statistics import Probe
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ir, ops, tags
from tilewright.stages.tiling.layers import layers
from tilewright.weights.constants import Constants


def calibrate(unit: Unit, options: Options) -> None:
    if options.calibration is None:
        return
    constants, bodies = Constants(unit), [ops.body(each) for each in unit.entries.values()]
    probes: dict[Probe, int] = {}
    # A layer that several entry points share has one set of statistics, and so of integers.
    first: dict[tuple[str, int], tuple[int, ir.Block]] = {}
    count = 0
    for layer in layers(unit.op, constants):
        # Only what an entry point always computes can be one of its results.
        if layer.op.block in bodies and not options.excludes(layer.op):
            probe = layer.probe(with_samples=options.precision == "int8")
            key = constants.name(layer.weight.value), layer.size((*layer.groups, *layer.depth))
            shared, block = first.get(key, (count, layer.op.block))
            position = probes.setdefault(probe, count if block == layer.op.block else shared)
            first.setdefault(key, (position, layer.op.block))
            count = max(count, position + 1)
            attributes.put(layer.op, tags.OBSERVED, position)
    unit.statistics = options.calibration.observe(unit, probes)
