"""The sweep kernel: norms, softmax, pooling, other reductions, and plain elementwise work.

for each index of the axes that the reductions keep:
    for each reduction: loop over its axes
    loop over the result's other axes, and store

The vectors run along whichever of these axes is innermost in memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tilewright.dispatch.sweeps import Combiner
from tilewright.kernels import partition, vectors
from tilewright.kernels.bindings import Bindings
from tilewright.kernels.matrix import Run
from tilewright.kernels.points import Coordinate, Loop, Point, place_of
from tilewright.kernels.sweep_loops import Reduction, SweepLoops, plan_loops
from tilewright.kernels.tap_ranges import Ranges, without_padding
from tilewright.mlir import arith, emit, ir, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent, product
from tilewright.mlir.scalars import Scalar
from tilewright.targets import Cpu

# A reduction keeps this many vectors of totals, which hides the latency of its operation.
_CHAINS = 4
# With fewer elements than this, a job takes no longer than handing it to a worker.
_ELEMENTS_PER_JOB = 8192

Carried = list[ir.Value]
Body = Callable[[Point, Carried], Carried]


@dataclass(frozen=True)
class SweepKernel:
    loops: SweepLoops
    lanes: int

    @staticmethod
    def read(function: ir.Operation, cpu: Cpu) -> SweepKernel:
        return SweepKernel(plan_loops(function), cpu.vectors.lanes)

    @property
    def workload(self) -> list[Extent]:
        """The three outer loops, and the elements that one of their rounds visits."""
        loops = self.loops
        nest = loops.reductions[0].loops if loops.reductions else loops.inner
        inside = [axis for loop in nest for axis in loop]
        outer = (loops.batch, loops.rows, loops.columns, inside)
        return [product(loops.sizes[axis] for axis in each) for each in outer]

    @property
    def _tiles(self) -> tuple[int, int, int]:
        return 1, 1, _CHAINS * self.lanes

    @property
    def _vectors_together(self) -> int:
        """In the outer loop. Half as many are better than a rest of single ones."""
        columns = self.workload[2].factor
        is_half = columns % (_CHAINS * self.lanes) == _CHAINS // 2 * self.lanes
        return 1 if not self.loops.reductions else _CHAINS // 2 if is_half else _CHAINS

    def count_workgroups(self, workload: Sequence[Index], workers: Index) -> list[Index]:
        batch, rows, columns, inside = workload
        worthwhile = (batch * rows * columns * inside.max(1)).ceildiv(_ELEMENTS_PER_JOB)
        return partition.count_shares(workload[:3], self._tiles, workers, worthwhile)

    def describe(self) -> list[str]:
        batch, rows, columns, inside = self.workload
        shape = f"{batch * rows} rows of {columns if self.loops.columns else inside}"
        if not self.loops.reductions:
            return [f"one pass over {shape}"]
        way = f"across {inside} elements" if self.loops.columns else "along each row"
        return [f"{shape}; reductions {way}: {len(self.loops.reductions)}"]

    def emit(self, bindings: Bindings) -> None:
        loops = self.loops
        # An element less the maximum must come to zero exactly, however large the two are.
        compared = [
            operand.value
            for each in loops.reductions
            for operand in each.op.inputs
            if each.combiner.op.name in ("arith.maximumf", "arith.minimumf")
            and str(tensors.element_type(operand.value)) in ("f32", "f64")
        ]
        origin = Point(bindings, loops.sizes, fenced=compared)
        sizes = [size.evaluate(bindings.size) for size in self.workload[:3]]
        for _ in emit.when(partition.is_job()):
            batches, rows, columns = partition.current_job(sizes, self._tiles)
            for batch in emit.loop(batches.start, batches.end):
                for row in emit.loop(rows.start, rows.end):
                    point = origin.at(loops.batch, batch).at(loops.rows, row)
                    if loops.columns:
                        span, wide = (columns.start, columns.end), self._vectors_together
                        self._vectors(point, loops.columns, span, wide, [[], []], self._round)
                    else:
                        self._round(point, [])

    def _round(self, point: Point, _nothing: Carried) -> Carried:
        for each in self.loops.reductions:
            point = point.knowing({each.op.op.result: self._reduce(point, each)})

        def store(here: Point, _nothing: Carried) -> Carried:
            for result, axes in self.loops.results.items():
                here.store(result, axes)
            return []

        self._nest(point, _whole(point, self.loops.inner), 1, [[], []], store)
        return []

    def _reduce(self, point: Point, reduction: Reduction) -> ir.Value:
        op, combiner = reduction.op, reduction.combiner
        coordinates = {loop: Coordinate(axis) for loop, axis in reduction.axes.items()}
        start = point.evaluate(
            op.init.value, place_of(tuple(map(reduction.axes.get, op.init.axes)))
        )

        def combine(here: Point, a: ir.Value, b: ir.Value) -> ir.Value:
            return here.apply(combiner.op, [a, b])[0]

        def add(here: Point, totals: Carried) -> Carried:
            term = here.inside(op, coordinates, combiner.term)
            if point.run is None and here.run is not None and here.run.is_masked:
                term = arith.select(
                    here.run.mask(), here.spread(term), _neutral(combiner, here.run.width)
                )
            return [combine(here, totals[0], term)]

        if point.run is not None or not reduction.loops:
            inside, ranges = without_padding(point, reduction)
            nest = {**_whole(point, reduction.loops), **ranges}
            return self._nest(inside, nest, 1, [[point.spread(start)], []], add)[0][0]
        totals = [[_neutral(combiner, count * self.lanes)] for count in (_CHAINS, 1)]
        (wide,), (narrow,) = self._nest(point, _whole(point, reduction.loops), _CHAINS, totals, add)
        fold = partial(combine, point)
        total = vectors.fold(fold(vectors.fold(wide, fold, self.lanes), narrow), fold)
        return fold(start, total)

    def _nest(
        self, point: Point, nest: Ranges, wide: int, carried: list[Carried], body: Body
    ) -> list[Carried]:
        """The last loop gets the vectors, unless an outer one has them."""
        if not nest:
            return [body(point, carried[0]), carried[1]]
        loop, *others = nest
        rest = {each: nest[each] for each in others}
        if not rest and point.run is None:
            return self._vectors(point, loop, nest[loop], wide, carried, body)
        count = len(carried[0])

        def step(index: Index, values: Carried) -> Carried:
            both = [values[:count], values[count:]]
            first, second = self._nest(point.at(loop, index), rest, wide, both, body)
            return [*first, *second]

        values = emit.accumulate(*nest[loop], 1, [*carried[0], *carried[1]], step)
        return [values[:count], values[count:]]

    def _vectors(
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


def _whole(point: Point, loops: Sequence[Loop]) -> Ranges:
    return {loop: (Index(0), point.length(loop)) for loop in loops}


def _neutral(combiner: Combiner, width: int) -> ir.Value:
    return vectors.splat(Scalar.constant(combiner.neutral, combiner.term.type).value, width)
