"""Emits a loop nest that the scheduler has planned."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias

from tilewright.codegen.common import operations, vectors
from tilewright.codegen.common.blocks import Span
from tilewright.codegen.common.interleaving import store_interleaved
from tilewright.codegen.common.matrix import Run
from tilewright.codegen.common.points import Point, Staged
from tilewright.codegen.cpu.edges import interior, without_padding
from tilewright.codegen.cpu.gathers import AHEAD, gathered_rows, prefetch_in_segment
from tilewright.codegen.cpu.next_rows import NextRow
from tilewright.codegen.cpu.owners import Owner
from tilewright.codegen.cpu.transposing import Transposer
from tilewright.loops.accesses import records
from tilewright.loops.coordinates import Loop
from tilewright.loops.expressions import Node, Reduction, Store
from tilewright.loops.nests import Bundle, Level
from tilewright.mlir import arith, emit, ir
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import Scalar
from tilewright.mlir.structured import convert_float

Totals: TypeAlias = list[ir.Value]
Body: TypeAlias = Callable[[Point, Totals], Totals]

# A long sum of f32 is kept in f64. This many iterations are summed in f32 first, which is as
# accurate as eager PyTorch's cascade, and spares most conversions.
_RUN = 32
# A short innermost loop, such as one along a row of a window, is unrolled up to these sizes.
_UNROLLED_TAPS, _UNROLLED_NODES = 7, 160
# The number of f32 in the narrowest register.
_LEAST_LANES = 4


@dataclass(frozen=True)
class NestEmitter:
    lanes: int
    spans: Mapping[Loop, Span] = field(default_factory=dict)
    """The range to run of each loop that workgroups share. The other loops run whole."""
    transposer: Transposer | None = None
    owner: Owner | None = None
    kept: Staged = field(default_factory=dict)
    """The scratch of the rows that the nest keeps."""
    ahead: Mapping[Bundle, Sequence[NextRow]] = field(default_factory=dict)
    """The rows that the innermost loop of each bundle of reductions prefetches."""

    def run(self, point: Point, levels: Sequence[Level]) -> None:
        """Emits the loops of the results, from this level in."""
        level, *inner = levels
        span = self.spans.get(level.loop) or Span(Index(0), point.length(level.loop))
        if level.block:
            for start, length in emit.blocks(span.length, level.block):
                replace(self, spans={**self.spans, level.loop: span.part(start, length)}).run(
                    point, inner
                )
            return
        transposer = self.transposer if level.transposed else None
        staged = transposer.stage(point, level, span) if transposer else None

        def finish(here: Point) -> Totals:
            self._work(here, level)
            return []

        def iterate(here: Point, _nothing: Totals) -> Totals:
            here = here.holding(staged(here)) if staged else here
            if inner:
                self.run(self._work(here, level), inner)
            else:
                self.specialized(here, level, finish)
            return []

        is_scalar = point.run is None and not level.vectors and level.rows == 1
        rows = list(gathered_rows(levels, point.sizes)) if level.loop and is_scalar else []
        if not rows and not (self.owner and level.loop == self.owner.loop):
            self._loop(point, level, span, [], iterate)
            return
        for at, later in self._positions(point, level.loop, span):
            for each in rows:
                each.prefetch(point.at(level.loop, later))
            iterate(point.at(level.loop, at), [])

    def _positions(self, point: Point, loop: Loop, span: Span) -> Iterator[tuple[Index, Index]]:
        """Loops over this workgroup's indices, each with the later one to prefetch for."""
        if self.owner and loop == self.owner.loop:
            yield from self.owner.positions(point, AHEAD)
            return
        for at in emit.loop(span.start, span.end):
            yield at, (at + AHEAD).min(span.end - 1)

    def specialized(
        self,
        point: Point,
        level: Level,
        work: Callable[[Point], Totals],
        like: Sequence[ir.Type] = (),
    ) -> Totals:
        """Emits the work twice if it tests limits: once for the interior, where they all hold."""
        condition, limits = interior(point, level)
        if not limits:
            return work(point)
        inside, at_edge = partial(work, point.assuring(limits)), partial(work, point.holding())
        return emit.choose_all(condition, inside, at_edge, like)

    def compute(self, point: Point, steps: Sequence[Node | Bundle]) -> Point:
        """Emits the steps, and returns a point that holds their values."""
        point = point.holding()
        for each in steps:
            if isinstance(each, Bundle):
                totals = self._reduce(point.holding(), each)
                point = point.holding(dict(zip(each.reductions, totals, strict=True)))
            else:
                point.value(each)
        return point.holding()

    def _work(self, point: Point, level: Level) -> Point:
        point = self.compute(point, level.steps)
        for group in records(level.stores, point.lanes, point.sizes):
            self._write(point, group)
        return point

    def _write(self, point: Point, record: Sequence[Store]) -> None:
        first = record[0]
        if point.run is None or first.axes.isdisjoint(point.lanes):
            point.without_lanes().write(first)
        elif len(record) == 1:
            point.write(first)
        else:
            fields = [vectors.as_stored(point.spread(point.value(each.value))) for each in record]
            store_interleaved(point.access(first), point.run, fields)

    def _loop(self, point: Point, level: Level, span: Span, totals: Totals, body: Body) -> Totals:
        """Loops over the span. A vector loop runs whole iterations first, and then the rest."""
        loop, width = level.loop, level.vectors * self.lanes
        if not loop:
            return body(point, totals)
        if level.rows > 1:
            for at in emit.loop(span.start, span.end, level.rows):
                body(point.at(loop, at.min(point.length(loop) - level.rows)), totals)
            return totals
        if not width:
            return emit.accumulate(
                span.start, span.end, 1, totals, lambda at, x: body(point.at(loop, at), x)
            )
        extent = point.extent(loop)
        if extent.factor % width == 0:
            middle = span.end
        elif extent.static is None:
            middle = span.end - span.length % width
        else:
            middle = span.end.min(extent.static - extent.static % width)

        def whole(at: Index, values: Totals) -> Totals:
            return body(point.at(loop, Run(at, width)), values)

        if extent.static is None or extent.static >= width:
            totals = emit.accumulate(span.start, middle, width, totals, whole)
        if extent.factor % width == 0:
            return totals
        # The rest takes narrower vectors, unless it has to update totals of the full width.
        rest = None if extent.static is None else extent.static % width
        fitting = max(_LEAST_LANES, 1 << (rest - 1).bit_length()) if rest else self.lanes
        narrow = width if totals else fitting

        def last(at: Index, values: Totals) -> Totals:
            valid = (span.end - at).min(narrow) if rest is None else Index(rest)
            is_whole = extent.factor % narrow == 0
            return body(point.at(loop, Run(at, narrow, None if is_whole else valid)), values)

        if extent.static is None:
            return emit.accumulate(middle, span.end, narrow, totals, last)
        start = Index(extent.static - (rest or 0))
        return emit.changed_if(start < span.end, totals, partial(last, start))

    def _reduce(self, point: Point, bundle: Bundle) -> Totals:
        """Emits a bundle's loops, and returns the total of each of its reductions."""
        reductions, width = bundle.reductions, bundle.levels[-1].vectors * self.lanes
        if reductions[0].axes.isdisjoint(point.lanes):
            point = point.without_lanes()
        starts = point.values(each.start for each in reductions)
        if not bundle.is_along:
            return self._accumulate(point, bundle, bundle.levels, list(map(point.spread, starts)))
        totals = [vectors.splat(_neutral(each, each.type), width) for each in reductions]
        totals, found = self._accumulate(point, bundle, bundle.levels, totals), []
        for each, start, lanes in zip(reductions, starts, totals, strict=True):

            def combine(a: ir.Value, b: ir.Value, each: Reduction = each) -> ir.Value:
                return operations.apply(point.bindings, each.combiner, each.type, [a, b])

            found.append(combine(start, vectors.fold(lanes, combine)))
        return found

    def _accumulate(
        self, point: Point, bundle: Bundle, levels: Sequence[Level], totals: Totals
    ) -> Totals:
        level, *inner = levels
        point, span = without_padding(point, bundle, level)

        def iterate(here: Point, values: Totals) -> Totals:
            prefetch_in_segment(here, level)
            here = self.compute(here, level.steps)
            if inner:
                return self._accumulate(here, bundle, inner, values)
            for row in self.ahead.get(bundle, ()):
                row.prefetch(here)
            added = [here.accumulate(*each) for each in zip(bundle.reductions, values, strict=True)]
            if not bundle.is_along or here.run is None or not here.run.is_masked:
                return added
            return [
                arith.select(here.run.mask(), *pair) for pair in zip(added, values, strict=True)
            ]

        count, start = span.length.static, span.start.static
        is_small = (
            not inner and not level.bundles and (count or 0) * len(level.steps) <= _UNROLLED_NODES
        )
        is_exact = all(each.factors[0].type == each.type for each in bundle.reductions)
        is_short = is_small and not level.vectors and (count or 0) <= _UNROLLED_TAPS
        if count and start is not None and is_short and is_exact:
            for tap in range(start, start + count):
                totals = iterate(point.at(level.loop, Index(tap)), totals)
            return totals
        if inner or is_exact:
            return self._loop(point, level, span, totals, iterate)
        return self._in_runs(point, bundle, span, totals, iterate)

    def _in_runs(
        self, point: Point, bundle: Bundle, span: Span, totals: Totals, body: Body
    ) -> Totals:
        """Sums short runs of terms in their own type, and adds those sums to the wider totals."""
        level = bundle.levels[-1]
        is_narrow = [x.factors[0].type != x.type for x in bundle.reductions]
        length = _RUN * (level.vectors * self.lanes or 1)

        def run(start: Index, wide: Totals) -> Totals:
            zeros = (
                vectors.zeros_like(x, y.factors[0].type)
                for x, y in zip(wide, bundle.reductions, strict=True)
            )
            first = [
                zero if narrow else x
                for x, zero, narrow in zip(wide, zeros, is_narrow, strict=True)
            ]
            sums = self._loop(
                point, level, Span(start, (span.end - start).min(length)), first, body
            )
            return [
                arith.addf(old, convert_float(new, each.type)) if narrow else new
                for old, new, each, narrow in zip(
                    wide, sums, bundle.reductions, is_narrow, strict=True
                )
            ]

        return emit.accumulate(span.start, span.end, length, totals, run)


def _neutral(reduction: Reduction, of: ir.Type) -> ir.Value:
    return Scalar.constant(reduction.neutral, of).value
