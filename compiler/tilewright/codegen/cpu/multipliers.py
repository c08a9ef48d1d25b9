"""Emits the microkernels of `targets.microkernels`, and brings their operands into registers.

A word of the right-hand side may hold more steps of K than the instruction takes. It is then
unpacked into several *parts*, each of which meets its own word of the left-hand side.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tilewright.codegen.common import vectors
from tilewright.codegen.common.matrix import Matrix, Row, Run
from tilewright.mlir import arith, ir, vector
from tilewright.mlir.scalars import Builder, integer
from tilewright.schedule.schedules import PANEL
from tilewright.targets import VectorUnit
from tilewright.targets.microkernels import FMA, Microkernel
from tilewright.weights.integer_formats import IntegerFormat


@dataclass(frozen=True)
class Multiplier:
    microkernel: Microkernel
    lanes: int
    per_word: int = 1
    """The number of steps of K in a word of the right-hand side."""
    int_format: IntegerFormat | None = None
    is_woven: bool = False
    """Whether two vectors share a panel of bf16, in the order that is cheapest to widen."""

    @staticmethod
    def of_words(microkernel: Microkernel, unit: VectorUnit) -> "Multiplier":
        """Makes the multiplier for operands that are words of two bf16, or of four bytes."""
        return Multiplier(microkernel, unit.lanes, 4 if microkernel.accumulator == "i32" else 2)

    @staticmethod
    def of_floats(lhs: Matrix, rhs: Matrix, unit: VectorUnit, width: int = 1) -> "Multiplier":
        """Chooses the multiplier for floats, in a tile that is `width` vectors wide."""
        if (own := unit.microkernel(str(lhs.element), str(rhs.element))) and own.steps == 1:
            return Multiplier(own, unit.lanes)
        is_panel = rhs.rows.is_tiled and isinstance(rhs.element, ir.BF16Type)
        return Multiplier(FMA, unit.lanes, is_woven=is_panel and _weaves(unit, width))

    @staticmethod
    def of_integers(row_type: str, int_format: IntegerFormat, unit: VectorUnit) -> "Multiplier":
        microkernel = unit.microkernel(row_type, f"i{int_format.bits}")
        assert microkernel is not None
        return Multiplier(microkernel, unit.lanes, int_format.per_word, int_format)

    @property
    def parts(self) -> int:
        return self.per_word // self.microkernel.steps

    @property
    def halves(self) -> int:
        """The number of accumulators that one register of the right-hand side serves."""
        return 2 if self.microkernel.lhs == "f16" else 1

    @property
    def widens(self) -> bool:
        """Whether the operands are floats that must be converted to f32."""
        return self.per_word == 1 and self.microkernel is FMA

    @property
    def zero(self) -> int:
        """The integer that `unpack` returns for a quantized weight of zero."""
        assert self.int_format is not None
        return self.int_format.zero if self.microkernel.is_unsigned or self.parts > 1 else 0

    def broadcast(self, element: ir.Value, part: int) -> ir.Value:
        """Broadcasts a float or a word of the left-hand side to a register."""
        if self.widens:
            element = vectors.to_f32(element)
        words = vectors.splat(element, self.halves * self.lanes)
        if self._widens_bytes:
            return _bytes_as_i16(words, part, arith.shrui)
        return self.unpack(words, part)

    @property
    def _widens_bytes(self) -> bool:
        return self.microkernel.lhs == "u8" and self.parts > 1

    def load(self, reader: Row, runs: Sequence[Run], part: int) -> list[ir.Value]:
        """Loads the registers for the first of these right-hand runs, or for the first two."""
        first = runs[0]
        if self.is_woven:
            return vectors.widen_woven(reader.load(replace(first, width=PANEL)))
        if self.halves == 1:
            load = reader.load_f32 if self.widens else reader.load
            return [self.unpack(load(first), part)]
        if len(runs) > 1:
            return [reader.load(replace(first, width=2 * self.lanes))] * 2
        last = reader.load(first)
        return [vector.shuffle(last, last, range(2 * self.lanes))]

    def unpack(self, words: ir.Value, part: int) -> ir.Value:
        if self._widens_bytes:
            return _bytes_as_i16(words, part, arith.shrsi)
        if self.int_format is None:
            return words if self.parts == 1 else _bf16_as_f32(words, part)
        if self.parts == 1:
            return words if self.zero else arith.xori(words, vectors.constant(0x80808080, words))
        halves = vectors.recast(words, integer(16))
        shifted = arith.shrui(halves, vectors.constant(part * self.int_format.bits, halves))
        mask = vectors.constant(0x00FF if self.int_format.bits == 8 else 0x0F0F, halves)
        return vectors.recast(arith.andi(shifted, mask), integer(32))

    def add(self, acc: ir.Value, lhs: ir.Value, rhs: ir.Value, position: int = 0) -> ir.Value:
        """Adds one product to the accumulator at this `position` in the tile's row."""
        return _EMITTERS[self.microkernel.emitter](self.microkernel, acc, lhs, rhs, position)

    def in_order(self, acc: list[ir.Value]) -> list[ir.Value]:
        if not self.is_woven:
            return acc
        pairs = zip(acc[::2], acc[1::2], strict=True)
        return [each for pair in pairs for each in vectors.unweave(*pair)]

    def start(self, offset: ir.Value) -> ir.Value:
        """Returns the initial integer accumulator. `offset` makes up for the weights' `zero`."""
        is_narrow = self.microkernel.accumulator == "i16"
        return vectors.zeros(2 * self.lanes, integer(16)) if is_narrow else offset

    def finish(self, acc: ir.Value, offset: ir.Value) -> ir.Value:
        is_narrow = self.microkernel.accumulator == "i16"
        return arith.addi(widened(self.microkernel, acc), offset) if is_narrow else acc


