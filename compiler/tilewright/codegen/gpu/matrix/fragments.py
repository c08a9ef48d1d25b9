"""A workgroup's block of a contraction, as the fragments that its subgroups hold and multiply."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from tilewright.codegen.common import vectors
from tilewright.codegen.gpu.matrix import amd, blocks, nvidia
from tilewright.codegen.gpu.matrix.blocks import CHUNK, Block, Position
from tilewright.codegen.gpu.quads import either
from tilewright.codegen.gpu.workgroups import Workgroup
from tilewright.mlir import ir, vector
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import integer
from tilewright.schedule.gpu_variants import OnMatrixUnits
from tilewright.targets import matrix_units as units
from tilewright.targets.gpus import THREADS
from tilewright.targets.matrix_units import MATRIX_UNITS, SIDE, Fragment, MatrixUnit, Offset

_INSTRUCTIONS = {
    units.MMA_K8: nvidia.mma_k8,
    units.MMA: nvidia.mma_k16,
    units.MFMA_CDNA2: amd.mfma_cdna2,
    units.MFMA: amd.mfma,
    units.WMMA_RDNA3: amd.wmma,
    units.WMMA_RDNA4: amd.wmma,
}

Words: TypeAlias = Sequence[ir.Value]
InRegisters: TypeAlias = Sequence[Sequence[Words]]
"""A left-hand side's fragments, by tile of rows and then by tile of K."""


