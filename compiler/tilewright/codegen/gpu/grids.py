"""A launch with a workgroup for each block of a batch of matrices. M chooses the block size."""

from collections.abc import Callable, Sequence

from tilewright.codegen.common import partition
from tilewright.codegen.gpu.workgroups import current_workgroup, unravel
from tilewright.mlir.emit import Index
from tilewright.schedule.gpu_variants import GpuSchedule, GpuVariant

# The blocks of rows in a band: about the square root of the workgroups that run at a time.
_BAND = 16


def count_blocks(schedule: GpuSchedule, sizes: Sequence[Index]) -> Index:
    """Counts the workgroups, given the sizes of the batch, the rows and the columns."""
    return partition.by_variant(schedule, sizes[1], lambda variant: [_count(variant, sizes)])[0]


def for_each_block(
    schedule: GpuSchedule,
    sizes: Sequence[Index],
    order: Callable[[Index, Index, Index, Index], Sequence[Index]],
    emit_tile: Callable[[GpuVariant, Index, Index, Index], None],
) -> None:
    """Calls `emit_tile` with the variant, batch, first row and first column of this workgroup.

    `order` maps a workgroup's number and the counts of blocks to the coordinates of its block.
    """
    batch, rows, columns = sizes

    def run(variant: GpuVariant) -> None:
        for workgroup in current_workgroup(_count(variant, sizes)):
            block = order(workgroup, batch, rows.ceildiv(variant.mc), columns.ceildiv(variant.nc))
            emit_tile(variant, block[0], block[1] * variant.mc, block[2] * variant.nc)

    partition.choose_variant(schedule, rows, run)


def in_bands(workgroup: Index, batch: Index, rows: Index, columns: Index) -> Sequence[Index]:
    """Orders blocks so that concurrent workgroups form a near square, and share operands in L2."""
    if rows.static is not None and rows.static <= _BAND:
        matrix, column, row = unravel(workgroup, [batch, columns, rows])
        return matrix, row, column
    matrix, number = unravel(workgroup, [batch, rows * columns])
    top, within = number // (columns * _BAND) * _BAND, number % (columns * _BAND)
    is_even = rows.static is not None and rows.static % _BAND == 0
    height = Index(_BAND) if is_even else (rows - top).min(_BAND)
    return matrix, top + within % height, within // height


def last_rows_first(workgroup: Index, batch: Index, rows: Index, columns: Index) -> Sequence[Index]:
    """Orders blocks so that the last rows, which have most work under a causal mask, go first."""
    row, matrix, column = unravel(workgroup, [rows, batch, columns])
    return matrix, rows - 1 - row, column


def _count(variant: GpuVariant, sizes: Sequence[Index]) -> Index:
    batch, rows, columns = sizes
    return batch * rows.ceildiv(variant.mc) * columns.ceildiv(variant.nc)
