"""What the scan kernels share: running totals along lines, with a prologue and an epilogue."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from tilewright.analysis.fusions import follow
from tilewright.codegen.common.bindings import Bindings
from tilewright.codegen.common.points import Point
from tilewright.loops.coordinates import Loop
from tilewright.mlir import emit, ir, ops
from tilewright.mlir.emit import Index
from tilewright.mlir.extensions import SCAN, Scan, as_scan
from tilewright.mlir.extents import Extent, product, shape_of
from tilewright.mlir.structured import Axes, Operand, as_elementwise


@dataclass(frozen=True)
class ScanLoops:
    scan: Scan
    results: dict[ir.Value, Axes]

    @staticmethod
    def read(function: ir.Operation) -> ScanLoops:
        (scan,) = filter(None, map(as_scan, ops.walk(function, SCAN)))
        known: dict[ir.Value, Axes] = {scan.result: tuple(range(scan.result.type.rank))}
        for op in filter(None, map(as_elementwise, ops.statements(function))):
            if (axes := follow(op, known)) is not None:
                known[op.op.result] = axes
        return ScanLoops(scan, {each: known[each] for each in ops.returned(function)})

    @property
    def outer(self) -> Loop:
        return tuple(range(self.scan.axis))

    @property
    def along(self) -> Loop:
        return (self.scan.axis,)

    @property
    def inner(self) -> Loop:
        return tuple(range(self.scan.axis + 1, self.scan.result.type.rank))

    @property
    def sizes(self) -> list[Extent]:
        """The lengths of the loops outside, along and inside the scanned axis."""
        shape = dict[Hashable, Extent](enumerate(shape_of(self.scan.result)))
        return [product(shape[x] for x in loop) for loop in (self.outer, self.along, self.inner)]

    def origin(self, bindings: Bindings) -> Point:
        return Point(bindings, dict(enumerate(shape_of(self.scan.result))))

    def neutral(self, point: Point) -> ir.Value:
        return point.vector(Operand(self.scan.neutral, self.outer + self.inner))

    def term(self, point: Point) -> ir.Value:
        return point.vector(Operand(self.scan.source, self.outer + self.along + self.inner))

    def combine(self, point: Point, earlier: ir.Value, later: ir.Value) -> ir.Value:
        return point.call(ops.body(self.scan.op), earlier, later)

    def store(self, point: Point, total: ir.Value) -> None:
        point = point.knowing({self.scan.result: total})
        for result, axes in self.results.items():
            point.store(result, axes)

    def one_by_one(self, point: Point) -> None:
        """Runs along the line at this point, or along one line in each lane."""

        def step(at: Index, totals: list[ir.Value]) -> list[ir.Value]:
            here = point.at(self.along, at)
            self.store(here, total := self.combine(here, totals[0], self.term(here)))
            return [total]

        emit.accumulate(0, point.length(self.along), 1, [self.neutral(point)], step)
