"""The fusion kernel: norms, softmax, pooling, other reductions, and elementwise work.

for each index of the axes that the reductions keep, a team of threads:
    for each reduction: shares out its axes, and combines the members' totals
    shares out the result's other axes, and stores

Elementwise work has teams of one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from tilewright.codegen.common import operations, vectors
from tilewright.codegen.common.bindings import Bindings
from tilewright.codegen.common.matrix import Run
from tilewright.codegen.common.points import Point
from tilewright.codegen.gpu.fusion_loops import FusionLoops
from tilewright.codegen.gpu.workgroups import Carried, Team, Workgroup, current_workgroup, unravel
from tilewright.loops.coordinates import Loop, extent_of
from tilewright.loops.expressions import Reduction
from tilewright.mlir import emit, ir
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent, product
from tilewright.mlir.scalars import Scalar
from tilewright.schedule.gpu_heuristics import power_of_two
from tilewright.targets import Gpu
from tilewright.targets.gpus import QUAD, THREADS

# A member that adds up this many quads has done more than combining the totals costs.
_ROUNDS = 4
# Neighbouring threads already read neighbouring columns, so a window this small needs no team.
_SMALL_WINDOW = 64
# This many teams across fill a memory transaction, and this many lone threads fill any GPU.
_TEAMS_ACROSS, _MANY_THREADS = 8, 1 << 16
# The team size for rows of unknown length. It wastes little on short rows; long ones are many.
_DYNAMIC_TEAM = 64


@dataclass(frozen=True)
class Nest:
    """Several loops that are flattened into one. The last steps by quads if its length allows."""

    loops: Sequence[Loop]
    lengths: Sequence[Extent]
    width: int

    @staticmethod
    def of(fusion: FusionLoops, loops: Sequence[Loop], may_have_quads: bool) -> Nest:
        lengths = [extent_of(loop, fusion.fusion.sizes) for loop in loops]
        if not may_have_quads or not loops or lengths[-1].factor % QUAD:
            return Nest(loops, lengths, 1)
        return Nest(
            loops, [*lengths[:-1], Extent(lengths[-1].factor // QUAD, lengths[-1].symbols)], QUAD
        )

    @property
    def rounds(self) -> Extent:
        return product(self.lengths)

    def enter(self, point: Point, number: Index) -> Point:
        indices = unravel(number, [each.evaluate(point.bindings.size) for each in self.lengths])
        for loop, index in zip(self.loops, indices, strict=True):
            has_quads = self.width > 1 and loop is self.loops[-1]
            point = point.at(loop, Run(index * QUAD, QUAD) if has_quads else index)
        return point


@dataclass(frozen=True)
class GpuFusion:
    loops: FusionLoops
    gpu: Gpu

    @property
    def workload(self) -> list[Extent]:
        return [*self._rounds, *self.loops.ragged_rows]

    @property
    def _rounds(self) -> list[Extent]:
        """The number of teams, and the rounds of each of their nests."""
        nests = [*self.loops.reductions.values(), self.loops.inner]
        return [self._outer.rounds, *(self._inside(each).rounds for each in nests)]

    def count_tiles(self, workload: Sequence[Index]) -> Index:
        return workload[0].ceildiv(THREADS // self._team[0])

    def count_rounds(self, workload: Sequence[Index]) -> Index:
        shared, alone = workload[1 : len(self._rounds)], workload[len(self._rounds) :]
        rounds = sum((each.ceildiv(self._team[0]) for each in shared), Index(0))
        return rounds * sum(alone, Index(1))

    def describe(self) -> list[str]:
        unit = "quad" if self._outer.width > 1 else "element" if self.loops.is_across else "row"
        size = self._team[0]
        workers = "a thread" if size == 1 else f"{size} threads"
        reductions = f"; reductions: {len(self.loops.reductions)}" * bool(self.loops.reductions)
        return [f"{workers} for each of {self._outer.rounds} {unit}s{reductions}"]

    def emit(self, bindings: Bindings) -> None:
        team = Team(Workgroup(bindings, self.gpu), *self._team)
        workload = [each.evaluate(bindings.size) for each in self.workload]
        count, in_workgroup = workload[0], THREADS // team.size
        is_even = self._outer.rounds.factor % in_workgroup == 0

        def store(point: Point, _nothing: Carried) -> Carried:
            for each in self.loops.stores:
                point.write(each)
            return []

        for workgroup in current_workgroup(self.count_tiles(workload)):
            # A team past the end repeats the last one's work, since it must reach the barriers.
            number = workgroup * in_workgroup + team.number
            point = self.loops.origin(bindings)
            point = self._outer.enter(point, number if is_even else number.min(count - 1))
            for each in self.loops.reductions:
                point = point.holding({each: self._reduce(point, each, team)})
            for _ in emit.when(is_even or number < count):
                self._share(point, self.loops.inner, team, [], store)

    @property
    def _outer(self) -> Nest:
        return Nest.of(self.loops, self.loops.outer, may_have_quads=self.loops.is_across)

    def _inside(self, loops: Sequence[Loop]) -> Nest:
        return Nest.of(self.loops, loops, may_have_quads=not self.loops.is_across)

    @property
    def _team(self) -> tuple[int, int]:
        """Chooses a team's size and stride, so that neighbouring threads read neighbours."""
        count, *rounds = (each.static for each in self._rounds)
        is_few = count is not None and count < self.gpu.cores
        longest = max(each or (THREADS if is_few else _DYNAMIC_TEAM) * _ROUNDS for each in rounds)
        size = power_of_two(math.ceil(longest / _ROUNDS))
        if not self.loops.is_across:
            return min(size, THREADS), 1
        if longest <= _SMALL_WINDOW or (count or 0) >= _MANY_THREADS:
            return 1, 1
        stride = min(_TEAMS_ACROSS, power_of_two(count or _TEAMS_ACROSS))
        return min(size, THREADS // stride), stride

    def _reduce(self, point: Point, reduction: Reduction, team: Team) -> ir.Value:
        loops = self.loops.reductions[reduction]

        def add(here: Point, totals: Carried) -> Carried:
            return [here.accumulate(reduction, totals[0])]

        def fold(a: ir.Value, b: ir.Value) -> ir.Value:
            return operations.apply(point.bindings, reduction.combiner, reduction.type, [a, b])

        total = point.spread(Scalar.constant(reduction.neutral, reduction.type).value)
        has_quads = self._inside(loops).width > 1
        total = vectors.splat(total, QUAD) if has_quads else total
        (total,) = self._share(point, loops, team, [total], add)
        total = reduce(fold, vectors.lanes_of(total)) if has_quads else total
        return fold(point.value(reduction.start), team.combined(total, fold))

    def _share(
        self,
        point: Point,
        loops: Sequence[Loop],
        team: Team,
        carried: Carried,
        body: Callable[[Point, Carried], Carried],
    ) -> Carried:
        nest = self._inside(loops)
        rounds = nest.rounds.evaluate(point.bindings.size)
        return team.share(rounds, _ROUNDS, carried, lambda at, x: body(nest.enter(point, at), x))
