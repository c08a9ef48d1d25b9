"""A launch whose jobs are blocks of a batch of matrices, in sizes that the row count chooses."""

from collections.abc import Callable, Sequence

from tilewright.kernels import partition
from tilewright.kernels.gpu.workgroups import current_job, unravel
from tilewright.mlir.emit import Index
from tilewright.tiling.schedule import Path, Schedule


def count_blocks(schedule: Schedule, sizes: Sequence[Index]) -> Index:
    """The sizes are the batch, the rows and the columns."""
    return partition.by_path(schedule, sizes[1], lambda path: [_count(path, sizes)])[0]


def for_each_block(
    schedule: Schedule,
    sizes: Sequence[Index],
    emit_job: Callable[[Path, Index, Index, Index], None],
) -> None:
    """`emit_job` gets the batch, and the first row and column.

    Rows run fastest, so the jobs that read the same weights run at the same time.
    """
    batch, rows, columns = sizes

    def run(path: Path) -> None:
        for job in current_job(_count(path, sizes)):
            place = unravel(job, [batch, columns.ceildiv(path.nc), rows.ceildiv(path.mc)])
            emit_job(path, place[0], place[2] * path.mc, place[1] * path.nc)

    partition.choose_path(schedule, rows, run)


def _count(path: Path, sizes: Sequence[Index]) -> Index:
    batch, rows, columns = sizes
    return batch * rows.ceildiv(path.mc) * columns.ceildiv(path.nc)
