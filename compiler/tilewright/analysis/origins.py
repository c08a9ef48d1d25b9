"""Traces an operand back through the operations that only rearrange it."""

from collections.abc import Collection, Sequence

from tilewright.mlir import attributes, ir, ops, tags, tensors
from tilewright.mlir.structured import Axes, Operand, as_elementwise, is_tensor
from tilewright.patterns.contraction import is_summed_in_f32
from tilewright.patterns.views import is_window


def origin(operand: Operand, spare: Collection[int], widening: bool = False) -> Operand:
    """Traces an operand back through transposes, broadcasts, unit reshapes and, if asked, widening.
    The origin may lack only the `spare` loops, whose sizes other operands supply."""
    while source := _through_copy(operand, widening) or _through_unit_reshape(operand):
        if any(loop not in source.axes and loop not in spare for loop in operand.moving):
            break
        if any(source.static_size(loop) != operand.static_size(loop) for loop in source.loops):
            break
        operand = source
    return operand


def newest(operands: Sequence[Operand], block: ir.Block) -> Operand:
    """Picks the operand that is computed last. Its user is likeliest to fuse with that one."""
    best, latest = operands[0], None
    for each in operands:
        op = ops.producer(each.value)
        if op is not None and op.block == block and (not latest or latest.is_before_in_block(op)):
            best, latest = each, op
    return best


def _through_copy(operand: Operand, widening: bool) -> Operand | None:
    copy = as_elementwise(ops.producer(operand.value))
    if copy is None or is_window(copy.op) or tags.STORED in copy.op.attributes:
        return None
    position = copy.moved_input("arith.extf") if widening else copy.moved_input()
    if position is None:
        return None
    source = copy.inputs[position].value
    if not is_tensor(source) or (widening and not is_summed_in_f32(source)):
        return None
    return Operand(source, copy.input_axes(position, operand.axes))


def _through_unit_reshape(operand: Operand) -> Operand | None:
    reshape = ops.producer(operand.value, "tensor.expand_shape", "tensor.collapse_shape")
    if reshape is None:
        return None
    source = reshape.operands[0]
    sizes, source_sizes = tensors.static_shape(operand.value), tensors.static_shape(source)
    expanded = sizes if len(sizes) > len(source_sizes) else source_sizes
    groups = attributes.get(reshape, "reassociation")
    if any(sum(expanded[axis] != 1 for axis in group) > 1 for group in groups):
        return None
    remaining = iter(operand.moving)
    axes: Axes = tuple(None if size == 1 else next(remaining) for size in source_sizes)
    return Operand(source, axes)
