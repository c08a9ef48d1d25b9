"""Under `weights="fp8"`, scales each feature of a weight to the range of E4M3, and rounds it.

    %y = linalg.generic ins(%x, %w : tensor<8x64xf32>, tensor<32x64xf32>)

becomes

    %acc = linalg.generic ins(%x, %w.fp8 : tensor<8x64xf32>, tensor<32x64xf8E4M3FN>)
    %y = linalg.generic ins(%acc, %w.scales : tensor<8x32xf32>, tensor<32x1xf32>) { mulf }
"""

import numpy as np

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import arith, ir, ops, tensor
from tilewright.mlir.emit import Index
from tilewright.mlir.structured import Operand, convert_float
from tilewright.patterns.contraction import as_contraction, scaled_contraction
from tilewright.stages.tiling.candidates import candidates, summed_operand
from tilewright.weights.constants import Constants
from tilewright.weights.uses import hoisted, redirect

_LARGEST = 448
# With fewer elements to a feature, its scale would take much of what is saved.
_LEAST_DEPTH = 8


def scale_weights(unit: Unit, options: Options) -> None:
    if options.weights != "fp8":
        return
    constants = Constants(unit)
    for each in candidates(unit.op, constants, options):
        if each.matrix.shape[1] >= _LEAST_DEPTH:
            forms = _Forms(constants)
            for contraction, position in each.uses.contractions:
                _multiply(contraction, position, forms)
            for lookup in each.uses.lookups:
                _look_up(lookup, forms)
    constants.drop_unused()


class _Forms:
    """The rounded copies of one weight. Nearly all have just one."""

    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self._made: dict[tuple[ir.Type, tuple[int, ...]], list[ir.Value]] = {}

    def of(
        self, weight: ir.Value, axes: tuple[int, ...] | None, user: ir.Operation
    ) -> list[ir.Value]:
        """The float8 values, and one scale for all of them along `axes`.

        None takes any that exist.
        """
        if axes is None:
            axes = next((x for of, x in self._made if of == weight.type), (weight.type.rank - 1,))
        if (weight.type, axes) not in self._made:
            values = self._constants.values(weight).astype(np.float32)
            largest = np.maximum(values.max(axes, keepdims=True), -values.min(axes, keepdims=True))
            scales = np.maximum(largest / _LARGEST, np.finfo(np.float32).tiny)
            values /= scales
            name = self._constants.name(weight)
            with ops.before(weight.owner.operation):
                self._made[weight.type, axes] = [
                    self._constants.load(f"{name}.fp8", values, ir.Float8E4M3FNType.get()),
                    self._constants.load(f"{name}.scales", scales, ir.F32Type.get()),
                ]
        return [hoisted(each, user) for each in self._made[weight.type, axes]]


def _multiply(op: ir.Operation, position: int, forms: _Forms) -> None:
    contraction, (weight, depth) = as_contraction(op), summed_operand(op, position)
    assert contraction is not None
    integers, scales = forms.of(weight.value, tuple(sorted(map(weight.axes.index, depth))), op)
    scaled_contraction(
        contraction, position, Operand(integers, weight.axes), Operand(scales, weight.axes)
    )


def _look_up(lookup: ir.Operation, forms: _Forms) -> None:
    integers, scales = forms.of(lookup.operands[0], None, lookup)

    def read(indices: list[ir.Value]) -> ir.Value:
        sizes = zip(indices, scales.type.shape, strict=True)
        scale = tensor.extract(scales, [Index(0).value if n == 1 else at for at, n in sizes])
        return arith.mulf(convert_float(tensor.extract(integers, indices), scale.type), scale)

    redirect(lookup, read)
