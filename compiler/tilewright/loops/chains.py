"""Chains: several kernels that run as one, strip by strip, so that intermediates stay in cache.

This is Halide's `compute_at`. The last stage's rows are cut into strips. For each strip, every
earlier stage computes into the scratch just the rows that later stages read, so the rows at a
border are computed twice. A result that other kernels also need goes to memory instead, and is read
back while it is still in cache.

The stages are fusions, but the first may be a contraction or a convolution, called the head.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace
from functools import reduce

from tilewright.loops.accesses import along
from tilewright.loops.bodies import SHORT
from tilewright.loops.coordinates import Loop, extent_of
from tilewright.loops.cost_model import elements_of
from tilewright.loops.expressions import Load, Reduction
from tilewright.loops.fusion import Fusion
from tilewright.mlir import attributes, emit, ir, ops, tags, tensors
from tilewright.mlir.emit import Index
from tilewright.patterns.views import Dimension, offset

# A row has at least this many elements, so that its loops can fill their vectors.
_LEAST_ROW = 128

Rows = tuple[Index, Index]
"""A half-open range of rows."""


@dataclass(frozen=True)
class _Reach:
    """The elements of a stage's result that one row of a later stage reads."""

    user: int
    rows: Dimension
    """The strides of the addresses along the rows of the stage `user`."""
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
class Stage:
    results: list[ir.Value]
    width: int
    """The number of a result's elements in one row. A head's last row may have fewer."""
    fusion: Fusion | None
    """The stage's fusion, with its `rows` set, or None for a head."""

    @staticmethod
    def of(fusion: Fusion) -> Stage:
        rows = _row_axes(fusion)
        width = extent_of(fusion.axes[len(rows) :], fusion.sizes).factor
        return Stage(list(fusion.results), width, replace(fusion, rows=rows))

    @property
    def height(self) -> int:
        return math.ceil(elements_of(self.results[0]) / self.width)


@dataclass(frozen=True)
class Chain:
    """The stages of a chain, and what they read of each other. All sizes are static."""

    stages: list[Stage]
    reaches: list[list[_Reach]]
    """The parts of each stage's results that later stages read."""
    stored: list[ir.Value]
    """The function's results, which lie in memory. Other results of stages lie in the scratch."""

    @staticmethod
    def read(function: ir.Operation, head_width: int = 1) -> Chain:
        results = stage_results(function)
        owners = {each: at for at, own in enumerate(results[:-1]) for each in own}
        stages = [Stage(results[0], head_width, None)] if tags.HEAD in function.attributes else []
        stages += (Stage.of(Fusion.of(own, owners.keys() - own)) for own in results[len(stages) :])
        found: list[dict[tuple[int, Dimension], _Reach]] = [{} for _ in stages]
        for user, fusion in ((at, x.fusion) for at, x in enumerate(stages) if x.fusion):
            for load in (x for x in fusion.nodes if isinstance(x, Load) and x.tensor in owners):
                within = load.address.substituted(dict.fromkeys(fusion.rows, 0))
                rows = along(load.address, fusion.rows, fusion.sizes)
                new = _Reach(user, rows, *fusion.reader.builder.range_of(within))
                old = (own := found[owners[load.tensor]]).get(key := (user, rows), new)
                own[key] = replace(new, low=min(old.low, new.low), high=max(old.high, new.high))
        return Chain(stages, [list(each.values()) for each in found], ops.returned(function))

    @property
    def fusions(self) -> list[Fusion]:
        return [each.fusion for each in self.stages if each.fusion]

    @property
    def height(self) -> int:
        """The number of rows of the last stage, which are cut into strips."""
        return self.stages[-1].height

    @property
    def can_run_in_strips(self) -> bool:
        ascends = all(own and all(each.ascends for each in own) for own in self.reaches[:-1])
        return ascends and all(each.rows for each in self.fusions)

    def regions(self, strip: Rows) -> list[Rows]:
        """Finds the rows of each stage that a strip of the last one needs."""
        found = {len(self.stages) - 1: strip}
        for at, stage in reversed(list(enumerate(self.stages[:-1]))):
            width, firsts, ends = stage.width, [], []
            for each in self.reaches[at]:
                first, end = found[each.user]
                firsts.append(emit.positive(offset(each.rows, first) + each.low) // width)
                highest = offset(each.rows, end.max(1) - 1) + each.high
                ends.append(emit.positive(highest + width) // width)
            end = reduce(Index.max, ends).min(stage.height)
            found[at] = reduce(Index.min, firsts).min(end), end
        return [found[at] for at in range(len(self.stages))]

    def strips(self, rows: int) -> list[list[range]]:
        """Lists for each stage the rows that it computes in each strip, given a strip's height."""
        total = self.height
        strips = ((Index(at), Index(min(at + rows, total))) for at in range(0, total, rows))
        found = ([range(a.static or 0, b.static or 0) for a, b in self.regions(x)] for x in strips)
        return [list(each) for each in zip(*found, strict=True)]

    def heights(self, rows: int) -> list[int]:
        """Returns for each stage the most rows that it computes in any one strip."""
        return [max(map(len, each)) for each in self.strips(rows)]

    def covers_stored(self, rows: int) -> bool:
        """Whether the strips together compute every row of each result that goes to memory."""
        for stage, strips in zip(self.stages, self.strips(rows), strict=True):
            is_stored = any(each in self.stored for each in stage.results)
            if is_stored and len(set().union(*strips)) < stage.height:
                return False
        return True

    def choose_strip(self, room: int, least_strips: int) -> int | None:
        """Picks a strip's height so that the intermediates fit `room` bytes, or returns None."""
        *earlier, _ = self.stages
        widths = [
            x.width * sum(tensors.byte_width(y.type.element_type) for y in x.results)
            for x in earlier
        ]
        whole = sum(width * stage.height for width, stage in zip(widths, earlier, strict=True))
        rows = min(room * self.height // whole, math.ceil(self.height / least_strips))
        for _ in range(4):
            if rows and sum(map(operator.mul, widths, self.heights(rows))) <= room:
                return rows
            rows = rows * 3 // 4
        return None


def stage_results(function: ir.Operation) -> list[list[ir.Value]]:
    """Lists the results of each stage. A function that is no chain has one stage."""
    marked = [op for op in ops.operations(ops.body(function)) if tags.CHAIN_STAGE in op.attributes]
    found: dict[int, list[ir.Value]] = {}
    for op in sorted(marked, key=lambda op: attributes.get(op, tags.CHAIN_STAGE)):
        found.setdefault(attributes.get(op, tags.CHAIN_STAGE)[0], []).append(op.result)
    return [*found.values(), [x for x in ops.returned(function) if x.owner.operation not in marked]]


def _row_axes(stage: Fusion) -> Loop:
    """Picks the outer axes that index a stage's rows. A row must be long enough to vectorize, or
    else hold much work in reductions, and no reduction may be repeated for several rows."""
    axes = tuple(stage.axes)
    kept = [x.axes for x in stage.nodes if isinstance(x, Reduction) and x.axes & {*axes[:1]}]
    for at in reversed(range(1, len(axes) + 1)):
        row = extent_of(axes[at:], stage.sizes).factor
        work = stage.iterations.factor // extent_of(axes[:at], stage.sizes).factor
        is_long = work >= _LEAST_ROW if at == 1 else row >= SHORT and work >= _LEAST_ROW**2
        if (row >= _LEAST_ROW or is_long) and all({*axes[:at]} <= each for each in kept):
            return axes[:at]
    return ()
