"""Applies the elementwise operations after a contraction or attention, and stores the results."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from tilewright.analysis.fusions import follow
from tilewright.codegen.common import vectors
from tilewright.codegen.common.blocks import Span
from tilewright.codegen.common.matrix import L2, Matrix, Row, Run, runs
from tilewright.codegen.common.points import Point
from tilewright.loops.chains import stage_results
from tilewright.loops.coordinates import Loop, subscript_of
from tilewright.mlir import emit, ir, ops, tags, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import shape_of
from tilewright.mlir.structured import Axes, Operand, as_elementwise
from tilewright.patterns.views import Strides, argument_of, view_of
from tilewright.targets.table import CACHE_LINE, LINE_OF_F32

# A chain of this many dependent operations, at about four cycles each, is longer than a core's
# out-of-order window.
_LONG_CHAIN = 12


@dataclass(frozen=True)
class Epilogue:
    results: dict[ir.Value, Axes]
    rows: Loop
    columns: Loop
    is_long: bool = False
    """Whether a vector's chain of operations is so long that two should be interleaved."""
    residuals: tuple[Operand, ...] = ()
    """The arguments that are as large as the results, such as a residual connection."""

    @staticmethod
    def of(
        function: ir.Operation, acc: Mapping[ir.Value, Axes], rows: Loop, columns: Loop
    ) -> Epilogue:
        known, residuals = dict(acc), list[Operand]()
        own = [x for x in stage_results(function)[0] if tags.SHOWN not in x.owner.attributes]
        for op in filter(None, map(as_elementwise, ops.operations(ops.body(function)))):
            if all(each in known for each in own):  # the rest belongs to later stages of a chain
                break
            if (axes := follow(op, known)) is not None:
                known[op.op.result] = axes
                labels = dict(zip(op.init.axes, axes, strict=True))
                residuals += (
                    Operand(each.value, tuple(map(labels.get, each.axes)))
                    for each in op.inputs
                    if {*each.moving} == {*op.init.moving} and argument_of(view_of(each.value).base)
                )
        length = sum(len(ops.walk(x.owner)) - 1 for x in known if x not in acc)
        results = {each: known[each] for each in own}
        return Epilogue(results, rows, columns, length >= _LONG_CHAIN, tuple(residuals))

    def store(self, point: Point) -> None:
        for result, axes in self.results.items():
            point.store(result, axes)

    def width(self, point: Point, lanes: int, tile_columns: int) -> int:
        """Returns the number of columns to finish at a time.

        That is several vectors if their chains should be interleaved, or if they narrow into one.
        """
        narrowest = min(tensors.byte_width(tensors.element_type(each)) for each in self.results)
        wanted = max(1 + self.is_long, 4 // narrowest)
        even = math.gcd(point.extent(self.columns).factor, tile_columns, wanted * lanes)
        return max(lanes, even)

    def fetch(self, point: Point, rows: Span, columns: Span) -> None:
        """Prefetches the cache lines that a tile will write, while it is still being multiplied."""
        point = replace(point, lanes=self.columns)
        for row in emit.loop(rows.start, rows.end):
            for line in self._result_rows(point.at(self.rows, row)):
                for column in emit.loop(columns.start, columns.end, _line(line)):
                    line.claim(Run(column, 1))

    def finish(
        self, point: Point, acc: Mapping[ir.Value, Matrix], rows: Span, columns: Span, lanes: int
    ) -> None:
        """Applies the epilogue to a tile, in rolled loops so that the code does not grow."""
        for row in emit.loop(0, rows.length):
            in_row = point.at(self.rows, rows.start + row)
            for run in self._runs(point, columns, lanes):
                self._finish_run(in_row, acc, row, run, columns)

    def finish_strips(
        self,
        point: Point,
        acc: Mapping[ir.Value, Matrix],
        rows: Span,
        columns: Span,
        lanes: int,
        next_tile: tuple[Index, Index],
        row_at: Callable[[Index], tuple[Index, emit.Condition]],
    ) -> None:
        """Finishes a high tile column by column, so that what rows share stays in registers.

        Each row prefetches the same row of the tile that starts at the row and column `next_tile`.
        """
        for run in self._runs(point, columns, lanes):
            for row in emit.loop(0, rows.length):
                later = replace(point, lanes=self.columns).at(
                    self.rows, row_at(next_tile[0] + row)[0]
                )
                self._fetch_run(later, Run(next_tile[1] + run.start, lanes))
                own, exists = row_at(rows.start + row)
                for _ in emit.when(exists):
                    self._finish_run(point.at(self.rows, own), acc, row, run, columns)

    def _runs(self, point: Point, columns: Span, lanes: int) -> Iterator[Run]:
        return runs(Index(0), columns.length, lanes, point.extent(self.columns).factor % lanes != 0)

    def _finish_run(
        self, point: Point, acc: Mapping[ir.Value, Matrix], row: Index, run: Run, columns: Span
    ) -> None:
        loaded = {x: tile.row(row).load(Run(run.start, run.width)) for x, tile in acc.items()}
        totals = {x: vectors.recast(loaded[x], x.type.element_type) for x in loaded}
        run = replace(run, start=columns.start + run.start)
        self.store(point.at(self.columns, run).knowing(totals))

    def _fetch_run(self, point: Point, run: Run) -> None:
        for line in self._result_rows(point):
            for skip in range(0, run.width, _line(line)):
                line.claim(replace(run, skip=skip))
        for each in self.residuals:
            view = view_of(each.value)
            line = point.row(
                point.bindings.buffer(view.base), view.address, subscript_of(each.axes)
            )
            for skip in range(0, run.width * line.is_contiguous(run.width), _line(line)):
                line.prefetch(replace(run, skip=skip), level=L2)

    def _result_rows(self, point: Point) -> Iterator[Row]:
        """Lists the results' rows at the point that are contiguous and not in the scratch."""
        for result, axes in (x for x in self.results.items() if x[0] not in point.staged):
            buffer, strides = point.bindings.buffer(result), Strides.dense(shape_of(result))
            if (row := point.row(buffer, strides, subscript_of(axes))).is_contiguous(LINE_OF_F32):
                yield row


def _line(row: Row) -> int:
    return CACHE_LINE // tensors.byte_width(row.buffer.type.element_type)
