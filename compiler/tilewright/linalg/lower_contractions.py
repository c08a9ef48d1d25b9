"""Lowers the frontend's one product operator, which torch-mlir does not know.

    %eq = torch.constant.str "bmk,nk->bmn"
    %y = torch.operator "torch.tilewright.contract"(%a, %w, %eq)

becomes

    %y = linalg.generic {indexing_maps = [(b, m, k), (n, k), (b, m, n)]} ins(%a, %w) outs(%zeros)
"""

from tilewright.mlir import attributes, ops, tensor
from tilewright.mlir.contraction import build_contraction
from tilewright.mlir.structured import Operand
from tilewright.mlir.torch_types import builtin_type, from_builtin, to_builtin
from tilewright.options import Options
from tilewright.unit import Unit


def lower_contractions(unit: Unit, _options: Options) -> None:
    for op in ops.walk(unit.op, "torch.operator"):
        if attributes.get(op, "name") != "torch.tilewright.contract":
            continue
        lhs, rhs, text = op.operands
        equation = attributes.get(text.owner, "value")
        a, b, c = (tuple(map(ord, labels)) for labels in equation.replace("->", ",").split(","))
        result_type = builtin_type(op.result.type)
        with ops.before(op):
            operands = Operand(to_builtin(lhs), a), Operand(to_builtin(rhs), b)
            sums = build_contraction(*operands, c, result_type.element_type)
            if sums.type != result_type:
                sums = tensor.cast(result_type, sums)
            ops.replace(op, [from_builtin(sums, op.result.type)])
