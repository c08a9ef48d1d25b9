"""Moves a reshape below the elementwise operations and reductions that use it.

    %r = tensor.expand_shape %y [[0, 1], [2]]
    %z = linalg.generic ins(%r, %bias) { addf }

becomes

    %s = linalg.generic ins(%y, %bias) { addf }
    %z = tensor.expand_shape %s [[0, 1], [2]]

A kernel has one set of loops, so a reshape between two operations would keep them apart.
"""

from collections.abc import Hashable
from itertools import groupby

from tilewright.analysis.origins import newest
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ir, ops, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent, shape_of
from tilewright.mlir.starts import resized
from tilewright.mlir.structured import (
    Axes,
    Operand,
    Structured,
    as_copy,
    as_elementwise,
    as_structured,
    is_blank,
    is_tensor,
    rebuild,
)
from tilewright.patterns.contraction import as_contraction
from tilewright.patterns.scatters import as_scatter
from tilewright.patterns.views import before_reshapes

_RESHAPES = ("tensor.expand_shape", "tensor.collapse_shape")
# The most values to search for scatters. Clamping and rounding for a cache takes fewer.
_MAX_SCATTERED = 16

Runs = dict[int, tuple[int, ...]]
"""A map from each loop to the whole run of loops that it is merged with."""


def sink_reshapes(unit: Unit, _options: Options) -> None:
    for op in ops.walk(unit.op, "linalg.generic"):
        user = _regroupable(op)
        whole = [x for x in user.inputs if x.covers(user.init)] if user else []
        if user and whole and not _is_scattered(op.result):
            position = user.inputs.index(newest(whole, op.block))
            while user := _sunk(user, position):
                pass
    ops.erase_unused(unit.op)


def _is_scattered(value: ir.Value) -> bool:
    """Whether the value reaches only scatters, through elementwise work that they can fuse."""
    values = [value]
    for each in values:  # the list grows during the loop
        for user in ops.users(each):
            if as_elementwise(user):
                values += [user.result] * (user.result not in values)
            elif not (scatter := as_scatter(user)) or scatter.updates != each:
                return False
        if len(values) > _MAX_SCATTERED:
            return False
    return True


def _sunk(user: Structured, position: int) -> Structured | None:
    """Moves one reshape from an input to the result. Returns the new user, or None if it cannot."""
    leader = user.inputs[position]
    reshape = ops.producer(leader.value, *_RESHAPES)
    if reshape is None or not leader.moving or not _is_computed(reshape.operands[0]):
        return None
    with ops.before(user.op):
        if reshape.name == "tensor.collapse_shape":
            result, reshaped = _split_loops(user, leader, reshape)
        # If any user cannot merge its loops, the tensor must be stored in this shape anyway.
        elif all(_can_merge(each, reshape) for each in ops.users(reshape.result)):
            result, reshaped = _merge_loops(user, leader, reshape)
        else:
            return None
    ops.replace(user.op, [reshaped])
    return _regroupable(result.owner.operation)


def _regroupable(op: ir.Operation) -> Structured | None:
    user = as_structured(op)
    if user is None or as_copy(op) or as_contraction(op) or ops.walk(op, "linalg.index"):
        return None
    if not all(is_tensor(each.value) for each in user.inputs) or not is_blank(user.init.value):
        return None
    sizes = {(loop, x.static_size(loop)) for x in [*user.inputs, user.init] for loop in x.loops}
    return user if len(sizes) == len(dict(sizes)) else None


def _is_computed(value: ir.Value) -> bool:
    source = ops.producer(before_reshapes(value)[-1])
    is_insertion = source is not None and source.name == "tensor.insert_slice"
    return is_insertion or (as_structured(source) is not None and not as_copy(source))


