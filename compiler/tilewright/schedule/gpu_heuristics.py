"""The default schedules on a GPU. Without matrix units, the register tile is a thread's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from tilewright.schedule import matrix_heuristics
from tilewright.schedule.gpu_variants import GpuSchedule, GpuVariant, OnMatrixUnits, Sliced, Tiled
from tilewright.schedule.matrix_heuristics import ProblemSizes
from tilewright.schedule.roles import THIN
from tilewright.schedule.schedules import PANEL, Schedule
from tilewright.targets import Gpu
from tilewright.targets.gpus import QUAD, THREADS
from tilewright.targets.matrix_units import MatrixUnit

# MR, NR, MC, NC and KC. At each KC, every thread copies one or two quads to shared memory. The
# smallest block needs only 64 threads, so four teams of them share out its K. A larger tile than
# these would leave no registers for a second workgroup, which works while the first is waiting.
_TILES = ((4, 4, 32, 32, 32), (4, 4, 64, 64, 16), (8, 4, 128, 64, 16))
_ATTENTION_SIDE = 64
# A block size is used once it gives this share of the cores a workgroup. From there on it beats
# blocks of half the size.
_BUSY = 0.7


def contraction_schedule(sizes: ProblemSizes, gpu: Gpu, units: Sequence[MatrixUnit]) -> GpuSchedule:
    """Schedules a contraction. A few rows use no matrix unit, as reading weights sets the pace."""
    rows, tiles = sizes.rows, tile_variants()
    if units:
        tiles = list(
            matrix_heuristics.contraction_variants(gpu, units, rows is not None, sizes.has_bytes)
        )
    counts = (1, THIN) if rows is None else (min(max(rows, 1), THIN),)
    variants = [*map(_few_rows_variant, counts), *_by_rows(tiles, sizes, gpu)]
    if rows is not None:
        variants = [Schedule(tuple(variants)).for_rows(rows)]
    elif gpu.is_software:
        variants = [variants[0], tiles[1]]
    return Schedule((*variants[:-1], replace(variants[-1], max_rows=None)))


def _few_rows_variant(rows: int) -> GpuVariant:
    return Sliced(rows, QUAD, rows, PANEL, THREADS, max_rows=rows)


def _by_rows(tiles: Sequence[GpuVariant], sizes: ProblemSizes, gpu: Gpu) -> Iterator[GpuVariant]:
    """Assigns row counts to the blocks. A larger one serves once it keeps most cores busy."""
    served, columns = THIN, sizes.columns
    for tile, larger in pairwise(tiles):
        if columns is not None and columns <= tile.nc and tile.nc < larger.nc:
            yield tile
            return
        # A dynamic number of columns is taken to be about that of a square problem.
        across = math.ceil(columns / larger.nc) if columns else math.isqrt(gpu.cores)
        down = math.ceil(gpu.cores * _BUSY / (across * (sizes.batch or 1)))
        if (limit := max(tile.mc, (down - 1) * larger.mc)) > served:
            yield replace(tile, max_rows=(served := limit))
    yield tiles[-1]


def tile_variants() -> list[GpuVariant]:
    """Lists the variants that use no matrix unit, by ascending size."""
    return [Tiled(*sizes, occupancy=2) for sizes in _TILES]


def share_registers(schedule: GpuSchedule, contractions: int) -> GpuSchedule:
    """Adapts a schedule to a kernel whose several contractions share the registers."""

    def shared(variant: GpuVariant) -> GpuVariant:
        if isinstance(variant, OnMatrixUnits):
            narrow = matrix_heuristics.for_contractions(variant, contractions)
            variant = narrow or replace(tile_variants()[0], max_rows=variant.max_rows)
        return variant if contractions == 1 else replace(variant, occupancy=1)

    return Schedule(tuple(map(shared, schedule.variants)))


def attention_schedule(
    queries: int | None,
    depth: int,
    width: int,
    is_plain: bool,
    gpu: Gpu,
    units: Sequence[MatrixUnit],
) -> GpuSchedule:
    """Schedules attention: `mc` queries and `nc` features to a workgroup, `kc` keys at a time."""
    quads = power_of_two(math.ceil(width / QUAD))
    one = Sliced(1, QUAD, 1, quads * QUAD, THREADS, 1)
    side, wide = _ATTENTION_SIDE, 1 if width <= _ATTENTION_SIDE else 2
    many: GpuVariant = Tiled(QUAD, wide * QUAD, side, wide * side, side)
    if units:
        many = matrix_heuristics.attention_variant(depth, width, is_plain, gpu, units[-1]) or many
    if queries is None:
        return Schedule((one, many))
    return Schedule((replace(one, max_rows=None) if queries == 1 else many,))


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
