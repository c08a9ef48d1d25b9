"""Computes the rows of a contraction's left-hand side, with the norm or convolution before it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from tilewright.analysis.relayout import Relayout
from tilewright.codegen.common import vectors
from tilewright.codegen.common.bindings import Bindings
from tilewright.codegen.common.matrix import Run
from tilewright.codegen.common.points import Point
from tilewright.codegen.cpu.nests import NestEmitter
from tilewright.loops.coordinates import subscript_of
from tilewright.loops.cost_model import CostModel
from tilewright.loops.expressions import Node
from tilewright.loops.nests import CHAINS, Level
from tilewright.loops.planning import Planner
from tilewright.loops.reading import Reader
from tilewright.mlir import ir, ops
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent, shape_of
from tilewright.patterns.contraction import as_contraction
from tilewright.targets import Cpu
from tilewright.targets.costs import costs_of


@dataclass(frozen=True)
class Prologue:
    expressions: Reader
    element: Node
    levels: tuple[Level, ...]
    """The levels of the batch, the rows and K, whose loops the contraction itself runs."""
    lanes: int
    reduces_across: bool
    """Whether each element has a sum of its own, as in a depthwise convolution."""

    @staticmethod
    def of(source: Relayout, cpu: Cpu) -> Prologue:
        *_, batch, rows, depth = map(tuple, [[], *source.groups])
        reader = Reader(sizes := dict[Hashable, Extent](enumerate(shape_of(source.value))))
        element = reader.element(source.value, subscript_of(tuple(sizes)))
        loops = Level(batch), Level(rows), Level(depth, vectors=1)
        levels = Planner(CostModel(sizes, costs_of(cpu))).fill(loops, [element])
        op = ops.producer(source.value)
        contractions = filter(None, map(as_contraction, ops.statements(op.parent))) if op else ()
        is_depthwise = any(each.is_depthwise for each in contractions)
        return Prologue(reader, element, levels, cpu.vectors.lanes, is_depthwise)

    def width(self, depth: int) -> int:
        """Returns how many elements to compute at once. A convolution hides latency with more."""
        counts = (CHAINS, CHAINS // 2) if self.reduces_across else ()
        return next((x * self.lanes for x in counts if depth % (x * self.lanes) == 0), self.lanes)

    def reader(self, bindings: Bindings, batch: Index, row: Index) -> Callable[[Run], ir.Value]:
        """Emits the work for a whole row, and returns a function that emits its f32 elements."""
        *outer, depth = self.levels
        point = Point(
            bindings, self.expressions.builder.sizes, readers={frozenset(): self.expressions}
        )
        emitter, of = NestEmitter(self.lanes), ir.F32Type.get()
        for level, index in zip(outer, (batch, row), strict=True):
            point = emitter.compute(point.at(level.loop, index), level.steps)

        def compute(here: Point) -> list[ir.Value]:
            here = emitter.compute(here, depth.steps)
            return [vectors.to_f32(here.spread(here.value(self.element)))]

        def read(run: Run) -> ir.Value:
            types = [vectors.vector_of(run.width, of)]
            return emitter.specialized(point.at(depth.loop, run), depth, compute, types)[0]

        return read
