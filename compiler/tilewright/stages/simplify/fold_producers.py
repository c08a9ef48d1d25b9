"""Folds the broadcasts, transposes and widening casts that feed a contraction into its maps.

    %b = linalg.broadcast ins(%w : tensor<8x4xf16>) outs(tensor<?x8x4xf16>)
    %t = linalg.transpose ins(%b) outs(tensor<?x4x8xf16>)
    %f = linalg.generic ins(%t) outs(tensor<?x4x8xf32>) { extf }
    %y = linalg.generic {indexing_maps = [(b, m, k), (b, k, n), (b, m, n)]} ins(%a, %f)

becomes

    %y = linalg.generic {indexing_maps = [(b, m, k), (n, k), (b, m, n)]} ins(%a, %w)
"""

from tilewright.analysis.origins import origin
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ops, tensors
from tilewright.mlir.structured import Operand
from tilewright.patterns.contraction import build_contraction, contractions, is_summed_in_f32


def fold_producers(unit: Unit, _options: Options) -> None:
    for contraction in contractions(unit.op):
        if not contraction.is_in_doubles and not contraction.is_supported:
            continue
        result = contraction.init
        # The right-hand side goes first: if both are broadcast, it is more likely the weights.
        rhs = _origin(contraction.rhs, contraction.lhs, result)
        lhs = _origin(contraction.lhs, rhs, result)
        if (lhs, rhs) != (contraction.lhs, contraction.rhs):
            with ops.before(contraction.op):
                sums = build_contraction(lhs, rhs, result.axes, tensors.element_type(result.value))
                ops.replace(contraction.op, [sums])
    ops.erase_unused(unit.op)


def _origin(operand: Operand, other: Operand, result: Operand) -> Operand:
    """Traces an operand to its origin, which may lack only unsummed loops that `other` has."""
    spare = set(other.axes) & set(result.axes)
    return origin(operand, spare, widening=is_summed_in_f32(result.value))
