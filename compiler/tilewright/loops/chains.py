"""Fusions that run strip by strip in one kernel, so that what passes between them stays in cache.

This is Halide's `compute_at`. The last stage's rows are cut into strips. For each, every earlier
stage computes into the scratch just the rows that later ones read. Neighbouring strips both compute
the rows at their border.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tilewright.loops.accesses import along
from tilewright.loops.coordinates import Loop, extent_of
from tilewright.loops.expressions import Load, everything
from tilewright.loops.fusion import Fusion
from tilewright.mlir import attributes, emit, ir, ops, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.views import Dimension, offset

STAGE = "tilewright.stage"
"""Marks an operation whose result goes to the scratch, with its stage and its place in that."""

STRIP = "tilewright.strip"
"""The function's attribute that counts the last stage's rows in one strip."""

# A row has at least this many elements, so that its loops can fill their vectors.
_LEAST_ROW = 128

Rows = tuple[Index, Index]
"""The first row, and the end."""


@dataclass(frozen=True)
class _Reach:
    """The elements of a stage's result that one row of a later stage reads."""

    user: int
    rows: Dimension
    """The steps of the addresses along that stage's rows."""
    low: int
    high: int

    @property
    def ascends(self) -> bool:
        """Whether the first row of a strip reads the lowest address, and its last the highest."""
        covered = 0
        for size, step in reversed(self.rows.axes):
            if step.factor < covered:
                return False
            covered += step.factor * (size.factor - 1)
        return True


@dataclass(frozen=True)
class Chain:
    stages: list[Fusion]
    """Each has its `rows`, and all their sizes are static."""
    reaches: list[list[_Reach]]
    """Lists for each stage what the later ones read of it."""

    @staticmethod
    def read(function: ir.Operation) -> Chain:
        marked = [op for op in ops.statements(function) if STAGE in op.attributes]
        marked.sort(key=lambda op: attributes.get(op, STAGE))
        owners = {op.result: attributes.get(op, STAGE)[0] for op in marked}
        results = [[x for x in owners if owners[x] == at] for at in sorted({*owners.values()})]
        stages = [Fusion.of(own, owners.keys() - own) for own in [*results, ops.returned(function)]]
        stages = [replace(each, rows=_row_axes(each)) for each in stages]
        found: list[dict[tuple[int, Dimension], _Reach]] = [{} for _ in stages]
        for user, stage in enumerate(stages):
            nodes = everything(each for store in stage.stores() for each in store.operands)
            for load in (x for x in nodes if isinstance(x, Load) and x.tensor in owners):
                within = load.address.substituted(dict.fromkeys(stage.rows, 0))
                new = _Reach(
                    user,
                    along(load.address, stage.rows, stage.sizes),
                    *stage.reader.builder.range_of(within),
                )
                old = (own := found[owners[load.tensor]]).get(key := (user, new.rows), new)
                own[key] = replace(new, low=min(old.low, new.low), high=max(old.high, new.high))
        return Chain(stages, [list(each.values()) for each in found])

    @property
    def can_run_in_strips(self) -> bool:
        *earlier, _ = self.reaches
        ascends = all(own and all(each.ascends for each in own) for own in earlier)
        return ascends and all(each.rows for each in self.stages)

    def height(self, stage: int) -> int:
        return _count(self.stages[stage], self.stages[stage].rows)

    def width(self, stage: int) -> int:
        """The elements in a row."""
        return _count(self.stages[stage], tuple(self.stages[stage].axes)) // self.height(stage)

    def regions(self, strip: Rows) -> list[Rows]:
        """Finds the rows of each stage that a strip of the last one needs."""
        found = {len(self.stages) - 1: strip}
        for stage in reversed(range(len(self.stages) - 1)):
            width, firsts, ends = self.width(stage), [], []
            for each in self.reaches[stage]:
                first, end = found[each.user]
                firsts.append(emit.positive(offset(each.rows, first) + each.low) // width)
                ends.append(
                    emit.positive(offset(each.rows, end.max(1) - 1) + each.high + width) // width
                )
            end = reduce(Index.max, ends).min(self.height(stage))
            found[stage] = reduce(Index.min, firsts).min(end), end
        return [found[stage] for stage in range(len(self.stages))]

    def heights(self, rows: int) -> list[list[int]]:
        """Counts the rows that each stage computes for each strip of so many."""
        total = self.height(-1)
        strips = ((Index(at), Index(min(at + rows, total))) for at in range(0, total, rows))
        counts = ([(end - first).static or 0 for first, end in self.regions(x)] for x in strips)
        return [list(each) for each in zip(*counts, strict=True)]

    def scratch_bytes(self, heights: Sequence[Sequence[int]]) -> int:
        return sum(max(heights[at]) * self._row_bytes(at) for at in range(len(self.stages) - 1))

    def choose_strip(self, room: int, least_strips: int) -> int | None:
        """Finds the most rows for a strip whose scratch fits the room, if any do."""
        row = sum(self._row_bytes(at) * self.height(at) for at in range(len(self.stages) - 1))
        rows = min(room * self.height(-1) // row, math.ceil(self.height(-1) / least_strips))
        for _ in range(4):
            if rows and self.scratch_bytes(self.heights(rows)) <= room:
                return rows
            rows = rows * 3 // 4
        return None

    def _row_bytes(self, stage: int) -> int:
        elements = map(tensors.element_type, self.stages[stage].results)
        return self.width(stage) * sum(map(tensors.byte_width, elements))


def _count(stage: Fusion, axes: Loop) -> int:
    return extent_of(axes, stage.sizes).factor


def _row_axes(stage: Fusion) -> Loop:
    """Picks the outer axes that leave rows of a useful length."""
    axes = tuple(stage.axes)
    cuts = (at for at in reversed(range(len(axes))) if _count(stage, axes[at:]) >= _LEAST_ROW)
    return axes[: next(cuts, 0)]
