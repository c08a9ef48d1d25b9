"""Converts between a tensor's own axes and the matrices that a tiled contraction packs.

The transposes and reshapes made here are tagged, so that later passes can tell them from any of the
program's own next to them. A kernel does not execute them: it turns them into strides.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.mlir import attributes, ir, ops, tags, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.structured import Operand
from tilewright.weights.panels import Groups


@dataclass(frozen=True)
class Relayout:
    value: ir.Value
    """The tensor with its own axes: an operand's source, or the final result."""
    groups: Groups
    """The tensor's axes in each axis of the matrices, outermost first, without those of size 1."""
    chain: list[ir.Operation]
    """The tagged operations, ordered from the matrices to the tensor."""


def to_matrices(operand: Operand, loops: Sequence[list[int]]) -> ir.Value:
    """Transposes and reshapes the operand so that it has one axis for each group of loops."""
    order, counts = _grouping(operand, loops)
    matrices = tensors.merge_axes(tensors.transpose(operand.value, order), counts)
    _tag(matrices, operand.value, "operand")
    return matrices


def from_matrices(
    matrices: ir.Value, result: Operand, loops: Sequence[list[int]], sizes: dict[int, Index]
) -> ir.Value:
    """Undoes `to_matrices`, giving a tensor with the axes of `result`."""
    order, counts = _grouping(result, loops)
    groups = [[sizes[loop] for loop in group] for group in loops]
    groups[-1] += [Index(1)] * (counts[-1] - len(loops[-1]))
    inverse = [order.index(axis) for axis in range(len(order))]
    value = tensors.transpose(tensors.split_axes(matrices, groups), inverse)
    _tag(value, matrices, "result")
    return value


def source_of(matrices: ir.Value) -> Relayout:
    """Recovers from the IR what `to_matrices` did to make these matrices."""
    value, chain = matrices, []
    while (op := ops.producer(value)) and attributes.get(op, tags.RELAYOUT) == "operand":
        value = op.operands[0]
        chain.append(op)
    return Relayout(value, _carry(value, chain[::-1], forward=True), chain)


def destination_of(matrices: ir.Value) -> Relayout:
    """Recovers from the IR what `from_matrices` did with these matrices."""
    value, chain = matrices, []
    while tagged := [
        op for op in ops.users(value) if attributes.get(op, tags.RELAYOUT) == "result"
    ]:
        value = tagged[0].result
        chain.append(tagged[0])
    return Relayout(value, _carry(value, chain[::-1], forward=False), chain)


def _grouping(operand: Operand, loops: Sequence[list[int]]) -> tuple[list[int], list[int]]:
    """Returns the operand's axes sorted by group, and each group's count. Unit axes go last."""
    order = [operand.axes.index(loop) for group in loops for loop in group]
    units = [axis for axis in range(len(operand.axes)) if axis not in order]
    counts = [len(group) for group in loops]
    counts[-1] += len(units)
    return [*order, *units], counts


def _tag(value: ir.Value, origin: ir.Value, side: str) -> None:
    while value != origin:
        attributes.put(value.owner, tags.RELAYOUT, side)
        value = value.owner.operands[0]


def _carry(start: ir.Value, chain: list[ir.Operation], forward: bool) -> Groups:
    """Follows the axes of `start` to the matrices. Splits on that way add only unit axes."""
    groups = [[] if size == 1 else [axis] for axis, size in enumerate(tensors.static_shape(start))]
    for op in chain:
        if op.name == "linalg.transpose":
            order = attributes.get(op, "permutation")
            groups = [groups[order[i] if forward else order.index(i)] for i in range(len(order))]
            continue
        runs = attributes.get(op, "reassociation")
        if (op.name == "tensor.collapse_shape") == forward:
            groups = [[axis for member in run for axis in groups[member]] for run in runs]
        else:
            sizes = tensors.static_shape(op.result if forward else op.operands[0])
            held = {
                member: group for run, group in zip(runs, groups, strict=True) for member in run
            }
            groups = [[] if size == 1 else held[axis] for axis, size in enumerate(sizes)]
    return groups
