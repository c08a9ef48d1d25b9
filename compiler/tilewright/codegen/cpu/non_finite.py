"""Looks for a NaN or an infinity in a matrix, at about a cycle for each vector."""

from tilewright.codegen.common import vectors
from tilewright.codegen.common.matrix import Matrix, Run
from tilewright.mlir import arith, emit, ir, math
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import integer

_BITS_OF_INFINITY = 0x7F800000


def has_non_finite(matrix: Matrix, rows: Index, columns: Index, lanes: int) -> ir.Value:
    """Compares magnitudes as integers, among which a NaN is larger than infinity."""
    if not matrix.columns.is_contiguous(lanes):
        matrix, rows, columns = matrix.transposed, columns, rows
    is_ragged = (columns.static or 1) % lanes != 0

    def of_row(row: Index, so_far: list[ir.Value]) -> list[ir.Value]:
        reader = matrix.row(row)

        def of_run(start: Index, largest: list[ir.Value]) -> list[ir.Value]:
            values = reader.load_f32(Run(start, lanes, columns - start if is_ragged else None))
            return [arith.maxsi(largest[0], vectors.recast(math.absf(values), integer(32)))]

        return emit.accumulate(0, columns, lanes, so_far, of_run)

    (largest,) = emit.accumulate(0, rows, 1, [vectors.zeros(lanes, integer(32))], of_row)
    limit = vectors.constant(_BITS_OF_INFINITY, largest)
    return vectors.any_lane(arith.cmpi(arith.CmpIPredicate.sge, largest, limit))
