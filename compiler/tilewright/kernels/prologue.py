"""Computes the rows of a product's left-hand side, with the norm that may be part of its kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tilewright.kernels import vectors
from tilewright.kernels.bindings import Bindings
from tilewright.kernels.matrix import Run
from tilewright.kernels.points import Loop
from tilewright.kernels.reducing import Reducer, sweep_origin
from tilewright.kernels.sweep_loops import plan_loops
from tilewright.mlir import ir
from tilewright.mlir.emit import Index
from tilewright.mlir.structured import Operand
from tilewright.tiling.relayout import Relayout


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

    def reader(self, bindings: Bindings, batch: Index, row: Index) -> Callable[[Run], ir.Value]:
        """Runs the row's reductions. The function then gives its elements, in f32."""
        origin = sweep_origin(self.reducer.loops, bindings).at(self.batch, batch).at(self.rows, row)
        point = self.reducer.reduced(origin)
        operand = Operand(self.value, tuple(range(self.value.type.rank)))
        return lambda run: vectors.to_f32(point.at(self.depth, run).vector(operand))
