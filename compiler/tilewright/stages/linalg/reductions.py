"""Lowers the primitives that combine many elements into one. `combiner` names a pointwise one."""

from collections.abc import Sequence

from tilewright.mlir import ir, linalg, tensors
from tilewright.mlir.contraction import build_contraction
from tilewright.mlir.numerics.pointwise import POINTWISE
from tilewright.mlir.primitive import Primitive, in_memory, loop_index, position, read
from tilewright.mlir.scalars import Scalar
from tilewright.mlir.scatters import build_scatter, scatter_settings, storage_of
from tilewright.mlir.structured import Operand, generic, windowed


def contract(op: Primitive) -> ir.Value:
    """An einsum of two operands in which every label appears in at least two places."""
    a, b, c = (tuple(map(ord, each)) for each in op["equation"].replace("->", ",").split(","))
    return build_contraction(Operand(op.inputs[0], a), Operand(op.inputs[1], b), c, op.element)


def reduce(op: Primitive) -> ir.Value:
    source, start = op.inputs
    axes = tuple(range(source.type.rank))
    kept = tuple(axis for axis in axes if axis not in op["axes"])
    return generic(
        [Operand(source, axes)],
        Operand(_filled(op, start), kept),
        lambda x, total: _combine(op, total, x),
    )


def reduce_window(op: Primitive) -> ir.Value:
    """Over the last axes, with no padding."""
    source, start = op.inputs
    window = op.indices("window")
    rank, spatial = len(op.axes), len(window)
    loops = [ir.AffineDimExpr.get(loop) for loop in range(rank + spatial)]
    result, taps = loops[:rank], loops[rank:]
    read = [*result[:-spatial], *_slide(op, result[-spatial:], taps)]
    return windowed(
        [(source, read), (tensors.empty(window, op.element), taps), (_filled(op, start), result)],
        len(loops),
        lambda x, _, total: _combine(op, total, x),
    )


def convolution(op: Primitive) -> ir.Value:
    """[batch, group, in, ...] by [group, out, in, ...], with no padding. The group is optional."""
    source, filters = op.inputs
    rank, spatial = len(op.axes), len(op["steps"])
    loops = [ir.AffineDimExpr.get(loop) for loop in range(rank + 1 + spatial)]
    result, (channel, *taps) = loops[:rank], loops[rank:]
    batch, *group, feature = result[:-spatial]
    read = [batch, *group, channel, *_slide(op, result[-spatial:], taps)]
    weights = [*group, feature, channel, *taps]
    return windowed(
        [(source, read), (filters, weights), (tensors.zeros(op.sizes, op.element), result)],
        len(loops),
        lambda x, w, total: (op.scalar(total) + op.scalar(x) * op.scalar(w)).value,
    )


def scan(op: Primitive) -> ir.Value:
    """Inclusive, along the last axis."""
    outputs = [tensors.empty(sizes, op.element) for sizes in (op.sizes, op.sizes[:-1])]
    settings = {
        "dimension": ir.IntegerAttr.get(ir.IntegerType.get_signless(64), len(op.axes) - 1),
        "inclusive": ir.BoolAttr.get(True),
    }
    return _extension(op, "scan", op.inputs, outputs, settings)


def scatter(op: Primitive) -> ir.Value:
    """Combines rows into a tensor one after the other, or replaces them if there is no combiner."""
    target, rows, updates = op.inputs
    if op["combiner"] is None:
        return build_scatter(target, rows, updates)
    if storage_of(updates) == storage_of(target):  # IREE would bind one buffer for both
        updates = _opaque_copy(updates, in_memory(rows))
    return _extension(op, "scatter", [updates, rows], [in_memory(target)], scatter_settings())


def _opaque_copy(updates: ir.Value, rows: ir.Value) -> ir.Value:
    """IREE removes a plain copy. It cannot know that no row is negative."""
    source = in_memory(updates)

    def element(row: ir.Value, _old: ir.Value) -> ir.Value:
        place = position(0) + Scalar(row).min(0)
        return read(source, [place.to_index().value, loop_index(1)]).value

    copy = tensors.empty(tensors.shape(updates), tensors.element_type(updates))
    return generic([Operand(rows, (0,))], Operand(copy, (0, 1)), element)


def _combine(op: Primitive, a: ir.Value, b: ir.Value) -> ir.Value:
    return POINTWISE[op["combiner"]](op.scalar(a), op.scalar(b)).value


def _filled(op: Primitive, start: ir.Value) -> ir.Value:
    return linalg.fill(start, outs=[tensors.empty(op.sizes, op.element)])


def _slide(
    op: Primitive, places: Sequence[ir.AffineExpr], taps: Sequence[ir.AffineExpr]
) -> list[ir.AffineExpr]:
    return [
        place * step + tap * dilation
        for place, step, tap, dilation in zip(
            places, op["steps"], taps, op["dilations"], strict=True
        )
    ]


def _extension(
    op: Primitive,
    name: str,
    inputs: list[ir.Value],
    outputs: list[ir.Value],
    settings: dict[str, ir.Attribute],
) -> ir.Value:
    """IREE's extensions to linalg have no Python builders."""
    types = [each.type for each in outputs]
    built = ir.Operation.create(
        f"iree_linalg_ext.{name}", types, [*map(in_memory, inputs), *outputs], settings, regions=1
    )
    block = built.regions[0].blocks.append(op.element, op.element)
    with ir.InsertionPoint(block):
        ir.Operation.create("iree_linalg_ext.yield", operands=[_combine(op, *block.arguments)])
    return built.results[0]