def _split_loops(
    op: Structured, leader: Operand, collapse: ir.Operation
) -> tuple[ir.Value, ir.Value]:
    """Rebuilds `op` with its loops split as before `collapse`. Returns the new result, and that
    result reshaped to the old shape."""
    source, runs = collapse.operands[0], attributes.get(collapse, "reassociation")
    parts = {
        loop: [((loop, axis), tensors.size(source, axis)) for axis in run]
        for loop, run in zip(leader.axes, runs, strict=True)
        if loop in leader.moving
    }

    def split(operand: Operand) -> tuple[list[list[Index]], Axes]:
        groups = [
            parts.get(loop) or [(loop, size)]
            for loop, size in zip(operand.axes, tensors.shape(operand.value), strict=True)
        ]
        sizes = [[size for _, size in group] for group in groups]
        return sizes, tuple(loop for group in groups for loop, _ in group)

    inputs = []
    for each in op.inputs:
        sizes, axes = split(each)
        operand = Operand(tensors.split_axes(each.value, sizes), axes)
        inputs.append(_earliest(operand, source if each == leader else None))
    sizes, axes = split(op.init)
    start = resized(op.init.value, [size for group in sizes for size in group])
    result = rebuild(op.op, inputs, Operand(start, axes))
    return result, tensors.merge_axes(result, list(map(len, sizes)))


def _runs(expand: ir.Operation, operand: Operand) -> Runs:
    runs = [
        tuple(operand.axes[axis] for axis in run if operand.axes[axis] in operand.moving)
        for run in attributes.get(expand, "reassociation")
    ]
    return {loop: run for run in runs for loop in run}


def _grouped(operand: Operand, runs: Runs) -> list[tuple[Hashable, tuple[int, ...]]]:
    """Lists the operand's axes after merging, each as its run and the loops that it has of it."""
    by_run = groupby(operand.moving, key=lambda loop: runs.get(loop, (loop,)))
    return [(run, tuple(loops)) for run, loops in by_run]


def _can_merge(user: ir.Operation, expand: ir.Operation) -> bool:
    """Whether each operand has all the loops of a run, in order, or none of them."""
    op = _regroupable(user)
    if op and op.only_op("arith.extf") and not all(map(_regroupable, ops.users(expand.result))):
        return False  # the tensor is stored anyway, and its widening is free for each reader
    return op is None or all(
        run == loops
        for reader in op.inputs
        if reader.value == expand.result
        for each in [*op.inputs, op.init]
        for run, loops in _grouped(each, _runs(expand, reader))
    )


def _merge_loops(
    op: Structured, leader: Operand, expand: ir.Operation
) -> tuple[ir.Value, ir.Value]:
    """Rebuilds `op` with its loops merged as before `expand`. Returns the new result, and that
    result reshaped to the old shape."""
    runs = _runs(expand, leader)

    def merge(operand: Operand) -> Operand:
        groups = _grouped(operand, runs)
        squeezed = tensors.with_unit_axes(operand.value, [False] * len(operand.moving))
        merged = tensors.merge_axes(squeezed, [len(loops) for _, loops in groups])
        return Operand(merged, tuple(run for run, _ in groups))

    inputs = [
        _earliest(merge(each), expand.operands[0] if each == leader else None) for each in op.inputs
    ]
    init = merge(op.init)
    start = resized(op.init.value, tensors.shape(init.value))
    result = rebuild(op.op, inputs, Operand(start, init.axes))
    sizes = [[op.init.size(loop) for loop in loops] for _, loops in _grouped(op.init, runs)]
    is_unit = [size == 1 for size in op.init.value.type.shape]
    return result, tensors.with_unit_axes(tensors.split_axes(result, sizes), is_unit)


def _earliest(operand: Operand, known: ir.Value | None) -> Operand:
    """Replaces the operand's tensor by `known`, or else by its earliest source through reshapes
    that has the same shape apart from unit axes."""

    def sizes(each: ir.Value) -> list[tuple[Extent, int | None]]:
        both = zip(shape_of(each), tensors.static_shape(each), strict=True)
        return [size for size in both if size[1] != 1]

    earliest_first = reversed(before_reshapes(operand.value))
    best = known or next(each for each in earliest_first if sizes(each) == sizes(operand.value))
    moving = iter(operand.moving)
    return Operand(best, tuple(None if size == 1 else next(moving) for size in best.type.shape))
