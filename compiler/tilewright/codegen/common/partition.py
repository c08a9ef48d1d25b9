"""Divides a kernel's work into jobs, at run time and for the workers that the device really has.

The workgroup count is the number of parts along the columns, the rows and the batch. A job finds
its share from that count alone, so the host and the kernel cannot disagree.
"""

import sys
from collections.abc import Callable, Sequence

from tilewright.codegen.common.blocks import Span
from tilewright.mlir import emit, hal
from tilewright.mlir.emit import Index
from tilewright.schedule.cpu_variants import Access, CpuSchedule, CpuVariant, PackedOnce
from tilewright.schedule.schedules import AnyVariant, Schedule

# An IREE worker claims eight workgroups at a time, which would leave the others idle at the end.
# So only every eighth workgroup is a job, and the rest return at once.
SPACING = 8
# A block of the right-hand side that this many tiles of rows use has repaid its trip to L2.
_TILES_PER_BLOCK = 8
# Multiplying this many rows by a weight takes several times as long as fetching it. Codes
# are smaller than floats, and their rows cost more to compute again.
_LEAST_FLOAT_ROWS, _LEAST_INTEGER_ROWS = 64, 32
# Beyond this, a job loops over several small matrices. IREE counts workgroups along z in 16 bits.
_BATCH_JOBS_PER_WORKER = 64
_MAX_BATCH_JOBS = 0xFFFF


def count_shares(
    sizes: Sequence[Index],
    tiles: Sequence[int],
    workers: Index,
    worthwhile: Index,
    jobs_per_worker: int,
) -> list[Index]:
    """Splits the batch first and the columns last, into no more jobs than are worthwhile."""
    wanted = emit.select(workers <= 1, 1, (workers * jobs_per_worker).min(worthwhile).max(1))
    # A multiple of the workers, so that they finish together.
    wanted = emit.select(wanted < workers, wanted, wanted - wanted % workers).min(_MAX_BATCH_JOBS)
    counts = []
    for size, tile in zip(sizes, tiles, strict=True):
        counts.append(size.ceildiv(tile).min(wanted))
        wanted = wanted.ceildiv(counts[-1].max(1))
    along_batch, along_rows, along_columns = counts
    return [along_columns * SPACING, along_rows, along_batch]


def count_blocks(schedule: CpuSchedule, sizes: Sequence[Index], workers: Index) -> list[Index]:
    """For a contraction, whose jobs must also fit its schedule's blocks."""
    batch, rows, columns = sizes
    along_batch = batch.min(workers * _BATCH_JOBS_PER_WORKER).min(_MAX_BATCH_JOBS)

    def count(path: CpuVariant) -> list[Index]:
        jobs = emit.select(workers <= 1, 1, workers * path.jobs_per_worker)
        wanted = jobs.ceildiv(along_batch.max(1))
        if path.takes_rows_in_turn:
            along_m = rows.ceildiv(path.mc).min(wanted)
            return [along_m, _split(Index(1), columns.ceildiv(path.nr), along_m, workers)]
        if isinstance(path, PackedOnce):
            return _count_resident(path, rows, columns, wanted, workers)
        return _count_blocks(path, rows, columns, wanted)

    counts = by_path(schedule, rows, count)
    return [counts[1] * SPACING, counts[0], along_batch]


def _count_blocks(path: CpuVariant, rows: Index, columns: Index, wanted: Index) -> list[Index]:
    """Too few blocks are split further where that is free.

    Any other split has an operand read again, and is made only until there are half the jobs.
    """
    along_m, along_n, half = rows.ceildiv(path.mc), columns.ceildiv(path.nc), wanted.ceildiv(2)
    along_m = _split(along_m, rows.ceildiv(_least_cheap_rows(path)), along_n, wanted)
    along_n = _split(along_n, columns.ceildiv(path.nr), along_m, half)
    return [_split(along_m, rows.ceildiv(path.mr), along_n, half), along_n]


def _count_resident(
    path: PackedOnce, rows: Index, columns: Index, wanted: Index, workers: Index
) -> list[Index]:
    """Each part along M streams all the weights, and each part along N computes its rows again."""

    def even(parts: Index, limit: Index) -> Index:
        """So that the workers finish together."""
        return emit.select(parts <= workers, parts, (parts.ceildiv(workers) * workers).min(limit))

    least = _LEAST_FLOAT_ROWS if path.row_type == "f32" else _LEAST_INTEGER_ROWS
    along_m = even(rows.ceildiv(path.mc).max((rows // least).min(wanted)), rows.ceildiv(path.mr))
    tiles = columns.ceildiv(path.nr)
    return [along_m, even(_split(columns.ceildiv(path.nc), tiles, along_m, wanted), tiles)]


def _split(parts: Index, limit: Index, others: Index, jobs: Index) -> Index:
    """Enough parts to make up `jobs` with the `others`, if the limit allows."""
    return parts.max(jobs.ceildiv(others.max(1))).min(limit)


def _least_cheap_rows(path: CpuVariant) -> int:
    """Each part along M stages the right-hand side again, if the path stages it."""
    return (
        path.mc if path.rhs is Access.PACKED_PER_BLOCK else min(path.mc, _TILES_PER_BLOCK * path.mr)
    )


def by_path(
    schedule: Schedule[AnyVariant], rows: Index, compute: Callable[[AnyVariant], list[Index]]
) -> list[Index]:
    """What `compute` gives for the path that serves so many rows."""
    *bounded, last = schedule.paths
    chosen = compute(last)
    for path in reversed(bounded):
        fits = rows <= (path.max_rows or 0)
        chosen = [emit.select(fits, a, b) for a, b in zip(compute(path), chosen, strict=True)]
    return chosen


def choose_path(
    schedule: Schedule[AnyVariant], rows: Index, run: Callable[[AnyVariant], None]
) -> None:
    """Emits every path, of which a job takes the first that fits."""
    by_limit = {path.max_rows or sys.maxsize: path for path in schedule.paths}
    emit.specialize(rows, list(by_limit), lambda limit: run(by_limit[limit]))


def is_job() -> emit.Condition:
    return (Index(hal.interface_workgroup_id(0)) % SPACING).equals(0)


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

    return list(map(share, (2, 1, 0), sizes, tiles, (1, 1, SPACING)))
