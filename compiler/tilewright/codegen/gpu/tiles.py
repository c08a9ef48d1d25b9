"""A workgroup's tile of a contraction, through shared memory and registers.

fetch the first block of each operand
for each block of K:
    put the fetched block in shared memory, and start to fetch the next
    for each four steps: every thread adds outer products to its own accumulators
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from tilewright.codegen.common import vectors
from tilewright.codegen.gpu.quads import add_outer_products, pick, transposed, zero_quad
from tilewright.codegen.gpu.sources import Arrival, Source
from tilewright.codegen.gpu.workgroups import Team, Workgroup, barrier
from tilewright.mlir import emit, ir, memref
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent
from tilewright.schedule.gpu_variants import GpuVariant
from tilewright.targets.gpus import QUAD, THREADS


@dataclass(frozen=True)
class Stage:
    """A block in shared memory, in sub-blocks of four rows by four steps.

    A sub-block is four quads, which run the way that they were fetched. Neighbouring threads read
    neighbouring sub-blocks, and the padding spreads their writes over the banks.
    """

    group: Workgroup
    base: int
    rows: int
    depth: int
    along_k: bool
    element: ir.Type = field(default_factory=ir.F32Type.get)

    @staticmethod
    def length(rows: int, depth: int) -> int:
        return depth * (rows // QUAD + 1)

    def share(self) -> list[tuple[Index, Index]]:
        """Returns the row and the step of each quad that this thread fetches."""
        count, positions = self.rows * self.depth // QUAD, []
        across = (self.depth if self.along_k else self.rows) // QUAD
        thread = self.group.thread % count if count < THREADS else self.group.thread
        for first in range(0, count, THREADS):
            slow, fast = thread // across + first // across, thread % across * QUAD
            positions.append((slow, fast) if self.along_k else (fast, slow))
        return positions

    def put(self, row: Index, k: Index, quad: ir.Value) -> None:
        memref.store(quad, self._buffer, [self._address(row, k).value])

    def fetch(self, row: Index, k: Index, is_inside: bool) -> Arrival:
        quad = memref.load(self._buffer, [self._address(row, k).value])
        return lambda: quad

    def sub_block(self, row_quad: Index, k_quad: Index, along_k: bool) -> list[ir.Value]:
        first = k_quad * (QUAD * self._pitch) + row_quad + self.base
        quads = [
            memref.load(self._buffer, [(first + at * self._pitch).value]) for at in range(QUAD)
        ]
        return quads if along_k == self.along_k else transposed(quads)

    @property
    def _pitch(self) -> int:
        return self.rows // QUAD + 1

    @property
    def _buffer(self) -> ir.Value:
        end = self.base + Stage.length(self.rows, self.depth)
        return self.group.shared(vectors.vector_of(QUAD, self.element), end)

    def _address(self, row: Index, k: Index) -> Index:
        line = k + row % QUAD if self.along_k else k
        return line * self._pitch + row // QUAD + self.base


@dataclass(frozen=True)
class Tile:
    """A workgroup's tile. A thread's accumulators are quads, by contraction, row and column."""

    group: Workgroup
    variant: GpuVariant
    row: Index
    column: Index
    accumulator: ir.Type = field(default_factory=ir.F32Type.get)

    @property
    def team(self) -> Team:
        """The threads that split K for one register tile, if there are more threads than tiles."""
        needed = self._down * self._across
        return Team(self.group, THREADS // needed, needed)

    @property
    def neighbours(self) -> Team:
        """The threads that have the same rows."""
        return Team(self.group, self._across)

    @property
    def quads(self) -> int:
        """The number of quads that one thread accumulates for one contraction."""
        return self.variant.mr * self.variant.nr // QUAD

    def zeros(self, contractions: int = 1) -> list[ir.Value]:
        return [zero_quad(self.accumulator)] * (contractions * self.quads)

    def shared_quads(self, contractions: int = 1) -> int:
        return sum(Stage.length(rows, self.variant.kc) for rows in self._sides(contractions))

    def position(self, number: Index) -> tuple[Index, Index]:
        """Returns the row and the first column of one of the thread's quads, within the tile."""
        own_row, quad = number // (self.variant.nr // QUAD), number % (self.variant.nr // QUAD)
        row = self._row_quad(own_row // QUAD) * QUAD + own_row % QUAD
        return row, self._column_quad(quad) * QUAD

    def finished(self, acc: Sequence[ir.Value]) -> Iterator[tuple[Index, Index, list[ir.Value]]]:
        """Loops over the quads that this thread must store, with each contraction's results."""
        contractions = [acc[at : at + self.quads] for at in range(0, len(acc), self.quads)]
        is_shared = self.team.size > 1  # there is then a member for each quad
        for number in [self.team.member] if is_shared else emit.loop(0, self.quads):
            totals = [self.team.own_sum(x) if is_shared else pick(x, number) for x in contractions]
            row, column = self.position(number)
            yield self.row + row, self.column + column, totals

    def multiply(
        self, lhs: Source, rhs: Sequence[Source], depth: Extent, acc: Sequence[ir.Value]
    ) -> list[ir.Value]:
        """Adds the products over all of K, which must not be zero, to the accumulators."""
        kc, sources, sides = self.variant.kc, [lhs, *rhs], self._sides(len(rhs))
        bases = accumulate((Stage.length(rows, kc) for rows in sides), initial=0)
        stages = [
            Stage(self.group, base, rows, kc, source.along_k, self.accumulator)
            for base, rows, source in zip(bases, sides, sources, strict=False)
        ]
        origins = [self.row, *[self.column] * len(rhs)]
        copies = [
            (stage, source, origin, *position)
            for stage, source, origin in zip(stages, sources, origins, strict=True)
            for position in stage.share()
        ]
        length, is_even = depth.evaluate(self.group.bindings.size), depth.factor % kc == 0

        def fetch(start: Index) -> list[Arrival]:
            return [x.fetch(origin + row, start + k, is_even) for _, x, origin, row, k in copies]

        def block(start: Index, carried: list[ir.Value]) -> list[ir.Value]:
            for (stage, _, _, row, k), quad in zip(copies, carried, strict=False):
                stage.put(row, k, quad)
            barrier()
            # After the last block, the first is fetched again and not used.
            later = fetch(emit.select(start + kc < length, start + kc, 0))
            totals = self._add_block(stages, carried[len(copies) :])
            barrier()
            return [*(arrive() for arrive in later), *totals]

        first = [arrive() for arrive in fetch(Index(0))]
        return emit.accumulate(0, length, kc, [*first, *acc], block)[len(copies) :]

    def _add_block(self, stages: Sequence[Stage], acc: Sequence[ir.Value]) -> list[ir.Value]:
        (lhs, *rhs), variant, team = stages, self.variant, self.team

        def four_steps(number: Index, totals: list[ir.Value]) -> list[ir.Value]:
            k_quad, remaining = number * team.size + team.member, iter(totals)
            numbers = (self._row_quad(Index(at)) for at in range(variant.mr // QUAD))
            rows = [row for each in numbers for row in lhs.sub_block(each, k_quad, along_k=True)]
            added = []
            for stage in rhs:
                numbers = (self._column_quad(Index(at)) for at in range(variant.nr // QUAD))
                columns = [stage.sub_block(each, k_quad, along_k=False) for each in numbers]
                added += [add_outer_products(next(remaining), a, b) for a in rows for b in columns]
            return added

        return emit.accumulate(0, variant.kc // QUAD // team.size, 1, acc, four_steps)

    def _sides(self, contractions: int) -> list[int]:
        return [self.variant.mc, *[self.variant.nc] * contractions]

    @property
    def _down(self) -> int:
        return self.variant.mc // self.variant.mr

    @property
    def _across(self) -> int:
        return self.variant.nc // self.variant.nr

    def _row_quad(self, number: Index) -> Index:
        return self.group.thread // self._across % self._down + number * self._down

    def _column_quad(self, number: Index) -> Index:
        return self.group.thread % self._across + number * self._across
