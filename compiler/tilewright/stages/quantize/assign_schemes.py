"""Offers each layer to the schemes that are asked for, and records which takes it, and how.

    %y = linalg.generic ins(%x, %w)

becomes, under `precision="int8"`,

    util.global @w.chosen.integers
    %y = linalg.generic ins(%x, %w) {tilewright.scheme = {name = "precision=int8", ...}}

A layer is a matmul or a convolution, and the first scheme that takes it has it. The new global
holds the integers that `write-schemes` will store. Calibration runs here, while nothing is rounded
yet. Whatever it decides goes into the IR or the weight table, so no later pass needs the examples.
"""

import warnings
from collections.abc import Sequence

from tilewright import schemes
from tilewright.analysis.attention import fusable_attention
from tilewright.analysis.layers import describe_layer, record_layers
from tilewright.core.errors import PrecisionWarning
from tilewright.core.options import Calibration, Options
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ir, ops, tags
from tilewright.stages.quantize.layers import Layer, select_layers
from tilewright.stages.quantize.writers import WRITERS
from tilewright.weights.constants import Constants
from tilewright.weights.statistics import Probe


def assign_schemes(unit: Unit, options: Options) -> None:
    constants = Constants(unit)
    asked = schemes.requested(options.precision, options.weights, constants.has_model_scales)
    if not asked:
        return
    attention = fusable_attention(unit)
    layers, taken = select_layers(unit.op, constants, attention), set[ir.Value]()
    included = [x for x in layers if not options.excludes(x.op)]
    if options.calibration:
        with_samples = any(each.calibrates == "activations" for each in asked)
        _calibrate(unit, included, options.calibration, with_samples)
    described = {}
    # A scheme for constant weights reports on every such layer, and so on the excluded ones too.
    if any(each.needs_constants for each in asked):
        excluded = (x.op for x in layers if x.has_plain_weight and options.excludes(x.op))
        described = {op.result: describe_layer(op, "floats: excluded") for op in excluded}
    for scheme in asked:
        writer = WRITERS[scheme.writer](scheme, unit, options, constants, taken)
        if slow := " and ".join(writer.slow_targets()):
            text = f"{scheme.value} multiplies no faster than f32 on {slow}"
            warnings.warn(f"{text}; the weights shrink all the same", PrecisionWarning, 1)
        # A model that came quantized has no floats to keep, so `exclude` does not apply to it.
        offered = layers if scheme.option == "model" else included
        for choice in writer.choose([x for x in offered if x.op.result not in taken]):
            if choice.summary:
                info = describe_layer(choice.op, choice.summary, choice.error)
                described[choice.op.result] = info
            if choice.parameters is not None:
                constants.assign(choice.op, scheme.name, choice.parameters)
                taken.update(() if scheme.leaves_floats else choice.op.results)
    for op in (each.value_product.op for each in attention):
        if any(each.rounds_attention for each in asked) and not options.excludes(op):
            attributes.put(op, tags.MAY_ROUND, True)
    attributes.put(unit.op, tags.SCHEMES, [each.name for each in asked])
    record_layers(unit.op, filter(None, (described.get(x.op.result) for x in layers)))


def _calibrate(
    unit: Unit, layers: Sequence[Layer], calibration: Calibration, with_samples: bool
) -> None:
    """Runs the examples, and gives each layer the statistics of its input."""
    # Each input becomes a further result of its entry point, so none may be inside a branch.
    bodies = [ops.body(each) for each in unit.entries.values()]
    observed = [x for x in layers if x.has_plain_weight and x.op.block in bodies]
    probes = [Probe(x.source.value, x.channels, not x.groups, with_samples) for x in observed]
    # Layers of different entry points with one weight get one number, and so share statistics.
    # They then quantize the weight alike, and it is stored once.
    numbers, first = dict[Probe, int](), dict[tuple[str, int], tuple[int, ir.Block]]()
    for layer, probe in zip(observed, probes, strict=True):
        key = layer.weight_name, layer.size((*layer.groups, *layer.depth))
        shared, block = first.get(key, (0, layer.op.block))
        number = numbers.setdefault(probe, len(numbers) if block == layer.op.block else shared)
        first.setdefault(key, (number, layer.op.block))
    statistics = calibration.observe(unit, numbers)
    for layer, probe in zip(observed, probes, strict=True):
        layer.seen = seen if (seen := statistics[numbers[probe]]).rows else None
