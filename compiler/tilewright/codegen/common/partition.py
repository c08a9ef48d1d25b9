"""Divides a kernel's work into workgroups, at run time and for the workers that there are.

The workgroup count is the number of parts along the columns, the rows and the batch. A workgroup
finds its tile from that count alone, so the host and the kernel cannot disagree.
"""

import sys
from collections.abc import Callable, Iterator, Sequence

from tilewright.codegen.common.blocks import Span
from tilewright.mlir import emit, hal
from tilewright.mlir.emit import Index
from tilewright.schedule.cpu_variants import Access, CpuSchedule, CpuVariant, PackedOnce
from tilewright.schedule.schedules import AnyVariant, Schedule

# An IREE worker claims eight workgroups at a time, which would leave the others idle at the end. So
# only every eighth workgroup has a tile, and the rest return at once.
SPACING = 8
# With fewer elements than this, a workgroup takes no longer than handing it to a worker.
ELEMENTS_PER_WORKGROUP = 8192
_JOBS_PER_WORKER = 4
# Loading a block of the right-hand side into L2 is negligible once this many tiles of rows use it.
_TILES_PER_BLOCK = 8
# The fewest rows for a workgroup that packs them once. Multiplying them by a weight takes
# several times as long as loading it. Quantized weights are smaller, and load sooner.
_LEAST_FLOAT_ROWS, _LEAST_INTEGER_ROWS = 64, 32
# With a larger batch than this, a workgroup loops over several matrices. IREE counts the workgroups
# along z in 16 bits.
_BATCH_WORKGROUPS_PER_WORKER = 64
MAX_ALONG_Z = 0xFFFF


def count_shares(
    sizes: Sequence[Index],
    tiles: Sequence[int],
    workers: Index,
    worthwhile: Index,
    jobs_per_worker: int,
) -> list[Index]:
    """Splits the batch first and the columns last, into no more workgroups than are worthwhile."""
    wanted = emit.select(workers <= 1, 1, (workers * jobs_per_worker).min(worthwhile).max(1))
    # A multiple of the workers, so that they finish together.
    wanted = emit.select(wanted < workers, wanted, wanted - wanted % workers).min(MAX_ALONG_Z)
    counts = []
    for size, tile in zip(sizes, tiles, strict=True):
        counts.append(size.ceildiv(tile).min(wanted))
        wanted = wanted.ceildiv(counts[-1].max(1))
    along_batch, along_rows, along_columns = counts
    return [along_columns * SPACING, along_rows, along_batch]


def count_lines(sizes: Sequence[Index], tile: int, length: Index, workers: Index) -> list[Index]:
    """Counts the workgroups of a kernel that runs along one line for each row and column."""
    worthwhile = (sizes[0] * sizes[1] * length).ceildiv(ELEMENTS_PER_WORKGROUP)
    return count_shares([Index(1), *sizes], [1, 1, tile], workers, worthwhile, _JOBS_PER_WORKER)


def current_lines(sizes: Sequence[Index], tile: int) -> Iterator[tuple[Index, Span]]:
    """Loops over this workgroup's rows, each with its columns."""
    for _ in emit.when(has_work()):
        _, rows, columns = current_workgroup([Index(1), *sizes], [1, 1, tile])
        for row in emit.loop(rows.start, rows.end):
            yield row, columns


def count_blocks(schedule: CpuSchedule, sizes: Sequence[Index], workers: Index) -> list[Index]:
    """Counts the workgroups of a contraction, whose shares must fit its schedule's blocks."""
    batch, rows, columns = sizes
    along_batch = batch.min(workers * _BATCH_WORKGROUPS_PER_WORKER).min(MAX_ALONG_Z)

    def count(variant: CpuVariant) -> list[Index]:
        workgroups = emit.select(workers <= 1, 1, workers * variant.jobs_per_worker)
        wanted = workgroups.ceildiv(along_batch.max(1))
        if variant.takes_rows_in_turn:
            along_m = rows.ceildiv(variant.mc).min(wanted)
            return [along_m, _split(Index(1), columns.ceildiv(variant.nr), along_m, workers)]
        if isinstance(variant, PackedOnce):
            return _count_packed_once(variant, rows, columns, wanted, workers)
        return _count_blocks(variant, rows, columns, wanted)

    counts = by_variant(schedule, rows, count)
    return [counts[1] * SPACING, counts[0], along_batch]


