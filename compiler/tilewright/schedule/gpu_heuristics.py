"""The default schedules on a GPU. A job is a workgroup, and the register tile is a thread's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from tilewright.schedule import matrix_heuristics
from tilewright.schedule.gpu_variants import GpuSchedule, GpuVariant, OnMatrixUnits, Sliced, Tiled
from tilewright.schedule.matrix_heuristics import Sizes
from tilewright.schedule.roles import THIN
from tilewright.schedule.schedules import PANEL, Schedule
from tilewright.targets import Gpu
from tilewright.targets.gpus import QUAD, THREADS
from tilewright.targets.matrix_units import MatrixUnit

# The side of a workgroup's tile, that of a thread's, and the depth that is staged at a time. Each
# depth gives every thread a quad or two to fetch. The smallest tile has 64 threads, so four teams
# share out its depth.
_TILES = ((32, 4, 32), (64, 4, 16), (128, 8, 16))
# A thread has 255 registers at most. Its sums may take this many.
_MAX_SUMS = 64
_ATTENTION_SIDE = 64
# With a job for this share of the cores, a tile beats one of half its size that has two for each.
_BUSY = 0.7


def product_schedule(sizes: Sizes, gpu: Gpu, units: Sequence[MatrixUnit]) -> GpuSchedule:
    """With a few rows, reading the weights sets the pace, and matrix units would gain nothing."""
    rows, tiles = sizes.rows, tile_paths()
    if units:
        tiles = list(matrix_heuristics.contraction_paths(gpu, units, rows is not None))
    counts = (1, THIN) if rows is None else (min(max(rows, 1), THIN),)
    paths = [*map(_few_rows_path, counts), *_by_rows(tiles, sizes, gpu)]
    if rows is not None:
        paths = [Schedule(tuple(paths)).for_rows(rows)]
    elif gpu.is_software:
        paths = [paths[0], tiles[1]]
    return Schedule((*paths[:-1], replace(paths[-1], max_rows=None)))


def _few_rows_path(rows: int) -> GpuVariant:
    return Sliced(rows, QUAD, rows, PANEL, THREADS, max_rows=rows)


def _by_rows(tiles: Sequence[GpuVariant], sizes: Sizes, gpu: Gpu) -> Iterator[GpuVariant]:
    """A larger tile loads less for each product, and serves once it gives most cores a job."""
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


def tile_paths() -> list[GpuVariant]:
    """Without matrix units, by ascending size."""
    return [Tiled(own, own, side, side, depth) for side, own, depth in _TILES]


def share_registers(schedule: GpuSchedule, products: int) -> GpuSchedule:
    """For a kernel with several products."""

    def shared(path: GpuVariant) -> GpuVariant:
        if isinstance(path, OnMatrixUnits):
            narrow = matrix_heuristics.for_products(path, products)
            return narrow or replace(tile_paths()[0], max_rows=path.max_rows)
        if products * path.mr * path.nr <= _MAX_SUMS or path.nr == QUAD:
            return path
        return replace(path, nr=path.nr // 2, nc=path.nc // 2)

    return Schedule(tuple(map(shared, schedule.paths)))


def attention_schedule(
    queries: int | None, depth: int, width: int, gpu: Gpu, units: Sequence[MatrixUnit]
) -> GpuSchedule:
    """A job has `mc` queries and `nc` of their features, and takes `kc` keys at a time."""
    quads = power_of_two(math.ceil(width / QUAD))
    one = Sliced(1, QUAD, 1, quads * QUAD, THREADS, 1)
    side, wide = _ATTENTION_SIDE, 1 if width <= _ATTENTION_SIDE else 2
    many: GpuVariant = Tiled(QUAD, wide * QUAD, side, wide * side, side)
    if units:
        many = matrix_heuristics.attention_path(depth, width, gpu, units[-1]) or many
    if queries is None:
        return Schedule((one, many))
    return Schedule((replace(one, max_rows=None) if queries == 1 else many,))


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
