"""Chooses a fusion's schedule: the cheapest, by the cost model, of a few promising ones.

The candidates differ in the axes that are unrolled, the loop that is vectorized, and the order of
the loops. An order is tried if it follows memory, if it lets a costly value be computed in an outer
loop, or if it blocks a loop so that its loads can be transposed in registers. Where a kernel has
much arithmetic, the best candidates are also tried with register tiles of several rows. Costly rows
are kept in the scratch wherever they fit.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from tilewright.loops.accesses import is_interleaved, lane_stride, merged
from tilewright.loops.bodies import MOST_NODES, SHORT
from tilewright.loops.coordinates import Coordinate, Loop
from tilewright.loops.cost_model import CostModel, arithmetic_cycles, size_in_bytes
from tilewright.loops.expressions import KeptRow, Load, Node, Recall, Reduction, Store, everything
from tilewright.loops.fusion import Fusion, short_axes
from tilewright.loops.nests import CHAINS, Level, movable
from tilewright.loops.planning import VECTORS, Planner
from tilewright.mlir import tensors
from tilewright.schedule.schedules import FusionSchedule
from tilewright.targets.costs import Costs

BLOCKS = (16, 64)
"""The block sizes for an innermost loop. Both are whole vectors on every target."""

ALLOWED_VECTORS = (*VECTORS, 2 * CHAINS)
"""The numbers of vectors that a schedule may have. Only the tuner tries the largest."""

ROWS = (2, 4, 8)
"""The heights of register tiles."""

SHARED_LOOPS = 3
"""The most loops whose ranges are divided among workgroups."""

# Each workgroup repeats the work outside the loops that are divided. That work must stay negligible
# with this many workgroups.
_WORKGROUPS = 32
# Unrolling, tiling and blocking each multiply the code or the streams of addresses, in ways that
# the cost model does not see. So each is chosen only if it is expected to gain this factor.
_PRICE_OF_DEPARTING = 1.3
# A loop order is tried for the sake of hoisting only if it hoists this many instructions.
_WORTH_HOISTING = 4
# A kernel with fewer cycles than this is not worth the code of a register tile.
_WORTH_A_TILE = 50_000
# A register tile speeds a schedule up by no more than this factor.
_MOST_FROM_A_TILE = 4
# Higher register tiles are tried only while doubling the rows gains at least this factor.
_WORTH_MORE_ROWS = 1.12
KEPT_SHARE_IN_A_CHAIN = 1 / 32
"""The share of the scratch that a chain's stage may use for kept rows. The strips need the rest."""
# The same share for a fusion outside a chain. Its operands need the rest of the cache.
_KEPT_SHARE = 1 / 4


@dataclass(frozen=True)
class _Body:
    """The stores of one iteration, with all their nodes."""

    stores: list[Store]
    nodes: list[Node]
    coordinates: list[Coordinate]

    @property
    def loads(self) -> list[Load]:
        return [each for each in self.nodes if isinstance(each, Load)]

    @property
    def reductions(self) -> list[Reduction]:
        return [each for each in self.nodes if isinstance(each, Reduction)]


