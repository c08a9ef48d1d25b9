"""Has each matmul and convolution that gains from it multiply bytes.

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
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any

from tilewright.core.errors import PrecisionWarning
from tilewright.mlir import ops
from tilewright.mlir.structured import Axes, as_copy
from tilewright.patterns.contraction import contractions
from tilewright.stages.quantize.integers import parameters
from tilewright.stages.quantize.integers.activations import Quantizer, takes_unsigned
from tilewright.stages.quantize.integers.parameters import Parameters
from tilewright.stages.quantize.integers.products import IntegerWeights, multiply_bytes
from tilewright.stages.quantize.integers.storage import Storage, is_worth_storing
from tilewright.stages.quantize.layers import Layer
from tilewright.stages.quantize.writer import Assigned, Choice, Writer
from tilewright.weights.statistics import Statistics

# A fixed scale is as accurate as one for each row if it has at most this many times the error, or
# less error than a layer's weights usually add.
_AS_ACCURATE, _NEGLIGIBLE = 1.25, 0.02
# A layer whose output would be off by more than this share of its deviation stays in floats.
_TOO_SENSITIVE = 0.1
_NO_LAYER = (
    "nothing multiplies int8: no matmul or convolution has a constant weight that gains from it; "
    "`tilewright inspect` gives the reasons"
)


class Int8(Writer):
    def slow_targets(self) -> list[str]:
        gpu, cpus = self.targets.gpu, self.targets.cpus
        slow = [each.name for each in cpus if each.cpu.vectors.for_bytes().products == 1]
        activations = "ui8" if takes_unsigned(self.targets) else "i8"
        return [*slow, gpu.name] if gpu and not gpu.units_for(activations) else slow

    def choose(self, layers: Sequence[Layer]) -> Iterator[Choice]:
        leaves_matmuls, suited = any(each.keeps_matmuls for each in self.options.schemes), []
        for layer in layers:
            if not layer.has_plain_weight or (leaves_matmuls and not layer.windows.views):
                continue
            if reason := layer.obstacle():
                yield Choice(layer.op, _depthwise_input(layer), f"floats: {reason}")
            else:
                suited.append(layer)
        for siblings in _by_input(suited):
            yield from self._choose_together(siblings)

    def _choose_together(self, siblings: Sequence[Layer]) -> Iterator[Choice]:
        """Chooses the parameters of an input that layers share, and then each one's integers."""
        first, seen = siblings[0], _statistics(siblings[0])
        image = next((each for each in siblings if each.windows.views), None)
        exact = [each.values() for each in siblings]
        may_saturate = any(x.cpu.vectors.for_bytes().narrow_terms for x in self.targets.cpus)
        params = Parameters.plain(first.size((*first.groups, *first.depth)))
        if seen:
            best = partial(parameters.best_parameters, seen, exact, may_saturate=may_saturate)
            params, estimate = best(is_fixed=True, may_shift=not image)
            if not image and estimate > _NEGLIGIBLE:
                by_rows, least = best(is_fixed=False, may_shift=True)
                params = by_rows if estimate > _AS_ACCURATE * least else params
        shared: dict[str, Any] = {"batch": image and _batch(image), **vars(params)}
        summary = f"int8, a scale for each {'image' if image else 'row'} at run time"
        if seen and params.zero is not None:
            shared["is_stored"], summary = is_worth_storing(seen, params), "int8, fixed scales"
        for layer, values in zip(siblings, exact, strict=True):
            weights = IntegerWeights.rounding(layer, values, params, seen, may_saturate)
            error = None
            if seen:
                error = parameters.output_error(seen, params, values, weights.decoded(params))
            if error and error > _TOO_SENSITIVE:
                yield Choice(layer.op, None, f"floats: int8 is off by {error:.0%}")
            else:
                yield Choice(layer.op, shared | vars(weights), summary, error)

    def write(self, assigned: Assigned) -> None:
        chosen = {Layer.of(op, self.constants): fields for op, fields in assigned}
        depthwise, storage = [x for x in chosen if x.contraction.is_depthwise], Storage()
        for siblings in _by_input([x for x in chosen if x not in depthwise]):
            first, fields = siblings[0], chosen[siblings[0]]
            quantizer = self._quantizer(first, fields)
            with first.op.location, ops.after(quantizer.source):
                if "zero" in fields:
                    inputs = storage.quantize(quantizer, fields["is_stored"])
                elif "batch" in fields:
                    inputs = quantizer.by_images(tuple(fields["batch"]))
                else:
                    inputs = quantizer.by_rows()
            for layer in siblings:
                arrays = (chosen[layer][name] for name in ("integers", "scales", "bias"))
                multiply_bytes(layer, inputs, IntegerWeights(*arrays))
        for layer in depthwise:
            storage.filter_bytes(layer, self._quantizer(layer, chosen[layer]))
        storage.finish(self.unit.op, self.options)
        if not self.options.weights and not any(x.is_quantized for x in contractions(self.unit.op)):
            warnings.warn(_NO_LAYER, PrecisionWarning, stacklevel=1)

    def _quantizer(self, layer: Layer, fields: dict[str, Any]) -> Quantizer:
        params = Parameters(fields["scale"], fields["shift"], fields.get("zero"))
        source, is_unsigned = layer.source.value, takes_unsigned(self.targets)
        return Quantizer(source, layer.channels, layer.order, params, is_unsigned, self.constants)


def _by_input(layers: Sequence[Layer]) -> list[list[Layer]]:
    """Groups the layers that can read the same bytes."""
    readers: dict[Hashable, list[Layer]] = {}
    for layer in layers:
        readers.setdefault((layer.source.value, layer.channels, layer.order), []).append(layer)
    return list(readers.values())


def _statistics(layer: Layer) -> Statistics | None:
    """Returns the input's statistics, unless it never varied: no range can be fixed from that."""
    return layer.seen if layer.seen and not layer.seen.is_idle.all() else None


def _depthwise_input(layer: Layer) -> dict[str, Any] | None:
    """Returns the parameters of a depthwise convolution's input, if that should be bytes."""
    is_computed, seen = ops.producer(layer.source.value) is not None, _statistics(layer)
    if not layer.contraction.is_depthwise or layer.depth or not is_computed or not seen:
        return None
    params = parameters.storage_parameters(seen)
    return vars(params) if is_worth_storing(seen, params) else None


def _batch(layer: Layer) -> Axes:
    """Returns the image's first axis if it is a batch, along which no window slides."""
    copy = as_copy(layer.windows.views[-1])
    assert copy is not None
    is_still = [*copy[1][0].values()] == [1] and layer.source.value.type.shape[0] != 1
    return (0,) if is_still and 0 not in layer.channels else ()
