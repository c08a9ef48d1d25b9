"""Widens only the slice of a weight that a loop's iteration reads, such as one expert's.

    %wide = linalg.generic ins(%w : tensor<64x8x4xbf16>) { extf }
    scf.while { %part = tensor.extract_slice %wide[%expert, 0, 0] [1, 8, 4] }

becomes

    scf.while {
      %narrow = tensor.extract_slice %w[%expert, 0, 0] [1, 8, 4]
      %part = linalg.generic ins(%narrow) { extf }
    }
"""

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.core.weight_table import loaded_name
from tilewright.mlir import extents, ir, ops, tensor, tensors
from tilewright.mlir.structured import Operand, as_structured, convert_float, generic


def sink_widening(unit: Unit, _options: Options) -> None:
    for op in ops.walk(unit.op, "tensor.extract_slice"):
        if op.operands[0].type.rank == op.result.type.rank and (weight := _widened_outside(op)):
            _widen_after(op, weight)
    ops.erase_unused(unit.op)


def _widened_outside(slice_: ir.Operation) -> ir.Value | None:
    """Returns the weight behind a slice, if it is widened outside the slice's loop or branch."""
    op = as_structured(ops.producer(slice_.operands[0]))
    if op is None or op.op.block == slice_.block or op.moved_input("arith.extf") != 0:
        return None
    weight = op.inputs[0]
    return weight.value if weight.axes == op.init.axes and loaded_name(weight.value) else None


def _widen_after(slice_: ir.Operation, weight: ir.Value) -> None:
    wide, axes = slice_.result.type.element_type, tuple(range(weight.type.rank))
    with ops.before(slice_):
        starts, lengths, steps = (
            [each.evaluate(extents.value_of) for each in part] for part in extents.window(slice_)
        )
        narrow = tensors.tensor_type(lengths, weight.type.element_type)
        window = tensors.window(starts, lengths, steps)
        part = tensor.ExtractSliceOp(narrow, weight, *window).result
        blank = Operand(tensors.empty(lengths, wide), axes)
        widened = generic([Operand(part, axes)], blank, lambda x, _: convert_float(x, wide))
        slice_.result.replace_all_uses_with(widened)
