"""Completes a new part before it is written to a tensor that is also read elsewhere.

    %new = flow.tensor.update %part, %y[...]

becomes

    %whole = util.optimization_barrier %part
    %new = flow.tensor.update %whole, %y[...]

IREE would compute `y[1:] = y[:-1] + 1` straight into y, while it is still reading y.
"""

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops
from tilewright.stages.link.ownership import SAME_MEMORY, shield


def separate_updates(unit: Unit, _options: Options) -> None:
    for op in ops.walk(unit.op, "flow.tensor.update"):
        if _has_other_readers(op.operands[0]):
            shield(op, list(op.operands).index(op.opview.update, 1))


def _has_other_readers(value: ir.Value) -> bool:
    if ops.producer(value, "flow.tensor.empty", "flow.tensor.splat"):
        return False
    view = ops.producer(value, *SAME_MEMORY)
    readers = [op for op in ops.users(value) if op.name != "util.optimization_barrier"]
    return len(readers) > 1 or (view is not None and _has_other_readers(view.operands[0]))
