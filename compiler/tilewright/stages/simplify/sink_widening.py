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
from tilewright.mlir import ir, ops
from tilewright.mlir.structured import as_structured, converted
from tilewright.patterns.views import is_slice, view_again


def sink_widening(unit: Unit, _options: Options) -> None:
    for op in ops.walk(unit.op, "tensor.extract_slice"):
        if is_slice(op) and (weight := _widened_outside(op)):
            with ops.before(op):
                widened = converted(view_again(op, weight), op.result.type.element_type)
            op.result.replace_all_uses_with(widened)
    ops.erase_unused(unit.op)


def _widened_outside(slice_: ir.Operation) -> ir.Value | None:
    """Returns the weight behind a slice, if it is widened outside the slice's loop or branch."""
    op = as_structured(ops.producer(slice_.operands[0]))
    if op is None or op.op.block == slice_.block or op.moved_input("arith.extf") != 0:
        return None
    weight = op.inputs[0]
    return weight.value if weight.axes == op.init.axes and loaded_name(weight.value) else None
