"""Reads a fusion's function, and merges its axes into as few loops as its tensors allow."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tilewright.analysis.fusions import Combiner, combiner_of, label_loops, reads
from tilewright.codegen.common.bindings import argument_of
from tilewright.codegen.common.points import Coordinate, Loop, Point, place_of
from tilewright.mlir import attributes, extents, ir, ops
from tilewright.mlir.extents import ONE, ZERO, Extent, of_axis, shape_of
from tilewright.mlir.scatters import as_scatter
from tilewright.mlir.structured import Axes, Structured, as_structured, is_tensor
from tilewright.mlir.views import Dimension, Strides, view_of


@dataclass(frozen=True)
class Reduction:
    op: Structured
    combiner: Combiner
    axes: dict[int, Hashable]
    """Maps each loop of the operation to the axis of the fusion that it runs along."""
    loops: list[Loop]

    def start(self, point: Point) -> ir.Value:
        init = self.op.init
        return point.evaluate(init.value, place_of(tuple(map(self.axes.get, init.axes))))

    def term(self, point: Point) -> ir.Value:
        coordinates = {loop: Coordinate(axis) for loop, axis in self.axes.items()}
        return point.inside(self.op, coordinates, self.combiner.term)

    def combine(self, point: Point, a: ir.Value, b: ir.Value) -> ir.Value:
        return point.apply(self.combiner.op, [a, b])[0]


@dataclass(frozen=True)
class FusionLoops:
    sizes: dict[Hashable, Extent]
    batch: Loop
    rows: Loop
    columns: Loop
    """The outer loop that is vectorized, if any is."""
    reductions: list[Reduction]
    inner: list[Loop]
    results: dict[ir.Value, Axes]
    in_order: Axes
    """The axes along which a scatter may store to one place twice. No two workgroups share one."""

    @property
    def accumulates(self) -> bool:
        """Whether a result is a scatter that combines its updates with the target's old values."""
        scatters = filter(None, map(as_scatter, map(ops.producer, self.results)))
        return any(each.accumulates for each in scatters)

    @property
    def lanes_may_collide(self) -> bool:
        """Whether two lanes of a vector could accumulate into one element."""
        return self.accumulates and bool({*self.columns} & {*self.in_order})


def plan_loops(results: Sequence[ir.Value]) -> FusionLoops:
    """The axes are labelled by their position in the first result, or in a scatter's updates."""
    scatters = [each for each in map(as_scatter, map(ops.producer, results)) if each]
    trace = _Trace(dict(enumerate(shape_of(scatters[0].updates if scatters else results[0]))))
    axes, stored = tuple(trace.sizes), {}
    for scatter in scatters:
        for value, value_axes in reads(scatter.op, axes):
            trace.visit(value, value_axes)
        stored[scatter.op.result], whole = axes, axes[scatter.rows.type.rank :]
        trace.accesses.append((Strides.dense(shape_of(scatter.target)), (None, *whole)))
    if not scatters:
        trace.visit(results[0], axes)
        stored = {each: trace.places[each] for each in results}
        trace.accesses += [(Strides.dense(shape_of(each)), stored[each]) for each in results]
    own = [axis for axis in axes if trace.sizes[axis] != ONE]
    kept, is_across = own, True
    if trace.reductions:
        op, labels = trace.reductions[0]
        order = [labels[loop] for loop in max((x.moving for x in op.inputs), key=len)]
        kept = [labels[loop] for loop in op.init.moving]
        kept.sort(key=[*order, *kept].index)
        is_across = not order or order[-1] in kept
    outer = trace.merged(kept)
    columns = outer.pop() if is_across and outer else ()
    rows = outer.pop() if outer else ()
    reductions = []
    for op, labels in trace.reductions:
        combiner = combiner_of(op)
        assert combiner is not None
        loops = trace.merged([labels[loop] for loop in op.reduced])
        reductions.append(Reduction(op, combiner, labels, loops))
    inner = trace.merged([axis for axis in own if axis not in kept])
    batch, in_order = sum(outer, ()), axes[: scatters[0].rows.type.rank] if scatters else ()
    return FusionLoops(trace.sizes, batch, rows, columns, reductions, inner, stored, in_order)


class _Trace:
    """Follows the result back to the arguments."""

    def __init__(self, sizes: dict[Hashable, Extent]) -> None:
        self.sizes = sizes
        self.places: dict[ir.Value, Axes] = {}
        self.accesses: list[tuple[Strides, Axes]] = []
        self.reductions: list[tuple[Structured, dict[int, Hashable]]] = []
        """The reductions found so far, each with its loops' axes. Producers precede consumers."""
        self._alone: set[Hashable] = set()
        """The axes whose index an operation reads, which therefore cannot be merged with others."""
        self._seen: set[tuple[ir.Value, Axes]] = set()

    def visit(self, value: ir.Value, axes: Axes) -> None:
        if (value, axes) in self._seen or not is_tensor(value):
            return
        self._seen.add((value, axes))
        if not any(isinstance(axis, tuple) for axis in axes):  # or else it is inside a reduction
            self.places.setdefault(value, axes)
        view, op = view_of(value), ops.producer(value)
        if op is None or argument_of(view.base):
            self.accesses += [(x, axes) for x in (view.address, *(x for x, _ in view.bounds))]
            return
        if op.name == "tensor.insert_slice":
            lengths = zip(axes, extents.window(op)[1], shape_of(value), strict=True)
            self._alone.update(axis for axis, length, size in lengths if length != size)
        for source, source_axes in reads(op, axes):
            self.visit(source, source_axes)
        if structured := as_structured(op):
            self._add(structured, label_loops(structured, axes))

    def _add(self, op: Structured, labels: dict[int, Hashable]) -> None:
        self._alone.update(
            labels[attributes.get(x, "dim")] for x in ops.walk(op.op, "linalg.index")
        )
        if not op.is_elementwise and all(op.op != each.op for each, _ in self.reductions):
            self.reductions.append((op, labels))
            for loop in op.reduced:
                holder = op.holder(loop)
                self.sizes[labels[loop]] = of_axis(holder.value, holder.axes.index(loop))

    def merged(self, axes: Sequence[Hashable]) -> list[Loop]:
        loops: list[Loop] = []
        for axis in (each for each in axes if self.sizes[each] != ONE):
            if loops and self._can_merge(loops[-1][-1], axis):
                loops[-1] += (axis,)
            else:
                loops.append((axis,))
        return loops

    def _can_merge(self, *pair: Hashable) -> bool:
        def has_one_stride(strides: Strides, axes: Axes) -> bool:
            steps = [strides.axes[axes.index(x)].stride if x in axes else ZERO for x in pair]
            parts = [(self.sizes[x], step) for x, step in zip(pair, steps, strict=True) if step]
            return len(parts) == len(pair) and Dimension.over(parts).stride is not None

        return self._alone.isdisjoint(pair) and all(has_one_stride(*x) for x in self.accesses)