class Scheduler:
    def __init__(self, fusion: Fusion, costs: Costs) -> None:
        self.fusion, self._body = fusion, cache(self._read_body)
        self._simplest = FusionSchedule(keeps=bool(fusion.keepable))
        body = self._body(self._simplest)
        loads = (each for each in body.loads if not isinstance(each, Recall))
        accessed = {each.tensor for each in loads} | {each.tensor for each in body.stores}
        large = sum(size_in_bytes(each) > costs.cache_bytes for each in accessed)
        self.model = CostModel(fusion.sizes, costs, large)
        self._planner = Planner(self.model)
        self._unrollable = [x for x in short_axes(fusion.sizes) if x not in fusion.in_order]

    def best(self) -> FusionSchedule:
        return min(self.candidates(), key=lambda each: each[0])[1]

    def candidates(self) -> list[tuple[float, FusionSchedule]]:
        """Lists the schedules that are worth considering, each with its estimated cycles."""
        plain = sorted(map(self._widened, self._plain()), key=lambda each: each[0])
        if plain[0][0] < _WORTH_A_TILE:
            return plain
        return plain + [x for each in _promising(plain) for x in self._heightened(*each)]

    def cycles(self, schedule: FusionSchedule) -> float:
        return self._price(schedule, self.levels(schedule))

    def problem(self, schedule: FusionSchedule) -> str | None:
        """Returns the rule that a schedule breaks, or None. A user may have edited the schedule."""
        order, lanes, fusion = schedule.order, schedule.lanes, self.fusion
        if Counter(order + schedule.unrolled) != Counter(fusion.free_axes):
            return f"`order` and `unrolled` must list each of the axes {fusion.free_axes} once"
        if not set(schedule.unrolled) <= set(self._unrollable):
            return "only short static axes can be `unrolled`, and none along a scatter's indices"
        at = order.index(lanes[0]) if lanes and lanes[0] in order else len(order)
        if order[at : at + len(lanes)] != lanes:
            return "`lanes` must be neighbours in `order`"
        if lanes and schedule.vectors not in ALLOWED_VECTORS:
            return f"`vectors` must be one of {[*ALLOWED_VECTORS]}"
        inner = order[at + len(lanes) :]
        if schedule.block not in ((0, *BLOCKS) if inner and not schedule.jammed else (0,)):
            return f"`block` must be 0, or one of {[*BLOCKS]} for a plain loop inside the `lanes`"
        if schedule.rows not in (ROWS if schedule.jammed else (1,)):
            return f"`rows` must be one of {[*ROWS]} with a `jammed` axis, and else 1"
        if schedule.jammed and schedule.jammed not in [(x,) for x in self._can_jam(schedule)]:
            return (
                "`jammed` must be one static axis outside the `lanes`, with at least `rows` indices"
            )
        in_order = fusion.in_order
        is_overtaken = {*inner} & {*in_order} and {*order[at:]} & {*in_order} != {*inner[-1:]}
        if is_overtaken or tuple(each for each in order if each in in_order) != in_order:
            return "the axes of a scatter's indices must keep their order"
        if not self._can_keep(schedule):
            return "with `keeps`, the rows must fit the scratch, and `lanes` must not cross them"
        return None

    def kept_rows(self, schedule: FusionSchedule) -> dict[KeptRow, int]:
        """Counts each kept row's elements in the scratch. Vectors across rows keep one per lane."""
        width, nodes = schedule.vectors * self.model.costs.lanes, self._body(schedule.copies).nodes
        return {
            each: self.model.length(each.over)
            * (1 if each.axes.isdisjoint(schedule.lanes) else width)
            for each in nodes
            if isinstance(each, KeptRow)
        }

    def levels(self, schedule: FusionSchedule) -> tuple[Level, ...]:
        order, lanes, body = list(schedule.order), schedule.lanes, self._body(schedule.copies)
        at = order.index(lanes[0]) if lanes else len(order)
        before, after = (
            [
                Level(x, rows=schedule.rows if x == schedule.jammed else 1)
                for x in self._loops(axes, body)
            ]
            for axes in (order[:at], order[at + len(lanes) :])
        )
        vector = [Level(lanes, schedule.vectors)] if lanes else []
        blocks = [replace(after[-1], block=schedule.block)] if schedule.block else []
        *outer, last = self._planner.fill(
            [Level(self.fusion.rows), *before, *blocks, *vector, *after], (), body.stores
        )
        loads = [x for x in last.steps if isinstance(x, Load)] if blocks and len(after) == 1 else []
        transposed = tuple(each for each in loads if self._is_transposed(each, lanes, last.loop))
        return *outer, replace(last, transposed=transposed)

    def shared_loops(self, levels: Sequence[Level]) -> list[Loop]:
        """Picks the longest loops that workgroups can divide without repeating much work."""
        loops: dict[Loop, None] = {}
        done: set[Node] = set()
        for depth, level in enumerate(levels[1:], 1):
            outer = levels[:depth]
            before = self.model.iteration(outer, done) if outer[-1].bundles else 0
            done = done.union(outer[-1].nodes)
            if before and _WORKGROUPS * before > self.model.nest(levels[depth:], outer, done):
                break
            if set(level.loop).isdisjoint(self.fusion.in_order):
                loops[level.loop] = None
        longest = sorted(loops, key=self.model.length, reverse=True)[:SHARED_LOOPS]
        return [each for each in loops if each in longest]

    def _can_keep(self, schedule: FusionSchedule) -> bool:
        """Whether the kept rows fit the scratch, and each vector runs along rows or across them."""
        if not schedule.keeps:
            return True
        lanes, loads = set(schedule.lanes), self._body(schedule.copies).loads
        is_crossed = any(
            isinstance(x, Recall) and lanes & x.address.axes and lanes & x.row.axes for x in loads
        )
        share = KEPT_SHARE_IN_A_CHAIN if self.fusion.rows else _KEPT_SHARE
        size = sum(n * tensors.byte_width(x.type) for x, n in self.kept_rows(schedule).items())
        return not is_crossed and size <= share * self.model.costs.scratch_bytes

    def _read_body(self, copies: FusionSchedule) -> _Body:
        stores = self.fusion.stores(copies)
        nodes = list(everything(each for store in stores for each in store.operands))
        coordinates = [x for node in nodes for x in node.coordinates] + [x.address for x in stores]
        return _Body(stores, nodes, [*coordinates, *map(Coordinate.of, copies.jammed)])

    def _loops(self, axes: Sequence[Hashable], body: _Body) -> list[Loop]:
        return merged(axes, body.coordinates, self.fusion.sizes)

    def _price(self, schedule: FusionSchedule, levels: Sequence[Level]) -> float:
        departures = len(schedule.unrolled) + len(schedule.jammed) + bool(schedule.block)
        return self.model.nest(levels, (), ()) * _PRICE_OF_DEPARTING**departures

    def _widened(self, schedule: FusionSchedule) -> tuple[float, FusionSchedule]:
        """Chooses the cheapest number of vectors, and returns the cycles and the schedule."""
        levels, priced = self.levels(schedule), []
        for vectors in self._planner.widths(schedule.lanes) if schedule.lanes else [0]:
            wide = [replace(each, vectors=vectors) if each.vectors else each for each in levels]
            if self._can_keep(widened := replace(schedule, vectors=vectors)):
                priced.append((self._price(widened, wide), widened))
        return min(priced, key=lambda each: each[0])

    def _plain(self) -> Iterator[FusionSchedule]:
        """Lists the candidates without register tiles."""
        for unrolled in self._unrollings():
            body = self._body(replace(self._simplest, unrolled=unrolled))
            loops = self._loops([x for x in self.fusion.free_axes if x not in unrolled], body)
            orders = dict.fromkeys(
                replace(
                    self._simplest,
                    order=sum(order, ()),
                    unrolled=unrolled,
                    lanes=lanes,
                    vectors=int(bool(lanes)),
                    block=block,
                )
                for own, lanes in self._vector_loops(loops, body)
                for order, block in self._orders(own, lanes, body)
            )
            schedules = (x if self._can_keep(x) else replace(x, keeps=False) for x in orders)
            yield from (each for each in schedules if not self.problem(each))

    def _heightened(
        self, cycles: float, schedule: FusionSchedule
    ) -> Iterator[tuple[float, FusionSchedule]]:
        """Tries register tiles of increasing height, until doubling the rows gains little."""
        cycles *= _PRICE_OF_DEPARTING
        tiled = (replace(each, vectors=min(1, each.vectors)) for each in self._tiled(schedule))
        for priced in (self._widened(each) for each in tiled if not self.problem(each)):
            yield priced
            if priced[0] * _WORTH_MORE_ROWS > cycles:
                return
            cycles = priced[0]

    def _tiled(self, schedule: FusionSchedule) -> Iterator[FusionSchedule]:
        """Lists the register tiles whose rows share a load, or hide a reduction's latency."""
        body, lanes = self._body(schedule.copies), schedule.lanes
        if schedule.block or not body.reductions:
            return
        is_across = any(not each.axes.isdisjoint(lanes) for each in body.reductions)
        terms = [each for each in body.loads if each.axes.difference(self.fusion.sizes)]
        for rows in (each for each in ROWS if each * len(body.nodes) <= MOST_NODES):
            for axis in self._can_jam(replace(schedule, rows=rows))[-1:]:
                if is_across or any(axis not in each.axes for each in terms):
                    order = tuple(sorted(schedule.order, key=lanes.__contains__))
                    yield replace(schedule, order=order, jammed=(axis,), rows=rows)

    def _can_jam(self, schedule: FusionSchedule) -> list[Hashable]:
        """Lists the axes that can be unrolled and jammed. A scatter has none, since the last tile
        overlaps the one before and would repeat its updates."""
        axes = (x for x in schedule.order if x not in schedule.lanes and not self.fusion.scatters)
        return [axis for axis in axes if (self.fusion.sizes[axis].static or 0) >= schedule.rows]

    def _unrollings(self) -> list[Loop]:
        """Lists the sets of axes to try unrolling: none, each short axis alone, and all of them."""
        body, axes = self._body(self._simplest), self.fusion.free_axes
        loops = self._loops(axes, body)
        short = [x for x in self._unrollable if x in axes]
        short = [x for x in short if any(x in loop and set(loop) <= set(short) for loop in loops)]
        short = [x for x in short if self._gains_by_unrolling(x, body)]
        # A reduction in a branch is repeated for each element, unless unrolling removes the branch.
        free = (
            movable(x for store in body.stores for x in store.operands) if body.reductions else []
        )
        is_needed = any(x not in free and x.axes <= set(self.fusion.axes) for x in body.reductions)

        def size(unrolled: Loop) -> int:
            return sum(self.model.length(each.axes.intersection(unrolled)) for each in body.nodes)

        options = dict.fromkeys([*((each,) for each in short), tuple(short)])
        return [(), *(x for x in options if x and (is_needed or size(x) <= 2 * MOST_NODES))]

    def _gains_by_unrolling(self, axis: Hashable, body: _Body) -> bool:
        """Whether the axis is interleaved or tested by a branch, or its iterations share work."""
        axes = self.fusion.axes
        steps = (each.step(axis).static for each in body.coordinates)
        if any(step and abs(step) <= SHORT for step in steps):
            return True
        outer = {*axes[: axes.index(axis)]}
        shared = [x for x in body.nodes if axis not in x.axes and not x.axes <= outer]
        in_reduction = any(isinstance(x, Reduction) or x.axes.difference(axes) for x in shared)
        return in_reduction or len(shared) >= _WORTH_HOISTING

    def _vector_loops(self, loops: list[Loop], body: _Body) -> Iterator[tuple[list[Loop], Loop]]:
        """Lists the loops that are worth vectorizing, each as (all loops, the vectorized loop)."""
        addresses = [*(x.address for x in body.loads), *(x.address for x in body.stores)]
        for loop in reversed(loops):
            strides = (lane_stride(each, loop, self.fusion.sizes) for each in addresses)
            if loop == loops[-1] or any(each == 1 or is_interleaved(each) for each in strides):
                yield loops, loop
        # Merging a short inner loop with the next fills more lanes, though it may need gathers.
        lanes, row = self.model.costs.lanes, self.model.length(loops[-1] if len(loops) > 1 else ())
        if 1 < row < CHAINS * lanes and row % lanes:
            yield [*loops[:-2], loops[-2] + loops[-1]], loops[-2] + loops[-1]
        if not loops or self.fusion.in_order or body.reductions:
            yield loops, ()

    def _orders(
        self, loops: list[Loop], lanes: Loop, body: _Body
    ) -> Iterator[tuple[list[Loop], int]]:
        """Lists promising loop orders, each with a block size for the innermost loop, or 0."""
        others = [each for each in loops if each != lanes]
        yield loops, 0
        yield [*others, *([lanes] if lanes else [])], 0
        for axes in self._hoistable({axis for loop in loops for axis in loop}, lanes, body):
            order = sorted(loops, key=axes.isdisjoint)
            yield order, 0
            if lanes in order[-2:-1]:
                yield order, BLOCKS[0]
        for loop in others if lanes else []:
            if any(self._is_transposed(each, lanes, loop) for each in body.loads):
                rest = [each for each in others if each != loop]
                yield from (([*rest, lanes, loop], block) for block in BLOCKS)

    def _hoistable(
        self, axes: set[Hashable], lanes: Loop, body: _Body
    ) -> list[frozenset[Hashable]]:
        """Finds the subsets of `axes` whose loops, if outermost, let much work be hoisted."""
        costs, sizes, work = self.model.costs, self.fusion.sizes, dict[frozenset[Hashable], float]()
        for node in (each for each in body.nodes if set() < each.axes - {*self.fusion.rows} < axes):
            own = arithmetic_cycles(node, costs) / costs.instruction + isinstance(node, Load)
            stride = lane_stride(node.address, lanes, sizes) if isinstance(node, Load) else 0
            own = _WORTH_HOISTING if stride not in (0, 1) or isinstance(node, Reduction) else own
            work[node.axes] = work.get(node.axes, 0) + own
        return [each for each, instructions in work.items() if instructions >= _WORTH_HOISTING]

    def _is_transposed(self, load: Load, lanes: Loop, loop: Loop) -> bool:
        """Whether a load is contiguous along `loop`, but would be a gather along `lanes`."""
        address, sizes = load.address, self.fusion.sizes
        is_affine = all(each.axes.isdisjoint(lanes) for each in address.variables)
        stride = lane_stride(address, lanes, sizes)
        is_apart = stride not in (0, 1) and not is_interleaved(stride)
        is_word = tensors.byte_width(load.type) >= 4
        return is_word and is_affine and is_apart and lane_stride(address, loop, sizes) == 1


def _promising(
    ranked: Sequence[tuple[float, FusionSchedule]],
) -> list[tuple[float, FusionSchedule]]:
    """Picks the best candidate for each vectorized loop, if a register tile could make it win."""
    near = [each for each in ranked if each[0] <= _MOST_FROM_A_TILE * ranked[0][0]]
    return list({each[1].lanes: each for each in reversed(near)}.values())
