"""How a register tile multiplies its operands' elements, on the instructions that a CPU has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.codegen.common import vectors
from tilewright.codegen.common.matrix import Matrix, Row, Run
from tilewright.mlir import arith, ir, vector
from tilewright.mlir.scalars import integer
from tilewright.schedule.schedules import PANEL
from tilewright.targets import VectorUnit


@dataclass(frozen=True)
class Multiplier:
    """Widens both operands to f32."""

    unit: VectorUnit

    parts = 1
    """The rounds of multiply-adds in one step of K."""

    def factor(self, element: ir.Value, part: int) -> ir.Value:
        """A register with an element of the left-hand side in every lane."""
        return vectors.splat(vectors.to_f32(element), self.unit.lanes)

    def columns(self, reader: Row, runs: Sequence[Run], part: int) -> list[ir.Value]:
        """Registers for the first of the runs of the right-hand side, or for the first two."""
        return [reader.load_f32(runs[0])]

    def add(self, factor: ir.Value, columns: ir.Value, sums: ir.Value, position: int) -> ir.Value:
        """`position` is that of the vector in the tile's row."""
        return vector.fma(factor, columns, sums)

    def in_order(self, sums: list[ir.Value]) -> list[ir.Value]:
        return sums


class Woven(Multiplier):
    """Two vectors share the columns of a panel of bf16, in the order that is cheapest to widen."""

    def columns(self, reader: Row, runs: Sequence[Run], part: int) -> list[ir.Value]:
        return vectors.widen_woven(reader.load(replace(runs[0], width=PANEL)))

    def in_order(self, sums: list[ir.Value]) -> list[ir.Value]:
        return [
            x for pair in zip(sums[::2], sums[1::2], strict=True) for x in vectors.unweave(*pair)
        ]


class Pairs(Multiplier):
    """Each word holds the bf16 of two steps of K, for the CPU's dot product."""

    def factor(self, element: ir.Value, part: int) -> ir.Value:
        return vectors.splat(element, self.unit.lanes)

    def columns(self, reader: Row, runs: Sequence[Run], part: int) -> list[ir.Value]:
        return [reader.load(runs[0])]

    def add(self, factor: ir.Value, columns: ir.Value, sums: ir.Value, position: int) -> ir.Value:
        return vectors.dot_pairs(self.unit.bf16_dot or "", factor, columns, sums)


class SplitPairs(Multiplier):
    """The same words, on a CPU without the dot product that shares them with one that has it."""

    parts = 2

    def factor(self, element: ir.Value, part: int) -> ir.Value:
        return self._half(vectors.splat(element, self.unit.lanes), part)

    def columns(self, reader: Row, runs: Sequence[Run], part: int) -> list[ir.Value]:
        return [self._half(reader.load(runs[0]), part)]

    def _half(self, words: ir.Value, part: int) -> ir.Value:
        bits = vectors.recast(words, integer(32))
        if part:
            bits = arith.andi(bits, vectors.constant(0xFFFF0000, bits))
        else:
            bits = arith.shli(bits, vectors.constant(16, bits))
        return vectors.recast(bits, ir.F32Type.get())


class Halves(Multiplier):
    """Both operands stay in f16. A register of them has the columns of two vectors of sums."""

    def factor(self, element: ir.Value, part: int) -> ir.Value:
        return vectors.splat(element, 2 * self.unit.lanes)

    def columns(self, reader: Row, runs: Sequence[Run], part: int) -> list[ir.Value]:
        lanes = self.unit.lanes
        if len(runs) > 1:
            return [reader.load(replace(runs[0], width=2 * lanes))] * 2
        last = reader.load(runs[0])
        return [vector.shuffle(last, last, range(2 * lanes))]

    def add(self, factor: ir.Value, columns: ir.Value, sums: ir.Value, position: int) -> ir.Value:
        name = f"{self.unit.f16_fma}{'2' if position % 2 else ''}"
        return vectors.intrinsic(name, sums, columns, factor)


def multiplier_for(lhs: Matrix, rhs: Matrix, unit: VectorUnit, width: int = 1) -> Multiplier:
    """For a tile that is `width` vectors wide."""
    if isinstance(lhs.element, ir.IntegerType):
        return Pairs(unit) if unit.bf16_dot else SplitPairs(unit)
    if multiplies_halves(unit, lhs.element, rhs.element):
        return Halves(unit)
    is_panel = rhs.rows.is_tiled and isinstance(rhs.element, ir.BF16Type)
    is_woven = is_panel and 2 * unit.lanes == PANEL and width % 2 == 0
    return Woven(unit) if is_woven else Multiplier(unit)


def multiplies_halves(unit: VectorUnit, *elements: ir.Type) -> bool:
    return bool(unit.f16_fma) and all(isinstance(each, ir.F16Type) for each in elements)
