"""Under `precision="int8"`, has each matmul and convolution that gains from it multiply bytes.

    %y = linalg.generic ins(%x, %w : tensor<8x64xf32>, tensor<32x64xf32>)

becomes

    %scale = linalg.generic { from the extremes of each row of %x }
    %q = linalg.generic ins(%x, %scale, %zero) { round(x / scale + zero) }
    %acc = linalg.generic {tilewright.int8} ins(%q, %w.int8 : tensor<8x64xi8>, tensor<32x64xi8>)
    %y = linalg.generic ins(%acc, ...) { (acc - zero * w.sums) * scale * w.scales + bias }

With calibration, the scale and the zero point are constants wherever that is as accurate. The
rounding then joins the kernel that computes %x.
"""

import warnings
from collections.abc import Hashable, Sequence

from tilewright.analysis.layers import describe_layer, record_layers
from tilewright.core.errors import PrecisionWarning
from tilewright.core.options import Options
from tilewright.core.statistics import Statistics
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ir, ops, tags
from tilewright.mlir.structured import Axes, as_copy
from tilewright.patterns.contraction import contractions
from tilewright.stages.tiling.int8.activations import Quantizer, takes_unsigned
from tilewright.stages.tiling.int8.grids import Grid, best_grid, output_error
from tilewright.stages.tiling.int8.integers import IntegerWeights, multiply_bytes
from tilewright.stages.tiling.int8.storage import Storage
from tilewright.stages.tiling.layers import Layer, layers, statistics_of
from tilewright.targets import Targets
from tilewright.weights.constants import Constants
from tilewright_runtime.format.manifest import LayerInfo

# A fixed scale is as accurate as one for each row if it has at most this many times the error, or
# less error than a layer's weights usually add.
_AS_ACCURATE, _NEGLIGIBLE = 1.25, 0.02
# A layer whose output would be off by more than this share of its deviation stays in floats.
_TOO_SENSITIVE = 0.1
_NO_LAYER = (
    "nothing multiplies int8: no matmul or convolution has a constant weight that gains from it; "
    "`tilewright inspect` gives the reasons"
)


def quantize_layers(unit: Unit, options: Options) -> None:
    if options.precision != "int8" or tags.LAYERS_QUANTIZED in unit.op.attributes:
        return
    attributes.put(unit.op, tags.LAYERS_QUANTIZED, True)
    constants = Constants(unit)
    every, readers = list(layers(unit.op, constants)), dict[Hashable, list[Layer]]()
    described: dict[ir.Value, LayerInfo] = {}
    for layer in every:
        if options.weights in ("int4", "fp8") and not layer.windows.views:
            continue  # they would only grow
        if reason := "excluded" if options.excludes(layer.op) else layer.obstacle(constants):
            described[layer.op.result] = describe_layer(layer.op, f"floats: {reason}")
        else:
            readers.setdefault((layer.source.value, layer.channels, layer.order), []).append(layer)
    storage = Storage(constants, takes_unsigned(Targets.of(unit.op)))
    for siblings in readers.values():
        described |= _quantize(siblings, statistics_of(siblings[0].op, unit), storage)
    record_layers(unit.op, filter(None, (described.get(x.op.result) for x in every)))
    if not options.weights and not any(x.is_quantized for x in contractions(unit.op)):
        warnings.warn(_NO_LAYER, PrecisionWarning, stacklevel=1)
    storage.narrow(unit, options)
    constants.drop_unused()


def _quantize(
    siblings: Sequence[Layer], seen: Statistics | None, storage: Storage
) -> dict[ir.Value, LayerInfo]:
    """For the layers that read one tensor."""
    first, constants = siblings[0], storage.constants
    image = next((each for each in siblings if each.windows.views), None)
    exact = [each.values(constants) for each in siblings]
    grid = Grid.plain(first.size((*first.groups, *first.depth)))
    if seen:
        choice = best_grid(seen, exact, is_fixed=True, may_shift=not image)
        if not image and choice.error > _NEGLIGIBLE:
            by_rows = best_grid(seen, exact, is_fixed=False, may_shift=True)
            choice = by_rows if choice.error > _AS_ACCURATE * by_rows.error else choice
        grid = choice.grid
    quantizer = Quantizer(
        first.source.value, first.channels, first.order, grid, storage.is_unsigned, constants
    )
    with first.op.location:
        if grid.zero is not None:
            inputs, kind = storage.quantize(quantizer, seen), "int8, fixed scales"
        else:
            with ops.after(quantizer.source):
                inputs = quantizer.by_images(_batch(image)) if image else quantizer.by_rows()
            kind = f"int8, a scale for each {'image' if image else 'row'} at run time"
    described = {}
    for layer, values in zip(siblings, exact, strict=True):
        weights = IntegerWeights.rounding(layer, values, grid, seen)
        error = output_error(seen, grid, values, weights.decoded(grid)) if seen else None
        if error and error > _TOO_SENSITIVE:
            info = describe_layer(layer.op, f"floats: int8 is off by {error:.0%}")
        else:
            info = describe_layer(layer.op, kind, error)
            multiply_bytes(layer, inputs, weights, constants)
        described[layer.op.result] = info
    return described


def _batch(layer: Layer) -> Axes:
    """The source's axes along which no window slides."""
    copy = as_copy(layer.windows.views[-1])
    assert copy is not None
    sizes = zip(copy[1], layer.source.value.type.shape, strict=True)
    still = [at for at, (terms, size) in enumerate(sizes) if [*terms.values()] == [1] and size != 1]
    return tuple(at for at in still if at not in layer.channels and at == 0)
