"""Groups a scatter with what computes its rows, and with a sibling, such as keys with values."""

from collections.abc import Collection

from tilewright.analysis.dispatches import Kind
from tilewright.mlir import attributes, ir, ops, tags, tensors
from tilewright.mlir.extents import shape_of
from tilewright.mlir.structured import converted, is_tensor
from tilewright.patterns.scatters import Scatter, as_scatter, storage_of
from tilewright.patterns.views import RESHAPES, view_of
from tilewright.stages.dispatch.fusions import Growth, Limits
from tilewright.stages.dispatch.outline import Group, describe_shape
from tilewright.targets import Cpu, Gpu


def scatter_group(
    last: Scatter, taken: Collection[ir.Operation], processor: Cpu | Gpu
) -> tuple[Group, list[ir.Operation]]:
    """Returns the scatter's group, and any copies of its operands that had to be inserted."""
    scatters, copies = [last, *_sibling(last)], []
    # Allow no long reductions: their loops would come between the stores, which must stay in order.
    limits = Limits(processor, reductions=0, other_results=False, checks=isinstance(processor, Cpu))
    growth = Growth([each.op for each in scatters], taken, limits)
    if _reads_a_target(growth.members, scatters):
        scatters, copies = [last], _copy_operands(last)
        growth = Growth([last.op], taken, limits)
    for each in scatters[1:]:
        for view in reversed(_reshapes(each.op.result)):
            if view.is_before_in_block(last.op):
                view.move_after(last.op)
    group = Group(
        Kind.FUSION,
        f"scatter_{describe_shape(last.updates)}",
        growth.members,
        growth.results,
        last.op.location,
        roles={each.target: "target {}, in place" for each in scatters} | growth.join_checks(),
    )
    return group, copies


def _sibling(last: Scatter) -> list[Scatter]:
    """Finds an earlier scatter to the same rows of another tensor that can wait until `last`."""
    for other in filter(None, map(as_scatter, ops.users(last.rows))):
        if other.op.block != last.op.block or not other.op.is_before_in_block(last.op):
            continue
        views = _reshapes(other.op.result)
        readers = [x for op in [other.op, *views] for x in ops.users(op.result) if x not in views]
        if (
            (other.rows, shape_of(other.updates)) == (last.rows, shape_of(last.updates))
            and storage_of(other.target) != storage_of(last.target)
            and all(x.block == last.op.block for x in [*views, *readers])
            and all(map(last.op.is_before_in_block, readers))
        ):
            return [other]
    return []


def _reshapes(value: ir.Value) -> list[ir.Operation]:
    """Lists the value's reshapes and, transitively, theirs, each before its users."""
    users = [each for each in ops.users(value) if each.name in RESHAPES]
    return [op for user in users for op in [user, *_reshapes(user.result)]]


def _reads_a_target(members: list[ir.Operation], scatters: list[Scatter]) -> bool:
    own = {each.op: each.read for each in scatters}
    read = [x for op in members for x in own.get(op) or ops.all_operands(op) if is_tensor(x)]
    sources = {storage_of(each) for value in read for each in (value, view_of(value).base)}
    return any(storage_of(each.target) in sources for each in scatters)


def _copy_operands(scatter: Scatter) -> list[ir.Operation]:
    """Copies the updates and indices, so that they are complete before the first row changes."""
    for position, value in enumerate([scatter.updates, scatter.rows]):
        with ops.before(scatter.op):
            copy = converted(value, tensors.element_type(value), lambda x, _: x)
        attributes.put(copy.owner, tags.STORED, "a write reads the tensor that it changes")
        scatter.op.operands[position] = copy
    return [each.owner.operation for each in scatter.read[:2]]