def _weaves(unit: VectorUnit, width: int) -> bool:
    return 2 * unit.lanes == PANEL and width % 2 == 0


def _bf16_as_f32(words: ir.Value, part: int) -> ir.Value:
    bits = vectors.recast(words, integer(32))
    if part:
        bits = arith.andi(bits, vectors.constant(0xFFFF0000, bits))
    else:
        bits = arith.shli(bits, vectors.constant(16, bits))
    return vectors.recast(bits, ir.F32Type.get())


def _bytes_as_i16(words: ir.Value, part: int, shift_right: Builder) -> ir.Value:
    """Widens the even bytes (part 0) or the odd ones (part 1) to i16."""
    halves = vectors.recast(words, integer(16))
    eight = vectors.constant(8, halves)
    return shift_right(halves if part else arith.shli(halves, eight), eight)


def _fma(_row: Microkernel, acc: ir.Value, lhs: ir.Value, rhs: ir.Value, _at: int) -> ir.Value:
    return vector.fma(lhs, rhs, acc)


def _dot(row: Microkernel, acc: ir.Value, lhs: ir.Value, rhs: ir.Value, _at: int) -> ir.Value:
    return vectors.intrinsic(row.intrinsic, acc, *typed_operands(row, lhs, rhs))


def _halves(row: Microkernel, acc: ir.Value, lhs: ir.Value, rhs: ir.Value, at: int) -> ir.Value:
    """Multiplies and adds one half of the lanes. The instruction named with a 2 takes the upper."""
    return vectors.intrinsic(f"{row.intrinsic}{'2' if at % 2 else ''}", acc, rhs, lhs)


def _pairs(row: Microkernel, acc: ir.Value, lhs: ir.Value, rhs: ir.Value, _at: int) -> ir.Value:
    pairs = add_pairs(row.intrinsic, *typed_operands(row, lhs, rhs))
    return arith.addi(acc, pairs if pairs.type == acc.type else widened(row, pairs))


def _shifts(_row: Microkernel, acc: ir.Value, lhs: ir.Value, rhs: ir.Value, _at: int) -> ir.Value:
    def byte(words: ir.Value, number: int) -> ir.Value:
        top = arith.shli(words, vectors.constant(24 - 8 * number, words))
        return arith.shrsi(top, vectors.constant(24, words))

    products = (arith.muli(byte(rhs, number), byte(lhs, number)) for number in range(4))
    return arith.addi(acc, reduce(arith.addi, products))


def typed_operands(row: Microkernel, lhs: ir.Value, rhs: ir.Value) -> list[ir.Value]:
    """Casts and orders the operands for the instruction. On x86 the unsigned one comes first."""
    element = ir.BF16Type.get() if row.lhs == "bf16" else integer(32 // row.steps)
    return [vectors.recast(x, element) for x in ((rhs, lhs) if row.is_unsigned else (lhs, rhs))]


def widened(row: Microkernel, halves: ir.Value) -> ir.Value:
    return add_pairs(row.widening, halves, vectors.constant(1, halves))


def add_pairs(intrinsic: str | None, a: ir.Value, b: ir.Value) -> ir.Value:
    """Multiplies integers, and adds neighbouring products in twice as many bits."""
    bits = a.type.element_type.width
    result = vectors.vector_of(a.type.shape[0] // 2, integer(2 * bits))
    return vectors.intrinsic(intrinsic, a, b, result=result)


_EMITTERS: dict[str, Callable[[Microkernel, ir.Value, ir.Value, ir.Value, int], ir.Value]] = {
    each.__name__.removeprefix("_"): each for each in (_fma, _dot, _halves, _pairs, _shifts)
}
