"""Loops that carry vectors of totals, and the reductions that are made of them."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tilewright.analysis.fusions import Combiner
from tilewright.codegen.common import vectors
from tilewright.codegen.common.bindings import Bindings
from tilewright.codegen.common.fusion_loops import FusionLoops, Reduction
from tilewright.codegen.common.matrix import Run
from tilewright.codegen.common.points import Loop, Point
from tilewright.codegen.common.tap_ranges import Ranges, without_padding
from tilewright.mlir import arith, emit, ir, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import Scalar
from tilewright.mlir.views import reads_windows

CHAINS = 4
"""A reduction keeps this many vectors of partial results, to hide the latency of its operation."""

_UNROLLED_TAPS = 9

Carried = list[ir.Value]
Body = Callable[[Point, Carried], Carried]


@dataclass(frozen=True)
class Reducer:
    loops: FusionLoops
    lanes: int

    def reduced(self, point: Point) -> Point:
        """The same point, which knows the result of each reduction."""
        for each in self.loops.reductions:
            point = point.knowing({each.op.op.result: self._reduce(point, each)})
        return point

    def _reduce(self, point: Point, reduction: Reduction) -> ir.Value:
        combiner, start, combine = reduction.combiner, reduction.start(point), reduction.combine

        def add(here: Point, totals: Carried) -> Carried:
            term = reduction.term(here)
            if point.run is None and here.run is not None and here.run.is_masked:
                term = arith.select(
                    here.run.mask(), here.spread(term), _neutral(combiner, here.run.width)
                )
            return [combine(here, totals[0], term)]

        if point.run is not None or not reduction.loops:
            return self._across(point, reduction, point.spread(start), add)
        totals = [[_neutral(combiner, count * self.lanes)] for count in (CHAINS, 1)]
        (wide,), (narrow,) = self.nest(
            point, whole_ranges(point, reduction.loops), CHAINS, totals, add
        )
        fold = partial(combine, point)
        total = vectors.fold(fold(vectors.fold(wide, fold, self.lanes), narrow), fold)
        return fold(start, total)

    def _across(self, point: Point, reduction: Reduction, start: ir.Value, add: Body) -> ir.Value:
        """Each lane has a total of its own. A small window that no padding cuts is unrolled."""
        inside, ranges = without_padding(point, reduction)
        whole = whole_ranges(point, reduction.loops)

        def rolled() -> ir.Value:
            return self.nest(inside, {**whole, **ranges}, 1, [[start], []], add)[0][0]

        def unrolled() -> ir.Value:
            totals = [start]
            for taps in itertools.product(*map(range, lengths)):
                here = inside
                for loop, tap in zip(whole, taps, strict=True):
                    here = here.at(loop, Index(tap))
                totals = add(here, totals)
            return totals[0]

        lengths = [end.static or 0 for _, end in whole.values()]
        if not 1 < math.prod(lengths) <= _UNROLLED_TAPS or not reads_windows(
            reduction.op.inputs[0].value
        ):
            return rolled()
        lacking = (first + (whole[loop][1] - end) for loop, (first, end) in ranges.items())
        is_whole = sum(lacking, Index(0)).equals(0)
        if isinstance(is_whole, bool):
            return unrolled() if is_whole else rolled()
        return emit.choose(is_whole, unrolled, rolled, start.type)

    def nest(
        self, point: Point, nest: Ranges, wide: int, carried: list[Carried], body: Body
    ) -> list[Carried]:
        """The last loop gets the vectors, unless an outer one has them."""
        if not nest:
            return [body(point, carried[0]), carried[1]]
        loop, *others = nest
        rest = {each: nest[each] for each in others}
        if not rest and point.run is None:
            return self.along(point, loop, nest[loop], wide, carried, body)
        count = len(carried[0])

        def step(index: Index, values: Carried) -> Carried:
            both = [values[:count], values[count:]]
            first, second = self.nest(point.at(loop, index), rest, wide, both, body)
            return [*first, *second]

        values = emit.accumulate(*nest[loop], 1, [*carried[0], *carried[1]], step)
        return [values[:count], values[count:]]

    def along(
        self,
        point: Point,
        loop: Loop,
        span: tuple[Index, Index],
        wide: int,
        carried: list[Carried],
        body: Body,
    ) -> list[Carried]:
        """`wide` vectors at a time, and then single ones. Each kind carries its own values."""
        (start, end), lanes, extent = span, self.lanes, point.extent(loop)
        width, (first, second) = wide * lanes, carried
        is_even, is_short = extent.factor % width == 0, 0 < (extent.static or 0) < width
        middle = end if is_even else start if is_short else end - (end - start) % width

        def whole(at: Index, values: Carried) -> Carried:
            return body(point.at(loop, Run(at, width)), values)

        def rest(at: Index, values: Carried) -> Carried:
            valid = (end - at).min(lanes) if extent.factor % lanes else None
            return body(point.at(loop, Run(at, lanes, valid)), values)

        return [
            first if is_short else emit.accumulate(start, middle, width, first, whole),
            second if is_even else emit.accumulate(middle, end, lanes, second, rest),
        ]


def fusion_origin(loops: FusionLoops, bindings: Bindings) -> Point:
    # Fencing makes an element minus the maximum exactly zero, however large the two are.
    compared = [
        operand.value
        for each in loops.reductions
        for operand in each.op.inputs
        if each.combiner.op.name in ("arith.maximumf", "arith.minimumf")
        and str(tensors.element_type(operand.value)) in ("f32", "f64")
    ]
    return Point(bindings, loops.sizes, fenced=compared)


def whole_ranges(point: Point, loops: Sequence[Loop]) -> Ranges:
    return {loop: (Index(0), point.length(loop)) for loop in loops}


def _neutral(combiner: Combiner, width: int) -> ir.Value:
    return vectors.splat(Scalar.constant(combiner.neutral, combiner.term.type).value, width)
