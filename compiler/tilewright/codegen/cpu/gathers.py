"""Prefetches the rows that later iterations of a loop will gather from a large table.

No hardware prefetcher foresees an address that comes from data, and the core's window covers only
a few rows. So each iteration also computes the index of a later one, and asks for that row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.codegen.common.matrix import Run
from tilewright.codegen.common.points import Point
from tilewright.loops.accesses import lane_stride
from tilewright.loops.coordinates import AxisSizes, RaggedAxis, estimate, extent_of, size_of
from tilewright.loops.cost_model import size_in_bytes
from tilewright.loops.expressions import Load, Reduction, everything, indices_of
from tilewright.loops.nests import Level, all_bundles
from tilewright.mlir import tensors
from tilewright.mlir.emit import Index
from tilewright.targets.table import CACHE_LINE

AHEAD = 12
"""The number of iterations between the prefetch of a row and its use."""

# A longer row is a stream, which the hardware soon follows.
_MOST_LINES = 8
# A smaller table mostly stays in a core's own caches.
_LEAST_TABLE_BYTES = 2 << 20
# An index that takes more nodes than this is too costly to compute twice.
_MOST_NODES = 20


@dataclass(frozen=True)
class GatheredRow:
    load: Load
    elements: int

    def prefetch(self, point: Point) -> None:
        point.access(self.load).prefetch_whole(Run(Index(0), self.elements))


def gathered_rows(levels: Sequence[Level], sizes: AxisSizes) -> Iterator[GatheredRow]:
    """Finds the loads whose row the first level's loop chooses, and the other loops run through."""
    loop, nested = levels[0].loop, [x for each in all_bundles(levels) for x in each.levels]
    if estimate(extent_of(loop, sizes)) < 2 * AHEAD:
        return
    inner = {axis for level in (*levels[1:], *nested) for axis in level.loop}
    for load in (x for level in (*levels, *nested) for x in level.steps if isinstance(x, Load)):
        axes = {axis for each in load.address.variables for axis in each.axes}
        if axes.isdisjoint(loop) or axes & inner or not _is_far_lookup(load):
            continue
        along = ((x, step) for x, step in load.address.steps.items() if x in inner)
        elements = 1 + sum(estimate(step) * (estimate(size_of(x, sizes)) - 1) for x, step in along)
        size = elements * tensors.byte_width(load.type)
        if CACHE_LINE // 2 <= size <= _MOST_LINES * CACHE_LINE:
            yield GatheredRow(load, elements)


def prefetch_in_segment(point: Point, level: Level) -> None:
    """Prefetches the vector that a loop over a segment will gather `AHEAD` iterations later."""
    axis, run = level.loop[0], point.run
    if not isinstance(axis, RaggedAxis) or run is None:
        return
    last = axis.rows.evaluate(point.bindings.size) - 1
    later = point.at(level.loop, (point.indices[level.loop] + AHEAD).min(last))
    for load in (each for each in level.steps if isinstance(each, Load)):
        is_row = lane_stride(load.address, point.lanes, point.sizes) == 1
        if is_row and _is_far_lookup(load):
            later.access(load).prefetch_whole(run)


def _is_far_lookup(load: Load) -> bool:
    """Tells whether a load reads a large table, at an index from data that is cheap to redo."""
    index = list(everything(indices_of([load.address])))
    is_cheap = len(index) <= _MOST_NODES and not any(isinstance(x, Reduction) for x in index)
    is_from_data = any(isinstance(each, Load) for each in index)
    return is_cheap and is_from_data and size_in_bytes(load.tensor) >= _LEAST_TABLE_BYTES
