"""The default variant of a contraction on a CPU's matrix unit.

The unit multiplies faster than L2 delivers both operands, so each choice keeps one of them in L1.
"""

import math

from tilewright.schedule.cpu_variants import MATRIX_SIDE, Access, Fetch, OnMatrixUnit
from tilewright.schedule.schedules import PANEL
from tilewright.schedule.traits import Traits, fit
from tilewright.targets.microkernels import TILE_ROWS

# Weights of up to this many words stay in L2 while all the rows pass.
_SMALL_WEIGHTS = 64 << 10
# One block covers a K of up to this many words. A tile of its rows then takes a quarter MiB.
_DEEPEST = 2048
# MC, NC and KC where the accumulators of a block wait in the scratch, or the weights are packed.
_BLOCK = 128, 256, 512
# With this many rows, loading the weights from beyond L2 takes less time than multiplying them.
_MOST_ROWS = 256
# The last steps of K may be copied for all of a block's columns, into an eighth of the scratch.
_MOST_COLUMNS = 2048
# A padded image pays if at most this many positions are multiplied for each that is kept.
_MOST_GROWTH = 1.35
# With a K up to this the time goes to the epilogue, which is fastest on whole lines of bytes.
# Beyond it, a narrow tile has less to wait for before the first prefetch.
_SHALLOW = 128
_WORKGROUPS = {Fetch.NEXT_ROWS: 4, Fetch.NEXT_PANEL: 2, Fetch.NOTHING: 2}


def matrix_variant(traits: Traits, scratch_words: int) -> OnMatrixUnit:
    rows, columns, depth = traits.lhs.extent, traits.rhs.extent, traits.depth
    lhs, mc, nc, kc = _blocks(traits, scratch_words * 3 // 4)
    fetch = Fetch.NEXT_PANEL if traits.rhs.is_ready else Fetch.NOTHING
    is_small = columns and depth and depth <= kc and columns * depth <= _SMALL_WEIGHTS
    if traits.rhs.is_ready and is_small and (rows or math.inf) >= (columns or 0):
        fetch, mc = Fetch.NEXT_ROWS, mc if lhs is Access.PADDED_IMAGE else MATRIX_SIDE
    if rows and traits.image and lhs is Access.PADDED_IMAGE:
        rows = math.ceil(rows * traits.image.growth)
    is_wide = (columns or math.inf) > MATRIX_SIDE and (kc <= _SHALLOW or fetch is Fetch.NEXT_ROWS)
    nr = MATRIX_SIDE * (2 if is_wide else 1)
    return OnMatrixUnit(
        MATRIX_SIDE,
        nr,
        fit(mc // MATRIX_SIDE * MATRIX_SIDE, rows, MATRIX_SIDE),
        fit(nc, columns, nr),
        kc,
        jobs_per_worker=_WORKGROUPS[fetch],
        lhs=lhs,
        rhs=Access.IN_PLACE if traits.rhs.is_ready else Access.PACKED_PER_BLOCK,
        fetch=fetch,
        columns_first=fetch is not Fetch.NEXT_ROWS,
    )


def _blocks(traits: Traits, room: int) -> tuple[Access, int, int, int]:
    """Chooses how rows are packed into `room` words of scratch, and the largest MC, NC and KC."""
    depth, is_ready = traits.depth, traits.rhs.is_ready
    if depth and (rows := _rows_of_image(traits, room)):
        return Access.PADDED_IMAGE, rows, _MOST_COLUMNS, depth
    lhs = Access.INDIRECT if traits.run else Access.PACKED_PER_BLOCK
    unit = math.lcm(traits.run or 1, 1 if traits.run and is_ready else PANEL)
    if is_ready and depth and depth <= min(_DEEPEST, room // (2 * MATRIX_SIDE)):
        rows = min(_MOST_ROWS, room // (depth + 2 * PANEL))
        return lhs, rows, _MOST_COLUMNS, fit(depth, depth, unit)
    mc, nc, kc = _BLOCK
    return lhs, mc, nc, fit(max(1, kc // unit) * unit, depth, unit)


def _rows_of_image(traits: Traits, room: int) -> int:
    """Returns MC for a padded image in `room` words of scratch, or 0 to copy windows instead."""
    image, run = traits.image, traits.run
    if not image or not run or run % TILE_ROWS or not traits.rhs.is_ready:
        return 0
    rows = min(max(_MOST_ROWS, 4 * image.reach), room // (run + PANEL) - image.reach)
    is_worth = image.growth <= _MOST_GROWTH and rows >= max(MATRIX_SIDE, image.reach // 2)
    return rows // MATRIX_SIDE * MATRIX_SIDE if is_worth else 0
