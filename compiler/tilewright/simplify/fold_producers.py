"""Folds the broadcasts, transposes and widening casts that feed a contraction into its maps.

    %b = linalg.broadcast ins(%w : tensor<8x4xf16>) outs(tensor<?x8x4xf16>)
    %t = linalg.transpose ins(%b) outs(tensor<?x4x8xf16>)
    %f = linalg.generic ins(%t) outs(tensor<?x4x8xf32>) { extf }
    %y = linalg.generic {indexing_maps = [(b, m, k), (b, k, n), (b, m, n)]} ins(%a, %f)

becomes

    %y = linalg.generic {indexing_maps = [(b, m, k), (n, k), (b, m, n)]} ins(%a, %w)
"""

from tilewright.mlir import attributes, ir, ops, tensors
from tilewright.mlir.contraction import build_contraction, contractions, is_summed_in_f32
from tilewright.mlir.structured import Axes, Operand, as_elementwise
from tilewright.options import Options
from tilewright.unit import Unit


def fold_producers(unit: Unit, _options: Options) -> None:
    for contraction in contractions(unit.op):
        if contraction.obstacle() or not contraction.is_normal:
            continue
        result = contraction.init
        # The right-hand side goes first: if both are broadcast, it is more likely the weights.
        rhs = _origin(contraction.rhs, contraction.lhs, result)
        lhs = _origin(contraction.lhs, rhs, result)
        if (lhs, rhs) != (contraction.lhs, contraction.rhs):
            with ops.before(contraction.op):
                sums = build_contraction(lhs, rhs, result.axes, ir.F32Type.get())
                ops.replace(contraction.op, [sums])
    ops.erase_unused(unit.op)


def _origin(operand: Operand, other: Operand, result: Operand) -> Operand:
    """The earliest tensor that holds the operand's values."""
    while source := _through_copy(operand) or _through_unit_reshape(operand):
        # A loop that the source lacks must still get its size from the other operand, and
        # must not be summed over.
        lost = [loop for loop in operand.loops if loop not in source.axes]
        if not all(
            operand.static_size(loop) == 1 or (loop in other.axes and loop in result.axes)
            for loop in lost
        ):
            break
        if any(source.static_size(loop) != operand.static_size(loop) for loop in source.loops):
            break
        operand = source
    return operand


def _through_copy(operand: Operand) -> Operand | None:
    copy = as_elementwise(ops.producer(operand.value))
    position = None if copy is None else copy.moved_input("arith.extf")
    if copy is None or position is None:
        return None
    source = copy.inputs[position].value
    if not isinstance(source.type, ir.RankedTensorType) or not is_summed_in_f32(source):
        return None
    return Operand(source, copy.input_axes(position, operand.axes))


def _through_unit_reshape(operand: Operand) -> Operand | None:
    """Sees through `unsqueeze` and `squeeze`."""
    reshape = ops.producer(operand.value, "tensor.expand_shape", "tensor.collapse_shape")
    if reshape is None:
        return None
    source = reshape.operands[0]
    sizes, source_sizes = tensors.static_shape(operand.value), tensors.static_shape(source)
    loops = [loop for loop, size in zip(operand.axes, sizes, strict=True) if size != 1]
    expanded = sizes if len(sizes) > len(source_sizes) else source_sizes
    groups = attributes.get(reshape, "reassociation")
    if any(sum(expanded[axis] != 1 for axis in group) > 1 for group in groups):
        return None
    remaining = iter(loops)
    axes: Axes = tuple(None if size == 1 else next(remaining) for size in source_sizes)
    return Operand(source, axes)
