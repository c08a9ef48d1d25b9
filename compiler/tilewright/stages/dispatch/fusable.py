"""Tells which operations a fusion can hold, and what kind of loop each needs."""

from collections.abc import Collection, Iterable

from tilewright.analysis.fusions import combiner_of, loop_extent
from tilewright.loops.bodies import SHORT
from tilewright.loops.coordinates import estimate
from tilewright.loops.cost_model import size_in_bytes
from tilewright.mlir import attributes, ir, ops
from tilewright.mlir.extents import Extent, product
from tilewright.mlir.memo import query
from tilewright.mlir.structured import as_structured, is_blank
from tilewright.patterns.contraction import as_contraction
from tilewright.patterns.segments import has_segments
from tilewright.patterns.vectorizable import is_free, is_supported, vectorizable
from tilewright.patterns.views import RESHAPES, is_block, is_slice, is_window

INSERT, CLONE = "tensor.insert_slice", "flow.tensor.clone"
# An assignment to less than this share of a tensor is better done in place.
_LEAST_ASSIGNED = 1 / 8


@query
def can_fuse(op: ir.Operation) -> bool:
    if op.name == INSERT:
        return _is_rewritten_whole(op)
    if has_segments(op):
        return all(map(is_supported, ops.all_operands(op)))
    structured, contraction = vectorizable(op), as_contraction(op)
    if structured is None or is_window(op) or (contraction and not contraction.is_in_loops):
        return False
    return structured.is_elementwise or combiner_of(structured) is not None


def _is_rewritten_whole(op: ir.Operation) -> bool:
    """Whether an insertion is a concatenation, a padding, or an assignment to much of a tensor."""
    part, whole = op.operands[0], op.operands[1]
    if not is_block(op) or not is_supported(part):
        return False
    if is_blank(whole) or size_in_bytes(part) >= _LEAST_ASSIGNED * size_in_bytes(whole):
        return True
    first = ops.origin(whole, INSERT, operand=1)
    return is_blank(first) and _is_rewritten_whole(whole.owner.operation)


@query
def is_view(op: ir.Operation) -> bool:
    """Whether it only moves elements by cheap index arithmetic, so that a fusion can read through
    it. A clone counts too: its only purpose is to stop IREE's own fusion."""
    if op.name == "tensor.collapse_shape":
        shape, runs = op.operands[0].type.shape, attributes.get(op, "reassociation")
        merges = [sum(shape[axis] != 1 for axis in run) > 1 for run in runs]
        # A merge needs a division, which is cheap if it stays outside a long innermost axis.
        return not any(merges) or (not merges[-1] and shape[-1] >= SHORT)
    return op.name in (*RESHAPES, CLONE) or is_slice(op) or is_window(op)


@query
def costs_nothing(op: ir.Operation) -> bool:
    """Whether it is a view, a fill or a mask from indices, which every user recomputes."""
    return is_view(op) or is_free(as_structured(op))


def statement_of(user: ir.Operation) -> ir.Operation:
    """Returns the linalg operation around a user that is a gather, and any other user as it is."""
    holder = user.parent.parent if user.parent.name == "scf.for" else user.parent
    return holder if user.name == "tensor.extract" and as_structured(holder) else user


def needs_stored(
    user: ir.Operation, taken: Collection[ir.Operation], members: Collection[ir.Operation] = ()
) -> bool:
    """Whether a user will read its operand from memory, even if the group of `members` fuses it."""
    user = statement_of(user)
    if user not in taken and costs_nothing(user):
        others = (each for each in ops.users(user.result) if each not in members)
        return any(needs_stored(each, taken, members) for each in others)
    return user in taken or not can_fuse(user)


@query
def reduced_length(op: ir.Operation) -> Extent | None:
    """Counts the terms in each element of a reduction's result. Other operations have None."""
    structured = as_structured(op)
    if structured is None or structured.is_elementwise:
        return None
    return product(loop_extent(structured, loop) for loop in structured.reduced)


def is_long_reduction(op: ir.Operation) -> bool:
    """Whether it is a reduction that needs a loop, as opposed to one that is unrolled."""
    return (length := reduced_length(op)) is not None and estimate(length) > SHORT


def all_follow(others: Iterable[ir.Operation], op: ir.Operation) -> bool:
    """Whether the others all come after `op` in its own block."""
    return all(each.block == op.block and op.is_before_in_block(each) for each in others)


def reduces_along_memory(op: ir.Operation) -> bool:
    structured = as_structured(op)
    assert structured is not None
    return set(max((x.moving for x in structured.inputs), key=len)[-1:]) <= set(structured.reduced)
