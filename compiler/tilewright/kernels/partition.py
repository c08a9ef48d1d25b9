"""Divides a kernel's work into jobs, at run time and for the workers that the device really has.

The workgroup count is the number of parts along the columns, the rows and the batch. A job finds
its share from that count alone, so the host and the kernel cannot disagree.
"""

import sys
from collections.abc import Callable, Sequence

from tilewright.kernels.blocks import Span
from tilewright.mlir import emit, hal
from tilewright.mlir.emit import Index
from tilewright.tiling.schedule import JOBS_PER_WORKER, Access, Path, Schedule

# An IREE worker claims eight workgroups at a time, which would leave the others idle at the end.
# So only every eighth workgroup is a job, and the rest return at once.
_SPACING = 8
# A block of the right-hand side that this many tiles of rows use has repaid its trip to L2.
_TILES_PER_BLOCK = 8
# Beyond this, a job loops over several small matrices. IREE counts workgroups along z in 16 bits.
_BATCH_JOBS_PER_WORKER = 64
_MAX_BATCH_JOBS = 0xFFFF


def count_shares(
    sizes: Sequence[Index], tiles: Sequence[int], workers: Index, worthwhile: Index
) -> list[Index]:
    """Splits the batch first and the columns last, into no more jobs than are worthwhile."""
    wanted = emit.select(workers <= 1, 1, (workers * JOBS_PER_WORKER).min(worthwhile).max(1))
    # A multiple of the workers, so that they finish together.
    wanted = emit.select(wanted < workers, wanted, wanted - wanted % workers).min(_MAX_BATCH_JOBS)
    counts = []
    for size, tile in zip(sizes, tiles, strict=True):
        counts.append(size.ceildiv(tile).min(wanted))
        wanted = wanted.ceildiv(counts[-1].max(1))
    along_batch, along_rows, along_columns = counts
    return [along_columns * _SPACING, along_rows, along_batch]


def count_blocks(schedule: Schedule, sizes: Sequence[Index], workers: Index) -> list[Index]:
    """For a contraction, whose jobs must also fit its schedule's blocks."""
    batch, rows, columns = sizes

    def of_path(field: Callable[[Path], int]) -> Index:
        *bounded, last = schedule.paths
        chosen = Index(field(last))
        for path in reversed(bounded):
            chosen = emit.select(rows <= (path.max_rows or 0), field(path), chosen)
        return chosen

    def split(parts: Index, limit: Index, others: Index, jobs: Index) -> Index:
        """Enough parts to make up `jobs` with the `others`, if the limit allows."""
        return parts.max(jobs.ceildiv((along_batch * others).max(1))).min(limit)

    wanted = emit.select(workers <= 1, 1, workers * of_path(lambda path: path.jobs_per_worker))
    along_batch = batch.min(workers * _BATCH_JOBS_PER_WORKER).min(_MAX_BATCH_JOBS)
    along_m = rows.ceildiv(of_path(lambda path: path.mc))
    along_n = columns.ceildiv(of_path(lambda path: path.nc))
    # Too few blocks are split further where that is free, and then, since each split has an
    # operand read again, only until there are half the wanted jobs.
    along_m = split(along_m, rows.ceildiv(of_path(_least_cheap_rows)), along_n, wanted)
    half = wanted.ceildiv(2)
    along_n = split(along_n, columns.ceildiv(of_path(lambda path: path.nr)), along_m, half)
    along_m = split(along_m, rows.ceildiv(of_path(lambda path: path.mr)), along_n, half)
    return [along_n * _SPACING, along_m, along_batch]


def _least_cheap_rows(path: Path) -> int:
    """Each part along M stages the right-hand side again, or streams all of it."""
    is_costly = path.rhs is Access.STAGED or path.lhs is Access.RESIDENT
    return path.mc if is_costly else min(path.mc, _TILES_PER_BLOCK * path.mr)


def choose_path(schedule: Schedule, rows: Index, run: Callable[[Path], None]) -> None:
    """Emits every path, of which a job takes the first that fits."""
    by_limit = {path.max_rows or sys.maxsize: path for path in schedule.paths}
    emit.specialize(rows, list(by_limit), lambda limit: run(by_limit[limit]))


def is_job() -> emit.Condition:
    return (Index(hal.interface_workgroup_id(0)) % _SPACING).equals(0)


def current_job(sizes: Sequence[Index], tiles: Sequence[int]) -> list[Span]:
    """Its part of the batch, the rows and the columns: whole tiles, shared out evenly."""

    def share(axis: int, extent: Index, tile: int, spacing: int) -> Span:
        count = extent.ceildiv(tile)
        if count.static == 1:
            return Span(Index(0), extent)
        part = Index(hal.interface_workgroup_id(axis)) // spacing
        parts = Index(hal.interface_workgroup_count(axis)) // spacing
        start, end = (each * count // parts * tile for each in (part, part + 1))
        return Span(start, end.min(extent) - start)

    return list(map(share, (2, 1, 0), sizes, tiles, (1, 1, _SPACING)))
