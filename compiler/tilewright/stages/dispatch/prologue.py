"""Chooses the operations that compute a kernel's operand as the kernel reads it."""

from collections.abc import Collection, Hashable, Sequence

from tilewright.mlir import ir, ops
from tilewright.mlir.extents import ONE
from tilewright.mlir.structured import Operand, as_elementwise
from tilewright.patterns.segments import has_segments
from tilewright.patterns.vectorizable import is_free, vectorizable
from tilewright.patterns.views import view_of
from tilewright.stages.dispatch.fusable import can_fuse
from tilewright.stages.dispatch.fusions import Growth, Limits
from tilewright.stages.dispatch.outline import MAX_OPERANDS, count_operands

# A layer norm has three reductions. The operands are halved to leave room for the epilogue's.
_MAX_REDUCTIONS, _MAX_OPERANDS = 3, MAX_OPERANDS // 2
_WIDENINGS = {f"arith.{name}" for name in ("extf", "extsi", "extui", "sitofp", "uitofp")}
_SCALING = {f"arith.{name}" for name in ("constant", "mulf", "addf", "subf", "subi")}
# Decoding needs the elements, their scales and zero points, the rows' indices, and the result.
_MAX_DECODING_OPERANDS = 5


def choose_prologue(
    value: ir.Value,
    readers: Collection[ir.Operation],
    taken: Collection[ir.Operation],
    rows: Collection[Hashable] | None = None,
    even_if_free: bool = False,
) -> Growth | None:
    """Grows the elementwise group that computes `value`, if only `readers` use that. Reductions may
    join it if they keep exactly the axes `rows`."""
    root = as_elementwise(ops.producer(value))
    if root is None or root.op in taken or not can_fuse(root.op) or has_segments(root.op):
        return None
    if is_free(root) and not even_if_free:
        return None
    if not all(user in readers and user.block == root.op.block for user in ops.users(value)):
        return None
    reductions = 0 if rows is None else _MAX_REDUCTIONS
    kept = frozenset(axis for axis in rows or () if value.type.shape[axis] != 1)
    return Growth([root.op], taken, Limits(None, reductions, _MAX_OPERANDS, False, kept))


def choose_decoding(
    operand: Operand, features: Sequence[Hashable], taken: Collection[ir.Operation]
) -> list[ir.Operation]:
    """Lists the operations that look up, widen or dequantize attention's keys or values, last
    first. Storing their results would cost far more than a decoding step, so the kernel runs them
    row by row."""
    view = view_of(operand.value)
    along = view.address.along(map(operand.axes.index, features))
    if along.stride != ONE or view.coordinates is None:
        return []
    is_private = all(len(ops.users(each.operands[0])) == 1 for each in view.chain)
    members = _decoding(view.base, taken) if is_private else []
    return members if count_operands(members) <= _MAX_DECODING_OPERANDS else []


def _decoding(value: ir.Value, taken: Collection[ir.Operation]) -> list[ir.Operation]:
    """Lists the lookups and widenings that produce the value, with the scaling after them."""
    op = vectorizable(ops.producer(value))
    if op is None or not op.is_elementwise or op.op in taken or len(ops.users(value)) > 1:
        return []
    names = {each.name for each in ops.operations(op.body)[:-1]}
    if "tensor.extract" in names:
        return [op.op]
    if not names <= {*_WIDENINGS, *_SCALING}:
        return []
    earlier = [x for each in op.inputs for x in _decoding(each.value, taken)]
    return [op.op, *earlier] if earlier or names & _WIDENINGS else []
