"""Chooses the operations that compute a kernel's left-hand side as it packs the rows."""

from collections.abc import Collection, Hashable

from tilewright.mlir import ir, ops
from tilewright.mlir.structured import as_elementwise
from tilewright.mlir.vectorizable import is_free
from tilewright.stages.dispatch.fusions import Growth, Limits, can_fuse
from tilewright.stages.dispatch.outline import MAX_OPERANDS

# A layer norm has three, and the epilogue may have its full share of operands as well.
_MAX_REDUCTIONS, _MAX_OPERANDS = 3, MAX_OPERANDS // 2


def choose_prologue(
    value: ir.Value,
    readers: Collection[ir.Operation],
    taken: Collection[ir.Operation],
    rows: Collection[Hashable] | None = None,
) -> Growth | None:
    """If only `readers` need the value. Reductions join if they keep just the axes `rows`."""
    op = ops.producer(value)
    root = as_elementwise(op)
    if root is None or root.op in taken or not can_fuse(root.op) or is_free(root):
        return None
    if not all(user in readers and user.block == root.op.block for user in ops.users(value)):
        return None
    reductions = 0 if rows is None else _MAX_REDUCTIONS
    return Growth([root.op], taken, Limits(reductions, _MAX_OPERANDS, False, frozenset(rows or ())))
