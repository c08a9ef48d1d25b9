"""Rewrites each supported contraction as a `linalg.generic` that sums in f32 from zero.

    %y = linalg.matmul ins(%a, %b) outs(%c : tensor<4x8xf16>)

becomes

    %acc = linalg.generic ins(%a, %b) outs(%zeros : tensor<4x8xf32>)
    %y = linalg.generic ins(%acc, %c) { truncf(sum + extf(c)) }
"""

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import arith, ir, ops, tensors
from tilewright.mlir.structured import Operand, convert_float, generic
from tilewright.patterns.contraction import Contraction, build_contraction, contractions


def normalize_contractions(unit: Unit, _options: Options) -> None:
    for contraction in contractions(unit.op):
        operands = (contraction.lhs.value, contraction.rhs.value)
        if any(0 in tensors.static_shape(each) for each in operands):
            ops.replace(contraction.op, [contraction.init.value])  # there is nothing to add
        elif not contraction.obstacle() and not contraction.is_normal:
            with ops.before(contraction.op):
                ops.replace(contraction.op, [_normal_form(contraction)])
    ops.erase_unused(unit.op)


def _normal_form(contraction: Contraction) -> ir.Value:
    f32, init = ir.F32Type.get(), contraction.init
    element = tensors.element_type(init.value)
    sums = build_contraction(contraction.lhs, contraction.rhs, init.axes, f32)
    terms = [Operand(sums, init.axes)] + ([] if contraction.starts_at_zero else [init])
    if len(terms) == 1 and element == f32:
        return sums

    def add_and_round(total: ir.Value, *rest: ir.Value) -> ir.Value:
        for start in rest[:-1]:
            total = arith.addf(total, convert_float(start, f32))
        return convert_float(total, element)

    result = Operand(tensors.empty(tensors.shape(init.value), element), init.axes)
    return generic(terms, result, add_and_round)
