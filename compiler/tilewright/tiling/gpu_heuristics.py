"""The default schedules on a GPU. A job is a workgroup, and the register tile is a thread's."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from tilewright.targets import Gpu
from tilewright.targets.gpus import QUAD, THREADS
from tilewright.tiling.roles import THIN
from tilewright.tiling.schedule import PANEL, Access, Form, Path, Schedule

# The side of a workgroup's tile, that of a thread's, and the depth that is staged at a time. Each
# depth gives every thread a quad or two to fetch. The smallest tile has 64 threads, so four teams
# share out its depth.
_TILES = ((32, 4, 32), (64, 4, 16), (128, 8, 16))
# A thread has 255 registers at most. Its sums may take this many.
_MAX_SUMS = 64
_ATTENTION_SIDE = 64


def product_schedule(
    batch: int | None, rows: int | None, columns: int | None, gpu: Gpu
) -> Schedule:
    counts = (1, THIN) if rows is None else (min(max(rows, 1), THIN),)
    paths = [*map(_few_rows_path, counts), *_tile_paths(batch or 1, columns, gpu)]
    if rows is not None:
        paths = [next(x for x in paths if x.max_rows is None or rows <= x.max_rows)]
    elif gpu.is_software:
        paths = [paths[0], _tile_path(*_TILES[1])]
    return Schedule((*paths[:-1], replace(paths[-1], max_rows=None)))


def _few_rows_path(rows: int) -> Path:
    in_place = Access.IN_PLACE
    return Path(Form.SLICED, in_place, in_place, rows, QUAD, rows, PANEL, THREADS, max_rows=rows)


def _tile_paths(batch: int, columns: int | None, gpu: Gpu) -> Iterator[Path]:
    """A larger tile loads less for each product, and serves once it gives every core a job."""
    for tile, (larger, _, _) in pairwise(_TILES):
        if columns is not None and columns <= tile[0]:
            yield _tile_path(*tile)
            return
        # A dynamic number of columns is taken to be about that of a square problem.
        across = math.ceil(columns / larger) if columns else math.isqrt(gpu.cores)
        limit = (math.ceil(gpu.cores / (across * batch)) - 1) * larger
        yield replace(_tile_path(*tile), max_rows=max(tile[0], limit))
    yield _tile_path(*_TILES[-1])


def _tile_path(side: int, own: int, depth: int) -> Path:
    return Path(Form.OUTER, Access.STAGED, Access.STAGED, own, own, side, side, depth)


def share_registers(schedule: Schedule, products: int) -> Schedule:
    """For a kernel with several products."""

    def shared(path: Path) -> Path:
        if products * path.mr * path.nr <= _MAX_SUMS or path.nr == QUAD:
            return path
        return replace(path, nr=path.nr // 2, nc=path.nc // 2)

    return Schedule(tuple(map(shared, schedule.paths)))


def attention_schedule(queries: int | None, width: int) -> Schedule:
    """A job has `mc` queries and `nc` of their features, and takes `kc` keys at a time."""
    quads = power_of_two(math.ceil(width / QUAD))
    one = Path(Form.SLICED, Access.IN_PLACE, Access.IN_PLACE, 1, QUAD, 1, quads * QUAD, THREADS, 1)
    side, wide = _ATTENTION_SIDE, 1 if width <= _ATTENTION_SIDE else 2
    many = Path(
        Form.OUTER, Access.STAGED, Access.STAGED, QUAD, wide * QUAD, side, wide * side, side
    )
    if queries is None:
        return Schedule((one, many))
    return Schedule((replace(one, max_rows=None) if queries == 1 else many,))


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
