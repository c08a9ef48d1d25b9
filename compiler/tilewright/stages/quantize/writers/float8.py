"""Scales each feature of a weight to the range of E4M3, and rounds it.

    %y = linalg.generic ins(%x, %w : tensor<8x64xf32>, tensor<32x64xf32>)

becomes

    %acc = linalg.generic ins(%x, %w.fp8 : tensor<8x64xf32>, tensor<32x64xf8E4M3FN>)
    %y = linalg.generic ins(%acc, %w.scales : tensor<8x32xf32>, tensor<32x1xf32>) { mulf }
"""

from collections.abc import Iterator, Sequence

import numpy as np

from tilewright.mlir import arith, ir, ops, tensor
from tilewright.mlir.emit import Index
from tilewright.mlir.structured import Operand, convert_float
from tilewright.patterns.contraction import scaled_contraction
from tilewright.stages.quantize.layers import Layer
from tilewright.stages.quantize.writer import Assigned, Choice, Writer
from tilewright.weights.uses import Uses, float_weights, hoisted, redirect

_LARGEST = 448
# With fewer elements to a feature, its scale would take much of what is saved.
_LEAST_DEPTH = 8


class Float8(Writer):
    def choose(self, layers: Sequence[Layer]) -> Iterator[Choice]:
        for uses, _, matrix in self.own_weights(layers):
            if matrix.shape[1] >= _LEAST_DEPTH:
                yield Choice(self.constants.declaration(uses.value), {})

    def write(self, assigned: Assigned) -> None:
        names = {ops.symbol_name(op) for op, _ in assigned}
        for name, uses in float_weights(self.unit.op, self.constants).items():
            if name in names:
                self._replace(uses)

    def _replace(self, uses: Uses) -> None:
        # The rounded copies by the weight's shape and the axes of K. Nearly always there is one.
        made: dict[tuple[ir.Type, tuple[int, ...]], list[ir.Value]] = {}

        def copy(weight: ir.Value, axes: tuple[int, ...], user: ir.Operation) -> list[ir.Value]:
            if (weight.type, axes) not in made:
                made[weight.type, axes] = self._rounded(weight, axes)
            return [hoisted(each, user) for each in made[weight.type, axes]]

        for op, _ in uses.contractions:
            layer = Layer.of(op, self.constants)
            weight, axes = layer.weight, tuple(sorted(map(layer.weight.axes.index, layer.summed)))
            values, scales = (Operand(x, weight.axes) for x in copy(weight.value, axes, op))
            scaled_contraction(layer.contraction, layer.position, values, scales)
        for lookup in uses.lookups:  # any copy of the same shape will do
            table = lookup.operands[0]
            axes = next((x for of, x in made if of == table.type), (table.type.rank - 1,))
            _look_up(lookup, *copy(table, axes, lookup))

    def _rounded(self, weight: ir.Value, axes: tuple[int, ...]) -> list[ir.Value]:
        """Adds the weight in float8, and the scales, each of which covers all along `axes`."""
        values, name = self.constants.values(weight).astype(np.float32), self.constants.name(weight)
        largest = np.maximum(values.max(axes, keepdims=True), -values.min(axes, keepdims=True))
        scales = np.maximum(largest / _LARGEST, np.finfo(np.float32).tiny)
        values /= scales
        with ops.before(weight.owner.operation):
            return [
                self.constants.load(f"{name}.fp8", values, ir.Float8E4M3FNType.get()),
                self.constants.load(f"{name}.scales", scales, ir.F32Type.get()),
            ]


def _look_up(lookup: ir.Operation, values: ir.Value, scales: ir.Value) -> None:
    def read(indices: list[ir.Value]) -> ir.Value:
        sizes = zip(indices, scales.type.shape, strict=True)
        scale = tensor.extract(scales, [Index(0).value if n == 1 else at for at, n in sizes])
        return arith.mulf(convert_float(tensor.extract(values, indices), scale.type), scale)

    redirect(lookup, read)
