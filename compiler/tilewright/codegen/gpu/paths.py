"""A launch whose jobs are blocks of a batch of matrices, in sizes that the row count chooses."""

from collections.abc import Callable, Sequence

from tilewright.codegen.common import partition
from tilewright.codegen.gpu.workgroups import current_job, unravel
from tilewright.mlir.emit import Index
from tilewright.schedule.gpu_variants import (
    GpuSchedule,
    GpuVariant,
)

# Blocks of rows in a band: about the square root of the number of jobs that a GPU runs at a time.
_BAND = 16


def count_blocks(schedule: GpuSchedule, sizes: Sequence[Index]) -> Index:
    """The sizes are the batch, the rows and the columns."""
    return partition.by_path(schedule, sizes[1], lambda path: [_count(path, sizes)])[0]


def for_each_block(
    schedule: GpuSchedule,
    sizes: Sequence[Index],
    order: Callable[[Index, Index, Index, Index], Sequence[Index]],
    emit_job: Callable[[GpuVariant, Index, Index, Index], None],
) -> None:
    """`emit_job` gets the batch, and the first row and column.

    `order` gets a job's number and the counts of blocks, and gives the job's place among them.
    """
    batch, rows, columns = sizes

    def run(path: GpuVariant) -> None:
        for job in current_job(_count(path, sizes)):
            place = order(job, batch, rows.ceildiv(path.mc), columns.ceildiv(path.nc))
            emit_job(path, place[0], place[1] * path.mc, place[2] * path.nc)

    partition.choose_path(schedule, rows, run)


def in_bands(job: Index, batch: Index, rows: Index, columns: Index) -> Sequence[Index]:
    """The jobs that run at the same time make up a squarish patch, and share operands in L2."""
    if rows.static is not None and rows.static <= _BAND:
        matrix, column, row = unravel(job, [batch, columns, rows])
        return matrix, row, column
    matrix, number = unravel(job, [batch, rows * columns])
    top, within = number // (columns * _BAND) * _BAND, number % (columns * _BAND)
    is_even = rows.static is not None and rows.static % _BAND == 0
    height = Index(_BAND) if is_even else (rows - top).min(_BAND)
    return matrix, top + within % height, within // height


def last_rows_first(job: Index, batch: Index, rows: Index, columns: Index) -> Sequence[Index]:
    """Under a causal mask those have the most work, which the short jobs then even out."""
    row, matrix, column = unravel(job, [rows, batch, columns])
    return matrix, rows - 1 - row, column


def _count(path: GpuVariant, sizes: Sequence[Index]) -> Index:
    batch, rows, columns = sizes
    return batch * rows.ceildiv(path.mc) * columns.ceildiv(path.nc)