def _count_blocks(variant: CpuVariant, rows: Index, columns: Index, wanted: Index) -> list[Index]:
    """Counts the parts along M and N: one for each block, or more to reach `wanted`.

    M is split first, as far as that costs nothing. Any further split makes workgroups read an
    operand again, so it stops at half of `wanted`.
    """
    along_m, along_n = rows.ceildiv(variant.mc), columns.ceildiv(variant.nc)
    # Each part along M packs the right-hand side again, if it is packed at all.
    is_packed, half = variant.rhs is Access.PACKED_PER_BLOCK, wanted.ceildiv(2)
    least = variant.mc if is_packed else min(variant.mc, _TILES_PER_BLOCK * variant.mr)
    along_m = _split(along_m, rows.ceildiv(least), along_n, wanted)
    along_n = _split(along_n, columns.ceildiv(variant.nr), along_m, half)
    return [_split(along_m, rows.ceildiv(variant.mr), along_n, half), along_n]


def _count_packed_once(
    variant: PackedOnce, rows: Index, columns: Index, wanted: Index, workers: Index
) -> list[Index]:
    """Counts the parts along M, which each read all weights, and N, which each redo the rows."""

    def even(parts: Index, limit: Index) -> Index:
        """Rounds up to a multiple of the workers, so that they finish together."""
        return emit.select(parts <= workers, parts, (parts.ceildiv(workers) * workers).min(limit))

    least = _LEAST_FLOAT_ROWS if variant.row_type == "f32" else _LEAST_INTEGER_ROWS
    parts = rows.ceildiv(variant.mc).max((rows // least).min(wanted))
    along_m = even(parts, rows.ceildiv(variant.mr))
    tiles = columns.ceildiv(variant.nr)
    return [along_m, even(_split(columns.ceildiv(variant.nc), tiles, along_m, wanted), tiles)]


def _split(parts: Index, limit: Index, others: Index, workgroups: Index) -> Index:
    """Raises `parts`, up to `limit`, until their product with `others` reaches `workgroups`."""
    return parts.max(workgroups.ceildiv(others.max(1))).min(limit)


def by_variant(
    schedule: Schedule[AnyVariant], rows: Index, compute: Callable[[AnyVariant], list[Index]]
) -> list[Index]:
    """Computes values for each variant, and selects those of the one that serves `rows`."""
    *bounded, last = schedule.variants
    chosen = compute(last)
    for variant in reversed(bounded):
        fits = rows <= (variant.max_rows or 0)
        chosen = [emit.select(fits, a, b) for a, b in zip(compute(variant), chosen, strict=True)]
    return chosen


def choose_variant(
    schedule: Schedule[AnyVariant], rows: Index, run: Callable[[AnyVariant], None]
) -> None:
    """Emits every variant, of which a workgroup takes the first that fits."""
    by_limit = {variant.max_rows or sys.maxsize: variant for variant in schedule.variants}
    emit.specialize(rows, list(by_limit), lambda limit: run(by_limit[limit]))


def has_work() -> emit.Condition:
    return (Index(hal.interface_workgroup_id(0)) % SPACING).equals(0)


def current_workgroup(sizes: Sequence[Index], tiles: Sequence[int]) -> list[Span]:
    """Returns this workgroup's part of the batch, rows and columns, in whole register tiles."""

    def share(axis: int, extent: Index, tile: int, spacing: int) -> Span:
        count = extent.ceildiv(tile)
        if count.static == 1:
            return Span(Index(0), extent)
        part = Index(hal.interface_workgroup_id(axis)) // spacing
        parts = Index(hal.interface_workgroup_count(axis)) // spacing
        start, end = (each * count // parts * tile for each in (part, part + 1))
        return Span(start, end.min(extent) - start)

    return list(map(share, (2, 1, 0), sizes, tiles, (1, 1, SPACING)))
