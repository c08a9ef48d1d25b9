"""Applies the elementwise operations after a contraction or attention, and stores the results."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilewright.analysis.fusions import follow
from tilewright.codegen.common import vectors
from tilewright.codegen.common.blocks import Span
from tilewright.codegen.common.matrix import Matrix, Run, runs
from tilewright.codegen.common.points import Loop, Point, place_of
from tilewright.mlir import emit, ir, ops
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import shape_of
from tilewright.mlir.structured import Axes, as_elementwise
from tilewright.mlir.views import Strides
from tilewright.targets.table import LINE_OF_F32

# A chain of this many dependent operations, at about four cycles each, is longer than a core's
# out-of-order window.
_LONG_CHAIN = 12


@dataclass(frozen=True)
class Epilogue:
    results: dict[ir.Value, Axes]
    rows: Loop
    columns: Loop
    is_long: bool = False
    """Whether one vector's chain of operations is too long to overlap the next one's by itself."""

    @staticmethod
    def of(
        function: ir.Operation, acc: Mapping[ir.Value, Axes], rows: Loop, columns: Loop
    ) -> Epilogue:
        known, body = dict(acc), ops.body(function)
        for op in filter(None, map(as_elementwise, ops.operations(body))):
            if (axes := follow(op, known)) is not None:
                known[op.op.result] = axes
        length = sum(len(ops.walk(x.owner)) - 1 for x in known if x not in acc)
        results = {x: known[x] for x in ops.returned(function)}
        return Epilogue(results, rows, columns, length >= _LONG_CHAIN)

    def store(self, point: Point) -> None:
        for result, axes in self.results.items():
            point.store(result, axes)

    def width(self, point: Point, lanes: int, tile_columns: int) -> int:
        """The columns to finish at a time: two vectors, if their chains should be interleaved."""
        are_pairs = math.gcd(point.extent(self.columns).factor, tile_columns) % (2 * lanes) == 0
        return 2 * lanes if self.is_long and are_pairs else lanes

    def fetch(self, point: Point, rows: Span, columns: Span) -> None:
        """Prefetches the cache lines that a tile will write, while it is still being multiplied."""
        point = replace(point, lanes=self.columns)
        for row in emit.loop(rows.start, rows.end):
            for result, axes in self.results.items():
                buffer, strides = point.bindings.buffer(result), Strides.dense(shape_of(result))
                line = point.at(self.rows, row).row(buffer, strides, place_of(axes))
                if line.is_contiguous(LINE_OF_F32):
                    for column in emit.loop(columns.start, columns.end, LINE_OF_F32):
                        line.prefetch(Run(column, 1))

    def finish(
        self, point: Point, acc: Mapping[ir.Value, Matrix], rows: Span, columns: Span, lanes: int
    ) -> None:
        """For a tile. The loops stay rolled, so that the code does not grow with the tile."""
        is_ragged = point.extent(self.columns).factor % lanes != 0
        for row in emit.loop(0, rows.length):
            in_row = point.at(self.rows, rows.start + row)
            for run in runs(Index(0), columns.length, lanes, is_ragged):
                loaded = {x: tile.row(row).load(Run(run.start, lanes)) for x, tile in acc.items()}
                totals = {x: vectors.recast(loaded[x], x.type.element_type) for x in loaded}
                run = replace(run, start=columns.start + run.start)
                self.store(in_row.at(self.columns, run).knowing(totals))
