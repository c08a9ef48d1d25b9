"""Computes the rows of a contraction's left-hand side, with the norm or convolution before it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tilewright.analysis.relayout import Relayout
from tilewright.codegen.common import vectors
from tilewright.codegen.common.bindings import Bindings
from tilewright.codegen.common.fusion_loops import plan_loops
from tilewright.codegen.common.matrix import Run
from tilewright.codegen.common.points import Loop
from tilewright.codegen.common.reducing import CHAINS, Reducer, fusion_origin
from tilewright.mlir import ir
from tilewright.mlir.emit import Index
from tilewright.mlir.structured import Operand


@dataclass(frozen=True)
class Prologue:
    value: ir.Value
    batch: Loop
    rows: Loop
    depth: Loop
    reducer: Reducer

    @staticmethod
    def of(source: Relayout, lanes: int) -> Prologue:
        *_, batch, rows, depth = map(tuple, [[], *source.groups])
        return Prologue(
            source.value, batch, rows, depth, Reducer(plan_loops([source.value]), lanes)
        )

    @property
    def reduces_across(self) -> bool:
        """Whether each element has a sum of its own, as in a depthwise convolution."""
        loops = self.reducer.loops
        return bool(loops.reductions) and not loops.inner

    def width(self, depth: int) -> int:
        """The elements to compute at a time.

        A convolution takes several vectors, to hide latency.
        """
        lanes = self.reducer.lanes
        counts = (CHAINS, CHAINS // 2) if self.reduces_across else ()
        return next((x * lanes for x in counts if depth % (x * lanes) == 0), lanes)

    def reader(self, bindings: Bindings, batch: Index, row: Index) -> Callable[[Run], ir.Value]:
        """Runs the row's reductions. The function then gives its elements, in f32."""
        origin = (
            fusion_origin(self.reducer.loops, bindings).at(self.batch, batch).at(self.rows, row)
        )
        operand = Operand(self.value, tuple(range(self.value.type.rank)))
        in_row = origin if self.reduces_across else self.reducer.reduced(origin)

        def read(run: Run) -> ir.Value:
            point = in_row.at(self.depth, run)
            point = self.reducer.reduced(point) if self.reduces_across else point
            return vectors.to_f32(point.vector(operand))

        return read
