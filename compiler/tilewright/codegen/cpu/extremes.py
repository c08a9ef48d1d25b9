"""Looks for the extreme elements that keep attention from skipping its masked keys."""

from collections.abc import Callable

import numpy as np

from tilewright.analysis.masked_keys import EXTREME, exposed_operands, guard_of
from tilewright.codegen.common import vectors
from tilewright.codegen.common.blocks import Span
from tilewright.codegen.common.matrix import Matrix, Run
from tilewright.codegen.common.points import Point
from tilewright.codegen.common.visibility import is_extreme
from tilewright.codegen.cpu.computed_rows import matrix_of
from tilewright.loops.coordinates import Loop
from tilewright.mlir import arith, emit, ir, math
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import integer
from tilewright.patterns.attention import Attention

_EXTREME_BITS = int(np.float32(EXTREME).view(np.int32))

_Reader = Callable[[Run], ir.Value]
"""Loads a vector of f32 from one row."""


def has_extreme_keys(op: Attention, point: Point, lanes: int) -> emit.Condition:
    """Asks the guard if there is one, and else searches the exposed keys and values of one head."""
    if (guard := guard_of(op)) is not None:
        return is_extreme(point.evaluate(guard))
    keys = point.length(op.keys)
    found = (
        _search_matrix(matrix_of(point, each, op.keys, along), keys, point.length(along), lanes)
        for each, along in ((op.key, op.depth), (op.value, op.features))
        if each in exposed_operands(op)
    )
    return emit.any_of(*found)


def has_extreme_queries(
    op: Attention, point: Point, rows: Loop, queries: Span, lanes: int
) -> emit.Condition:
    def reader(row: Index) -> _Reader:
        here = point.at(rows, queries.start + row)
        return lambda run: vectors.to_f32(here.at(op.depth, run).vector(op.query))

    is_exposed = op.query in exposed_operands(op)
    return is_exposed and _search(reader, queries.length, point.length(op.depth), lanes)


def _search_matrix(matrix: Matrix, rows: Index, columns: Index, lanes: int) -> ir.Value:
    """Searches a matrix for an extreme element, along the axis that is contiguous in memory."""
    if not matrix.columns.is_contiguous(lanes):
        matrix, rows, columns = matrix.transposed, columns, rows
    return _search(lambda row: matrix.row(row).load_f32, rows, columns, lanes)


def _search(
    reader: Callable[[Index], _Reader], rows: Index, columns: Index, lanes: int
) -> ir.Value:
    """Compares magnitudes as integers, among which a NaN is the largest, at a vector a cycle."""
    is_ragged = (columns.static or 1) % lanes != 0

    def of_row(row: Index, so_far: list[ir.Value]) -> list[ir.Value]:
        load = reader(row)

        def of_run(start: Index, largest: list[ir.Value]) -> list[ir.Value]:
            values = load(Run(start, lanes, columns - start if is_ragged else None))
            return [arith.maxsi(largest[0], vectors.recast(math.absf(values), integer(32)))]

        return emit.accumulate(0, columns, lanes, so_far, of_run)

    (largest,) = emit.accumulate(0, rows, 1, [vectors.zeros(lanes, integer(32))], of_row)
    limit = vectors.constant(_EXTREME_BITS, largest)
    return vectors.any_lane(arith.cmpi(arith.CmpIPredicate.sge, largest, limit))
