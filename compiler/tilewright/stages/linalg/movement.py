"""Lowers the primitives that only move elements."""

from itertools import islice

from tilewright.mlir import ir, tensor, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import Scalar, integer
from tilewright.mlir.structured import Operand
from tilewright.patterns.primitive import Primitive, clamped, in_memory, loop_index, read


def broadcast_in_dim(op: Primitive) -> ir.Value:
    """Broadcasts. `axes` has the result's axis for each of the input's, or -1 to stretch it."""
    axes = tuple(None if axis < 0 else axis for axis in op["axes"])
    return op.tabulate([Operand(op.inputs[0], axes)], lambda x: x)


def view(op: Primitive) -> ir.Value:
    """Reshapes the `i`th run of `merge[i]` axes into a run of `split[i]` axes."""
    sizes = iter(op.sizes)
    groups = [list(islice(sizes, count)) for count in op["split"]]
    merged = tensors.merge_axes(op.inputs[0], op["merge"])
    flat = [tensors.static_product(group) for group in groups]
    return tensors.split_axes(tensors.cast(merged, flat), groups)


def slice(op: Primitive) -> ir.Value:
    window = _window(op, op.sizes)
    return tensor.ExtractSliceOp(op.type, op.inputs[0], *window).result


def slice_scatter(op: Primitive) -> ir.Value:
    target, source = op.inputs
    return tensor.InsertSliceOp(source, target, *_window(op, op.indices("lengths"))).result


def gather(op: Primitive) -> ir.Value:
    """Gathers elements. For each axis of the source, `axes` names the result's axis that it
    follows, or is -1 if the next tensor of indices selects along it."""
    source, indices = in_memory(op.inputs[0]), op.inputs[1:]
    sizes = tensors.shape(source)

    def index(value: Scalar, size: Index) -> ir.Value:
        return value.to_index().value if op["in_range"] else clamped(value.to(integer(64)), size)

    def element(*values: Scalar) -> Scalar:
        remaining = iter(values)
        subscript = [
            index(Scalar(next(remaining).value), size) if axis < 0 else loop_index(axis)
            for axis, size in zip(op["axes"], sizes, strict=True)
        ]
        return read(source, subscript)

    return op.tabulate([Operand(each, op.axes) for each in indices], element)


def _window(op: Primitive, sizes: list[Index]) -> list[list[ir.Value] | list[int]]:
    return tensors.window(op.indices("offsets"), sizes, op.indices("steps"))
