"""Lowers the primitives that combine elements. Their `combiner` names a pointwise primitive."""

from collections.abc import Sequence
from functools import partial

from tilewright.mlir import ir, linalg, tags, tensors
from tilewright.mlir.extensions import build_scan
from tilewright.mlir.scalars import Scalar
from tilewright.mlir.structured import Operand, convert_float, generic, windowed
from tilewright.numerics.pointwise import POINTWISE
from tilewright.patterns.contraction import build_contraction
from tilewright.patterns.primitive import Primitive, in_memory
from tilewright.patterns.scatters import build_scatter
from tilewright.patterns.segments import build_segments

_SCANS = {
    "add": "cumsum",
    "mul": "cumprod",
    "maximum": "cummax",
    "minimum": "cummin",
    "logaddexp": "logcumsumexp",
}


def contract(op: Primitive) -> ir.Value:
    """Lowers an einsum of two operands, in which each label appears in at least two tensors."""
    a, b, c = (tuple(map(ord, each)) for each in op["equation"].replace("->", ",").split(","))
    return build_contraction(Operand(op.inputs[0], a), Operand(op.inputs[1], b), c, op.element)


def reduce(op: Primitive) -> ir.Value:
    source, start = op.inputs
    axes = tuple(range(source.type.rank))
    kept = tuple(axis for axis in axes if axis not in op["axes"])

    def add(x: ir.Value, total: ir.Value) -> ir.Value:
        result = _combine(op, total, x if x.type == total.type else convert_float(x, total.type))
        if x.type != total.type:
            result.owner.attributes[tags.IN_RUNS] = ir.UnitAttr.get()
        if op["is_short"]:
            result.owner.attributes[tags.SHORT_IN_PRACTICE] = ir.UnitAttr.get()
        return result

    return generic([Operand(source, axes)], Operand(_filled(op, start), kept), add)


def reduce_window(op: Primitive) -> ir.Value:
    """Lowers pooling over the last axes. The input is already padded."""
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
    """Convolves a padded [batch, group, in, ...] by [group, out, in, ...]. `group` is optional."""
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
    """Lowers an inclusive scan along `axis`, which is the last one by default."""
    name, combine = _SCANS[op["combiner"]], partial(_combine, op)
    least, most = op.scalar(tensors.zero(op.element)).limits
    neutral = {"cumsum": 0, "cumprod": 1, "cummin": most}.get(name, least)
    axis = op.axes[-1] if op["axis"] is None else op["axis"]
    return build_scan(name, op.inputs[0], axis, Scalar.constant(neutral, op.element).value, combine)


def scatter(op: Primitive) -> ir.Value:
    """Combines rows into a tensor one after the other, or replaces them if there is no combiner."""
    target, rows, updates = op.inputs
    return build_scatter(target, rows, updates, combine=op["combiner"] and partial(_combine, op))


def reduce_segments(op: Primitive) -> ir.Value:
    rows, starts, ends, first_total = op.inputs
    return build_segments(in_memory(rows), starts, ends, first_total, partial(_combine, op))


def _combine(op: Primitive, a: ir.Value, b: ir.Value) -> ir.Value:
    return POINTWISE[op["combiner"]](op.scalar(a), op.scalar(b)).value


def _filled(op: Primitive, start: ir.Value) -> ir.Value:
    return linalg.fill(start, outs=[tensors.empty(op.sizes, op.element)])


def _slide(
    op: Primitive, outputs: Sequence[ir.AffineExpr], taps: Sequence[ir.AffineExpr]
) -> list[ir.AffineExpr]:
    axes = zip(outputs, op["steps"], taps, op["dilations"], strict=True)
    return [output * step + tap * dilation for output, step, tap, dilation in axes]
