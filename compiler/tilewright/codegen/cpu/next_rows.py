"""Prefetches the next row of a large tensor while a later pass runs over the present one.

A norm or a softmax reads its row from memory in the first pass, and from the cache in the others.
During those, memory would stand idle, since a hardware prefetcher only runs ahead of misses.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.codegen.common.matrix import L2
from tilewright.codegen.common.points import Point
from tilewright.loops.accesses import along, lane_stride
from tilewright.loops.coordinates import AxisSizes, estimate
from tilewright.loops.cost_model import size_in_bytes
from tilewright.loops.expressions import Load, Recall
from tilewright.loops.nests import Bundle, Level
from tilewright.mlir.extents import Extent

# A smaller tensor mostly stays in the shared cache, whose latency the core hides by itself.
_LEAST_BYTES = 4 << 20
# Short rows are fetched this many elements ahead, which covers the latency of memory.
_LEAST_AHEAD = 1024


@dataclass(frozen=True)
class NextRow:
    load: Load
    distance: Extent
    """The number of elements from this iteration's row to the one that is prefetched."""

    def prefetch(self, point: Point) -> None:
        if point.run is None or self.load.tensor in point.staged:
            return
        row = point.access(self.load)
        row = replace(row, base=row.base + self.distance.evaluate(point.bindings.size))
        row.prefetch_whole(point.run, L2)


def next_rows(levels: Sequence[Level], sizes: AxisSizes) -> dict[Bundle, list[NextRow]]:
    """Assigns the prefetch of each streamed row to the second pass that reads it."""
    found: dict[Bundle, list[NextRow]] = {}
    for level in (each for each in levels if each.loop and not each.vectors):
        passes = Counter[Load]()
        for bundle, load in _streamed(level, sizes):
            passes[load] += 1
            step = along(load.address, level.loop, sizes).axes[-1][1]
            if passes[load] == 2 and step.factor:
                rows = level.rows * math.ceil(_LEAST_AHEAD / abs(level.rows * estimate(step)))
                found.setdefault(bundle, []).append(NextRow(load, step * Extent(rows)))
    return found


def _streamed(level: Level, sizes: AxisSizes) -> Iterator[tuple[Bundle, Load]]:
    for bundle in (each for each in level.bundles if each.is_along):
        last = bundle.levels[-1]
        for load in (x for x in last.steps if isinstance(x, Load) and not isinstance(x, Recall)):
            is_dense = (
                not load.address.variables and lane_stride(load.address, last.loop, sizes) == 1
            )
            if is_dense and size_in_bytes(load.tensor) >= _LEAST_BYTES:
                yield bundle, load
