"""Keeps calibrated activations in bytes from one kernel to the next.

Floats that a layer has as bytes are not stored for their other readers, such as a residual sum,
which decode the bytes instead. The input of a depthwise convolution becomes bytes too, and a
max-pooling compares bytes.
"""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from tilewright.core.options import Options
from tilewright.mlir import attributes, ir, ops
from tilewright.mlir.scalars import Scalar, integer
from tilewright.mlir.structured import Operand, generic
from tilewright.patterns.views import view_again
from tilewright.stages.quantize.copies import LEAST_ELEMENTS, MaxPool, QuantizedCopies
from tilewright.stages.quantize.integers import activations
from tilewright.stages.quantize.integers.activations import SIGN, Bytes, Quantizer, with_values
from tilewright.stages.quantize.integers.clamps import as_clamp
from tilewright.stages.quantize.integers.parameters import Parameters
from tilewright.stages.quantize.layers import Layer
from tilewright.weights.statistics import Statistics

# Bytes replace floats whose rounding changes them by less than this share of their deviation.
_FAITHFUL = 0.03


def is_worth_storing(seen: Statistics, params: Parameters) -> bool:
    """Tells whether a tensor is large enough, and its bytes faithful enough, to replace it."""
    noise = (params.nearest(seen.samples) - seen.samples).var(0).sum()
    is_faithful = noise <= _FAITHFUL**2 * seen.samples.var(0).sum()
    return bool(is_faithful) and seen.most_rows * len(params.scale) >= LEAST_ELEMENTS


@dataclass
class Storage:
    _copies: QuantizedCopies = field(default_factory=QuantizedCopies)
    _from_zero: list[ir.Value] = field(default_factory=list)
    """The bytes whose lowest value stands for zero."""

    def quantize(self, quantizer: Quantizer, is_stored: bool) -> Bytes:
        """Rounds by fixed parameters, as early as it can. `is_stored` offers the bytes to all."""
        is_in_order = list(quantizer.order) == sorted(quantizer.order)
        if earlier := is_in_order and self._before_split(quantizer, is_stored):
            return earlier
        pooled = self._before_pooling(quantizer) if is_in_order else None
        rounded = pooled or self._rounded(quantizer)
        if is_in_order and is_stored:
            decode = partial(
                activations.dequantize, rounded, quantizer.channels, quantizer.constants
            )
            self._copies.add(rounded.values.value, decode, pooled and quantizer.source)
        return rounded

    def finish(self, module: ir.Operation, options: Options) -> None:
        """Drops the floats and the ReLUs that the bytes make needless, once all layers are done."""
        self._copies.replace_floats(module, options)
        for values in self._from_zero:  # rounding makes every negative value zero by itself
            rounding = values.owner
            if (relu := as_clamp(rounding.operands[0])) and relu.is_lower and relu.bound == 0:
                rounding.operands[0] = relu.source

    def _rounded(self, quantizer: Quantizer) -> Bytes:
        with ops.after(quantizer.source):
            rounded = quantizer.fixed()
        if not rounded.zero and not quantizer.params.shift.any():
            self._from_zero.append(rounded.values.value)
        return rounded

    def _before_split(self, quantizer: Quantizer, is_stored: bool) -> Bytes | None:
        """Rounds before the reshape that splits the last axis for a grouped convolution, if any."""
        split = ops.producer(quantizer.source, "tensor.expand_shape")
        *others, last = attributes.get(split, "reassociation") if split else [[]]
        moving = tuple(axis for axis in last if quantizer.source.type.shape[axis] != 1)
        if split is None or moving != quantizer.channels or any(len(x) > 1 for x in others):
            return None
        order = tuple(range(len(others) + 1))
        whole = replace(quantizer, source=split.operands[0], channels=order[-1:], order=order)
        rounded = self.quantize(whole, is_stored)
        with ops.before(split):
            return with_values(rounded, view_again(split, rounded.values.value))

    def _before_pooling(self, quantizer: Quantizer) -> Bytes | None:
        pool, last = MaxPool.behind(quantizer.source), quantizer.source.type.rank - 1
        if pool is None or quantizer.channels != (last,):
            return None
        if pool.windows.source.type.shape[last] != quantizer.source.type.shape[last]:
            return None
        rounded = self._rounded(replace(quantizer, source=pool.windows.source))
        with ops.before(pool.op.op):
            lowest = -SIGN * (not quantizer.is_unsigned)
            pooled = pool.of(rounded.values.value, lowest, integer(8), quantizer.is_unsigned)
        return with_values(rounded, pooled)

    def filter_bytes(self, layer: Layer, quantizer: Quantizer) -> None:
        """Has a depthwise convolution read bytes, which it widens one by one and sums in floats."""
        loops, f32 = (*layer.taps, *layer.groups), ir.F32Type.get()
        with ops.before(layer.op):
            rounded = self.quantize(quantizer, is_stored=True)
            values = rounded.values.value
            for view in layer.windows.views:
                values = view_again(view, values, lambda _: rounded.filling())
            filters = layer.constants.arranged(layer.weight, loops).astype(np.float32)
            filters *= quantizer.params.scale.reshape(filters.shape[len(layer.taps) :])
            weight = layer.constants.load(f"{layer.weight_name}.scaled", filters, f32)

            def add(byte: ir.Value, factor: ir.Value, total: ir.Value) -> ir.Value:
                product = activations.decoded(Scalar(byte), rounded) * Scalar(factor)
                return (Scalar(total) + product).value

            inputs = [Operand(values, layer.input.axes), Operand(weight, loops)]
            init = Operand(layer.op.operands[2], layer.contraction.init.axes)
            ops.replace(layer.op, [generic(inputs, init, add)])
