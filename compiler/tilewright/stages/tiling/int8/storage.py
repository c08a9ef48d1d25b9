"""Keeps calibrated activations in bytes from one kernel to the next.

Floats that a layer has as bytes are not stored for their other readers, such as a residual sum,
which decode the bytes instead. The input of a depthwise convolution becomes bytes too, and a
max-pooling compares bytes.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tilewright.core.options import Options
from tilewright.core.statistics import Statistics
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ir, ops, tensors
from tilewright.mlir.scalars import Scalar, integer
from tilewright.mlir.structured import (
    Axes,
    Operand,
    generic,
)
from tilewright.patterns.views import view_again
from tilewright.stages.tiling.int8.activations import (
    SIGN,
    Bytes,
    Quantizer,
    decoded,
    dequantize,
    with_values,
)
from tilewright.stages.tiling.int8.clamps import as_clamp
from tilewright.stages.tiling.int8.grids import Grid, storage_grid
from tilewright.stages.tiling.layers import Layer, layers, statistics_of
from tilewright.stages.tiling.twins import LEAST_ELEMENTS, MaxPool, stand_in
from tilewright.weights.constants import Constants

# Bytes stand in for floats whose rounding changes them by less than this share of their deviation.
_FAITHFUL = 0.03


class _Twin(NamedTuple):
    """Bytes that may stand in for their floats."""

    rounded: Bytes
    channels: Axes
    pooled: ir.Value | None
    """The floats, if the bytes were rounded before a pooling."""


@dataclass
class Storage:
    constants: Constants
    is_unsigned: bool
    _twins: list[_Twin] = field(default_factory=list)
    _from_zero: set[ir.Value] = field(default_factory=set)
    """The bytes whose lowest value stands for zero."""

    def quantize(self, quantizer: Quantizer, seen: Statistics | None) -> Bytes:
        """On a fixed grid, as early as it can be."""
        is_in_order = list(quantizer.order) == sorted(quantizer.order)
        if earlier := is_in_order and self._before_split(quantizer, seen):
            return earlier
        pooled = self._pooled(quantizer) if is_in_order else None
        rounded = pooled or self._rounded(quantizer)
        if is_in_order and seen and _is_worth_storing(seen, quantizer.grid):
            self._twins.append(_Twin(rounded, quantizer.channels, pooled and quantizer.source))
        return rounded

    def narrow(self, unit: Unit, options: Options) -> None:
        """After the layers that multiply integers are in place."""
        self._erase_unused(unit)
        for layer in list(layers(unit.op, self.constants)):
            seen = statistics_of(layer.op, unit) if layer.contraction.is_depthwise else None
            if seen and _is_worth_storing(seen, grid := storage_grid(seen).grid):
                self._filter_bytes(layer, grid, seen)
        self._erase_unused(unit)
        for rounded, channels, pooled in self._twins:
            rounding = rounded.values.value.owner.operation
            source = pooled or rounding.operands[0]
            element = tensors.element_type(source)
            decode = partial(dequantize, rounded, channels, element, self.constants)
            stand_in(source, rounding, decode, options)
        for values in self._from_zero:  # rounding makes every negative value zero by itself
            rounding = values.owner
            if (relu := as_clamp(rounding.operands[0])) and relu.is_lower and relu.bound == 0:
                rounding.operands[0] = relu.source

    def _erase_unused(self, unit: Unit) -> None:
        """And forgets what is erased, since a handle to it would dangle."""
        twins, needing = dict(enumerate(self._twins)), defaultdict[ir.Value, list[int]](list)
        for number, each in twins.items():
            for value in filter(None, (each.rounded.values.value, each.pooled)):
                needing[value].append(number)

        def forget(op: ir.Operation) -> None:
            self._from_zero.difference_update(op.results)
            for number in (x for result in op.results for x in needing.pop(result, ())):
                twins.pop(number, None)

        ops.erase_unused(unit.op, forget)
        self._twins = list(twins.values())

    def _rounded(self, quantizer: Quantizer) -> Bytes:
        with ops.after(quantizer.source):
            rounded = quantizer.fixed()
        if not rounded.zero and not quantizer.grid.shift.any():
            self._from_zero.add(rounded.values.value)
        return rounded

    def _before_split(self, quantizer: Quantizer, seen: Statistics | None) -> Bytes | None:
        """A grouped convolution reads a tensor whose last axis is split."""
        split = ops.producer(quantizer.source, "tensor.expand_shape")
        *others, last = attributes.get(split, "reassociation") if split else [[]]
        moving = tuple(axis for axis in last if quantizer.source.type.shape[axis] != 1)
        if split is None or moving != quantizer.channels or any(len(x) > 1 for x in others):
            return None
        order = tuple(range(len(others) + 1))
        whole = replace(quantizer, source=split.operands[0], channels=order[-1:], order=order)
        rounded = self.quantize(whole, seen)
        with ops.before(split):
            return with_values(rounded, view_again(split, rounded.values.value))

    def _pooled(self, quantizer: Quantizer) -> Bytes | None:
        pool, last = MaxPool.behind(quantizer.source), quantizer.source.type.rank - 1
        if pool is None or quantizer.channels != (last,):
            return None
        if pool.windows.source.type.shape[last] != quantizer.source.type.shape[last]:
            return None
        rounded = self._rounded(replace(quantizer, source=pool.windows.source))
        with ops.before(pool.op.op):
            lowest = -SIGN * (not self.is_unsigned)
            pooled = pool.of(rounded.values.value, lowest, integer(8), self.is_unsigned)
        return with_values(rounded, pooled)

    def _filter_bytes(self, layer: Layer, grid: Grid, seen: Statistics) -> None:
        """A depthwise convolution widens each byte as it reads it, and sums in floats."""
        source, constants, f32 = layer.source.value, self.constants, ir.F32Type.get()
        if ops.producer(source) is None or layer.depth:
            return
        order, loops = tuple(range(source.type.rank)), (*layer.taps, *layer.groups)
        with ops.before(layer.op):
            quantizer = Quantizer(source, layer.channels, order, grid, self.is_unsigned, constants)
            rounded = self.quantize(quantizer, seen)
            values = rounded.values.value
            for view in layer.windows.views:
                values = view_again(view, values, lambda _: rounded.filling())
            filters = constants.arranged(layer.weight, loops).astype(np.float32)
            filters *= grid.step.reshape(filters.shape[len(layer.taps) :])
            name = f"{constants.name(layer.weight.value)}.scaled"
            weight = Operand(constants.load(name, filters, f32), loops)

            def add(byte: ir.Value, factor: ir.Value, total: ir.Value) -> ir.Value:
                return (Scalar(total) + decoded(Scalar(byte), rounded) * Scalar(factor)).value

            inputs = [Operand(values, layer.input.axes), weight]
            init = Operand(layer.op.operands[2], layer.contraction.init.axes)
            ops.replace(layer.op, [generic(inputs, init, add)])


def _is_worth_storing(seen: Statistics, grid: Grid) -> bool:
    noise = (grid.nearest(seen.samples) - seen.samples).var(0).sum()
    is_faithful = noise <= _FAITHFUL**2 * seen.samples.var(0).sum()
    return bool(is_faithful) and seen.most_rows * len(grid.step) >= LEAST_ELEMENTS
