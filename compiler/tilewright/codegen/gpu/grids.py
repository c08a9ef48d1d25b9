"""A launch with a workgroup for each block of a batch of matrices. M chooses the block size."""

from collections.abc import Callable, Sequence

from tilewright.codegen.common import partition
from tilewright.codegen.gpu.workgroups import current_workgroup, unravel
from tilewright.mlir.emit import Index
from tilewright.schedule.gpu_variants import GpuSchedule, GpuVariant

# Blocks of rows in a band: about the square root of the number of workgroups that a GPU runs at a
# time.
_BAND = 16


def count_blocks(schedule: GpuSchedule, sizes: Sequence[Index]) -> Index:
    """The sizes are the batch, the rows and the columns."""
    return partition.by_variant(schedule, sizes[1], lambda variant: [_count(variant, sizes)])[0]


def for_each_block(
    schedule: GpuSchedule,
    sizes: Sequence[Index],
    order: Callable[[Index, Index, Index, Index], Sequence[Index]],
    emit_tile: Callable[[GpuVariant, Index, Index, Index], None],
) -> None:
    """`emit_tile` gets the batch, and the first row and column.

    `order` gets a workgroup's number and the counts of blocks, and gives the workgroup's place
    among them.
    """
    batch, rows, columns = sizes

    def run(variant: GpuVariant) -> None:
        for workgroup in current_workgroup(_count(variant, sizes)):
            place = order(workgroup, batch, rows.ceildiv(variant.mc), columns.ceildiv(variant.nc))
            emit_tile(variant, place[0], place[1] * variant.mc, place[2] * variant.nc)

    partition.choose_variant(schedule, rows, run)


def in_bands(workgroup: Index, batch: Index, rows: Index, columns: Index) -> Sequence[Index]:
    """Workgroups that run at the same time form a nearly square patch, and share operands in L2."""
    if rows.static is not None and rows.static <= _BAND:
        matrix, column, row = unravel(workgroup, [batch, columns, rows])
        return matrix, row, column
    matrix, number = unravel(workgroup, [batch, rows * columns])
    top, within = number // (columns * _BAND) * _BAND, number % (columns * _BAND)
    is_even = rows.static is not None and rows.static % _BAND == 0
    height = Index(_BAND) if is_even else (rows - top).min(_BAND)
    return matrix, top + within % height, within // height


def last_rows_first(workgroup: Index, batch: Index, rows: Index, columns: Index) -> Sequence[Index]:
    """Under a causal mask the last rows have the most work, so the others fill in at the end."""
    row, matrix, column = unravel(workgroup, [rows, batch, columns])
    return matrix, rows - 1 - row, column


def _count(variant: GpuVariant, sizes: Sequence[Index]) -> Index:
    batch, rows, columns = sizes
    return batch * rows.ceildiv(variant.mc) * columns.ceildiv(variant.nc)
