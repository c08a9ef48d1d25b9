"""Forms a fusion, with any earlier operations that can share its pass over a large tensor.

A mean and a sum of squares are such siblings, and so are two results of one function. Neither needs
the other, so no group would grow from one to the other.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

from tilewright.loops.cost_model import size_in_bytes
from tilewright.mlir import ir, memo, ops
from tilewright.mlir.extents import shape_of
from tilewright.mlir.structured import as_structured, is_splat
from tilewright.patterns.checks import as_range_check
from tilewright.patterns.vectorizable import is_free
from tilewright.patterns.views import RESHAPES
from tilewright.stages.dispatch.fusable import (
    all_follow,
    can_fuse,
    costs_nothing,
    is_view,
    needs_stored,
    statement_of,
)
from tilewright.stages.dispatch.fusions import Growth, Limits
from tilewright.stages.dispatch.outline import MAX_OPERANDS, Group, count_operands
from tilewright.targets import Cpu, Gpu

# The most values to visit in the search for siblings, and the most siblings to try for a group.
_MOST_VISITED, _MOST_TRIED = 64, 4


def fusion_from(
    root: ir.Operation, taken: Collection[ir.Operation], processor: Cpu | Gpu
) -> Group | None:
    """Forms the group that ends with `root`, or returns None if that needs no kernel of ours."""
    if root in taken or not can_fuse(root) or is_splat(root.result):
        return None
    if is_free(as_structured(root)) and not _needs_memory(root.result):
        return None
    if as_range_check(root) and isinstance(processor, Cpu):  # no kernel has fused this check
        return _grown([root], taken, processor).group()
    return _with_siblings(root, taken, processor).group()


@memo.reading_only()
def _with_siblings(
    root: ir.Operation, taken: Collection[ir.Operation], processor: Cpu | Gpu
) -> Growth:
    roots, growth = [root], _grown([root], taken, processor)
    large = [x for x in growth.read if size_in_bytes(x) * 4 >= size_in_bytes(root.result)]
    for _, sibling in zip(range(_MOST_TRIED), [*_candidates(growth, large, taken)], strict=False):
        joint = _grown([*roots, sibling], taken, processor)
        is_in_step = all(joint.read.get(each) == growth.read[each] for each in large)
        fits = count_operands(joint.members) <= MAX_OPERANDS
        if is_in_step and fits and set(growth.members) <= set(joint.members):
            roots, growth = [*roots, sibling], joint
    return growth


def _grown(
    roots: list[ir.Operation], taken: Collection[ir.Operation], processor: Cpu | Gpu
) -> Growth:
    """Grows a group. If it ran out of operands, tries again with twice the limit, since the count
    often falls again once more producers have joined."""
    limits = Limits(processor, checks=isinstance(processor, Cpu))
    growth = Growth(roots, taken, limits)
    if not growth.is_crowded:
        return growth
    bolder = Growth(roots, taken, replace(limits, operands=2 * MAX_OPERANDS))
    return bolder if count_operands(bolder.members) <= MAX_OPERANDS else growth


def _candidates(
    growth: Growth, large: list[ir.Value], taken: Collection[ir.Operation]
) -> Iterator[ir.Operation]:
    """Yields earlier users of `large` that have the root's shape and only later readers."""
    root, values = growth.members[0], list(large)
    for value in values:  # the list grows during the loop
        for user in map(statement_of, ops.users(value)):
            if len(values) > len(large) + _MOST_VISITED:
                return
            is_open = all_follow([root], user) and user not in taken
            if not is_open or not (is_view(user) or can_fuse(user)) or user.result in values:
                continue
            values.append(user.result)
            if costs_nothing(user) or user in growth.members:
                continue
            users = ops.users(user.result)
            is_result = all_follow(users, root) and any(needs_stored(x, taken) for x in users)
            if is_result and shape_of(user.result) == shape_of(root.result):
                yield user


def _needs_memory(value: ir.Value) -> bool:
    """Whether a call, a return, a clone or a transfer needs the value stored. Any other user is
    left to IREE, whose kernels recompute a free value themselves."""
    return any(
        _needs_memory(user.result)
        if user.name in RESHAPES
        else user.name.endswith((".call", ".return", ".clone", ".transfer"))
        for user in ops.users(value)
    )
