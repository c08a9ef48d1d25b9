"""Leaves out the taps of a pooling or a depthwise convolution that lie in the padding.

The loops over the taps then start late or end early, and need no test inside.
"""

from collections.abc import Mapping
from dataclasses import replace

from tilewright.codegen.common.fusion_loops import Reduction
from tilewright.codegen.common.points import Loop, Point, place_of
from tilewright.mlir import arith, ops
from tilewright.mlir.emit import Index
from tilewright.mlir.structured import Operand, number_of
from tilewright.mlir.views import View, view_of

Ranges = Mapping[Loop, tuple[Index, Index]]


def without_padding(point: Point, reduction: Reduction) -> tuple[Point, Ranges]:
    """The first and the end index of some loops, and a point that relies on them."""
    ranges: dict[Loop, tuple[Index, Index]] = {}
    for operand in reduction.op.inputs[:1]:
        view = view_of(operand.value)
        if not view.bounds or point.run is None or not _adds_nothing(operand, view, reduction):
            continue
        axes = tuple(map(reduction.axes.get, operand.axes))
        for strides, limit in view.bounds:
            steps = {
                loop: strides.axes[axes.index(axis)].stride
                for loop in reduction.loops
                for axis in loop
                if axis in axes and not strides.axes[axes.index(axis)].is_constant
            }
            position = point.row(None, strides, place_of(axes))
            if len(steps) != 1 or not position.is_constant:
                continue
            ((loop, step),) = steps.items()
            if len(loop) == 1 and step is not None and step.static:
                before = _positive(Index(0) - position.base).ceildiv(step.static)
                left = _positive(limit.evaluate(point.bindings.size) - position.base)
                first, end = ranges.get(loop, (Index(0), point.length(loop)))
                ranges[loop] = first.max(before), end.min(left.ceildiv(step.static))
                point = replace(point, assured=(*point.assured, strides))
    return point, ranges


def _adds_nothing(operand: Operand, view: View, reduction: Reduction) -> bool:
    combiner, padding = reduction.combiner, number_of(view.padding)
    contraction = ops.producer(combiner.term, "arith.mulf") if padding == 0 else None
    terms = [combiner.term] if contraction is None else list(contraction.operands)
    sources = [source.value for source in map(reduction.op.source, terms) if source]
    return padding == combiner.neutral and operand.value in sources


def _positive(index: Index) -> Index:
    if index.static is not None:
        return Index(max(index.static, 0))
    return Index(arith.maxsi(index.value, Index(0).value))
