"""Sums of products of small integers, on whichever instructions a vector unit has.

Each i32 lane holds a word of one column's codes. A word has one part, or two: its even codes and
its odd ones. Each part meets a word of a row, which is broadcast.
"""

from dataclasses import dataclass
from functools import reduce

from tilewright.codegen.common import vectors
from tilewright.core.storage.codes import Coding
from tilewright.mlir import arith, ir
from tilewright.mlir.scalars import integer
from tilewright.schedule.resident import ResidentRows
from tilewright.schedule.schedules import Form
from tilewright.targets import VectorUnit


@dataclass(frozen=True)
class IntegerDot:
    unit: VectorUnit
    coding: Coding
    rows: ResidentRows

    @property
    def parts(self) -> int:
        return self.coding.per_word // self.rows.per_word

    @property
    def zero(self) -> int:
        """What `part` gives for a weight of zero. Only x86 multiplies bytes without a sign."""
        is_signed = self.coding.bits == 8 and self.unit.half_pairs is None
        return 0 if is_signed else self.coding.zero

    @property
    def may_saturate(self) -> bool:
        """Whether two neighbours in a row must sum to 128 at most, which 255 times fits 16 bits."""
        return self._in_pairs and not self._in_halves

    def part(self, words: ir.Value, number: int) -> ir.Value:
        if self.parts == 1:
            return words if self.zero else arith.xori(words, vectors.constant(0x80808080, words))
        halves = vectors.recast(words, integer(16))
        shifted = arith.shrui(halves, vectors.constant(number * self.coding.bits, halves))
        mask = vectors.constant(0x00FF if self.coding.bits == 8 else 0x0F0F, halves)
        return vectors.recast(arith.andi(shifted, mask), integer(32))

    def start(self, offset: ir.Value) -> ir.Value:
        """The sums of a group. `offset` makes up for the codes' zero."""
        return vectors.zeros(2 * self.unit.lanes, integer(16)) if self._in_halves else offset

    def add(self, sums: ir.Value, codes: ir.Value, row: ir.Value) -> ir.Value:
        if self.rows.form is Form.HALVES:
            return arith.addi(sums, self._pairs(self.unit.half_pairs, codes, row, 16))
        if self._in_pairs:
            pairs = self._pairs(self.unit.byte_pairs, codes, row, 8)
            return arith.addi(sums, pairs if self._in_halves else self._widened(pairs))
        if self.unit.byte_dot is None:
            return arith.addi(sums, _four_products(codes, row))
        factors = (vectors.recast(each, integer(8)) for each in (codes, row))
        return vectors.intrinsic(self.unit.byte_dot, sums, *factors)

    def finish(self, sums: ir.Value, offset: ir.Value) -> ir.Value:
        return arith.addi(self._widened(sums), offset) if self._in_halves else sums

    @property
    def _in_pairs(self) -> bool:
        unit = self.unit
        return self.rows.form is Form.BYTES and unit.byte_pairs is not None and not unit.byte_dot

    @property
    def _in_halves(self) -> bool:
        """A group puts 16 products of at most 15 and 127 in a lane, which 16 bits can hold."""
        return self._in_pairs and self.coding.bits == 4

    def _widened(self, halves: ir.Value) -> ir.Value:
        return self._pairs(self.unit.half_pairs, halves, vectors.constant(1, halves), 16)

    def _pairs(self, name: str | None, a: ir.Value, b: ir.Value, bits: int) -> ir.Value:
        result = vectors.vector_of(self.unit.lanes * 16 // bits, integer(2 * bits))
        factors = (vectors.recast(each, integer(bits)) for each in (a, b))
        return vectors.intrinsic(name or "", *factors, result=result)


def _four_products(a: ir.Value, b: ir.Value) -> ir.Value:
    """Of bytes with a sign, for a CPU that has no instruction for it."""

    def byte(words: ir.Value, number: int) -> ir.Value:
        top = arith.shli(words, vectors.constant(24 - 8 * number, words))
        return arith.shrsi(top, vectors.constant(24, words))

    return reduce(arith.addi, (arith.muli(byte(a, at), byte(b, at)) for at in range(4)))