@dataclass(frozen=True)
class Fragments:
    """The tiles of a block. Subgroups take tiles of rows in turn, and each has `nr` columns.

    A thread's accumulators are a list of fragments: by contraction, then by row, then by column.
    """

    group: Workgroup
    variant: OnMatrixUnits
    element: ir.Type
    """The left-hand side's element type. Bytes multiply signed bytes, and floats their own type."""

    @property
    def accumulator(self) -> ir.Type:
        return integer(32) if isinstance(self.element, ir.IntegerType) else ir.F32Type.get()

    @property
    def unit(self) -> MatrixUnit:
        return MATRIX_UNITS[self.variant.unit]

    @property
    def tiles(self) -> tuple[int, int]:
        """The number of tiles in one subgroup, down and across."""
        return self.variant.mr // SIDE, self.variant.nr // SIDE

    @property
    def subgroups(self) -> tuple[int, int, int]:
        """The number of subgroups along K, across and down."""
        across, down = self.variant.nc // self.variant.nr, self.variant.mc // self.variant.mr
        return THREADS // self.group.subgroup_size // (across * down), across, down

    def zeros(self, contractions: int = 1) -> list[ir.Value]:
        zero = vectors.zeros(len(self.unit.accumulator.elements), self.accumulator)
        return [zero] * (contractions * self.tiles[0] * self.tiles[1])

    def own(self, fragment: Fragment) -> Position:
        """Returns the position in a tile of this thread's first element of the fragment."""
        return blocks.position(self.group.lane, fragment.lane_steps)

    def corner(self, subgroup: Index) -> tuple[Index, Index, Index]:
        """Returns the row, the column and the step of K at which a subgroup's first tile starts."""
        parts, across, down = self.subgroups
        row, column = subgroup % down * SIDE, subgroup // down % across * self.variant.nr
        return row, column, subgroup // (down * across) % parts * SIDE

    def row_step(self, tile: int) -> int:
        """Returns the rows from a subgroup's first tile to the tile with this number."""
        return tile * self.subgroups[2] * SIDE

    def multiply(
        self, lhs: Block | InRegisters, rhs: Sequence[Block], totals: Sequence[ir.Value] | None
    ) -> list[ir.Value]:
        """Adds to the accumulators, or to zeros. Nothing may read them before `settled`."""
        steps = range(0, rhs[0].layout.depth, self.subgroups[0] * SIDE)
        if self.unit.subgroups > 1:
            return self._multiply_together(lhs, rhs, steps, totals)
        row, column, k = self.corner(self.group.subgroup)
        instruction, (down, across) = _INSTRUCTIONS[self.unit], self.tiles
        totals = list(totals or self.zeros(len(rhs)))
        for step in steps:
            if isinstance(lhs, Block):
                load = partial(self._load, lhs, self.unit.lhs, (row, k))
                rows = [load((self.row_step(i), step)) for i in range(down)]
            else:
                rows = [each[step // SIDE] for each in lhs]
            for contraction, block in enumerate(rhs):
                for j in range(across):
                    columns = self._load(block, self.unit.rhs, (column, k), (j * SIDE, step))
                    for i, words in enumerate(rows):
                        at = (contraction * down + i) * across + j
                        totals[at] = instruction(words, columns, totals[at], self.element)
        return totals

    def settled(self, totals: Sequence[ir.Value]) -> list[ir.Value]:
        return list(nvidia.await_wgmma(0, totals) if self.unit.subgroups > 1 else totals)

    def as_lhs(self, totals: Sequence[ir.Value]) -> InRegisters:
        """Rounds accumulators to the left-hand side of another contraction, whose K they span."""
        words = [vectors.lanes_of(blocks.packed(self._spread(x), self.element)) for x in totals]
        across = self.tiles[1]
        return [words[at : at + across] for at in range(0, len(words), across)]

    def _spread(self, total: ir.Value) -> ir.Value:
        """Completes an operand's fragment where two lanes need it, and each has computed half."""
        lhs, accumulator = self.unit.lhs, self.unit.accumulator
        if lhs == accumulator:
            return total
        distance = 1 << lhs.lane_steps.index((0, 0))
        is_even = (self.group.lane // distance % 2).equals(0)
        other = self.group.shuffled(total, distance)
        even, odd = either(is_even, total, other), either(is_even, other, total)
        count = len(accumulator.elements)
        return vector.shuffle(even, odd, [x for at in range(count) for x in (at, count + at)])

    def _load(self, block: Block, fragment: Fragment, corner: Position, step: Offset) -> Words:
        along_k = block.layout.along_k

        def address(own: Position, element: Offset = (0, 0)) -> Index:
            position = corner[0] + own[0], corner[1] + own[1]
            return block.address(position, (step[0] + element[0], step[1] + element[1]))

        if self.unit.has_ldmatrix:  # eight lanes name the lines of each register's matrix
            lines = [(x, 0) if along_k else (0, x) for x in (1, 2, 4)]
            own = blocks.position(self.group.lane, [*lines, *fragment.element_steps[1:]])
            return nvidia.load_matrices(address(own), transposed=not along_k)
        own, run = self.own(fragment), min(fragment.run, CHUNK) if along_k else 1
        of = vectors.vector_of(run, integer(16))
        runs = [blocks.load(address(own, each), of) for each in fragment.elements[::run]]
        halves = [lane for each in runs for lane in vectors.lanes_of(each)]
        together = vector.from_elements(vectors.vector_of(len(halves), integer(16)), halves)
        return vectors.lanes_of(vectors.recast(together, integer(32)))

    def _multiply_together(
        self,
        lhs: Block | InRegisters,
        rhs: Sequence[Block],
        steps: range,
        totals: Sequence[ir.Value] | None,
    ) -> list[ir.Value]:
        """Multiplies by wgmma, which takes rows from each of several subgroups, and all columns."""
        (down, across), size = self.tiles, self.unit.subgroups
        row, column, k = self.corner(self.group.uniform(self.group.subgroup // size) * size)
        along_k = [lhs.layout.along_k] if isinstance(lhs, Block) else []

        def left(i: int, step: int) -> ir.Value | Words:
            if isinstance(lhs, Block):
                return nvidia.describe(lhs, lhs.address((row, k), (self.row_step(i), step)))
            return lhs[i][step // SIDE]

        adds = totals is not None
        totals = [*nvidia.begin_wgmma(totals or ())] or self.zeros(len(rhs))
        for step in steps:
            for contraction, block in enumerate(rhs):
                right = nvidia.describe(block, block.address((column, k), (0, step)))
                sides = [*along_k, block.layout.along_k]
                for i in range(down):
                    own = slice(first := (contraction * down + i) * across, first + across)
                    totals[own] = nvidia.wgmma(
                        left(i, step), right, sides, totals[own], self.element, adds or step > 0
                    )
        nvidia.commit_wgmma()
        return totals
