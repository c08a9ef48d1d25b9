"""Contractions with quantized weights: rounding a row to integers, and the register tile.

for each group of 32 along K:
    accumulate the products of the rounded row and the quantized weights, in integers
    multiply by the row's scale and the column's, and add to the f32 accumulators in the scratch
"""

from dataclasses import dataclass

from tilewright.codegen.common import vectors
from tilewright.codegen.common.matrix import Row, Run
from tilewright.codegen.cpu.multipliers import Multiplier
from tilewright.codegen.cpu.tiles import Tile
from tilewright.mlir import arith, emit, ir, memref, vector
from tilewright.mlir.emit import Index, IndexLike
from tilewright.mlir.scalars import Scalar, integer
from tilewright.schedule.packed_once import group_words
from tilewright.schedule.schedules import PANEL
from tilewright.weights.integer_formats import GROUP, ROUNDER

# How far ahead each panel's words and scales are fetched, in cache lines.
_WORDS_AHEAD, _SCALES_AHEAD = 16, 2


def store_group(dot: Multiplier, row: Row, group: Index, values: ir.Value) -> None:
    """Rounds one group of a row, as `round-activations` states, and stores it with its scale.

    The last word is the group's sum times minus the weights' zero point, which the accumulators
    start from. A NaN or an infinity becomes the scale, and so reaches the result.
    """
    i32, f32, per_word = integer(32), ir.F32Type.get(), dot.microkernel.steps
    element = integer(32 // per_word)
    largest, limit = _largest(values, dot.microkernel.may_saturate), 2**element.width // 2 - 1
    rounder = vectors.constant(ROUNDER, values)
    rounded = vector.fma(values, vectors.splat((limit / largest).value, GROUP), rounder)
    whole = arith.subi(vectors.recast(rounded, i32), vectors.recast(rounder, i32))
    span = dot.per_word
    order = sorted(range(GROUP), key=lambda k: (k // span, k % dot.parts))
    narrow = arith.trunci(vectors.like(whole, element), vector.shuffle(whole, whole, order))
    start, count = _start_of(dot, group), GROUP // per_word
    row.store(Run(start, count), vectors.recast(narrow, f32))
    offset = Scalar(vectors.fold(whole, arith.addi)) * -dot.zero
    for skip, each in enumerate([largest * (1 / limit), offset.reinterpret(f32)], count):
        memref.store(each.value, row.buffer, [row.address(start, skip).value])


def _largest(values: ir.Value, with_pairs: bool) -> Scalar:
    """Finds the largest magnitude, `with_pairs` also among neighbours' sums. A NaN wins."""

    def size(each: ir.Value) -> ir.Value:
        bits = vectors.recast(each, integer(32))
        return arith.andi(bits, vectors.constant(0x7FFFFFFF, bits))

    sizes = size(values)
    if with_pairs:
        neighbours = vector.shuffle(values, values, [k ^ 1 for k in range(GROUP)])
        sizes = arith.maxsi(sizes, size(arith.addf(values, neighbours)))
    return Scalar(vectors.fold(sizes, arith.maxsi)).reinterpret(ir.F32Type.get())


def _start_of(dot: Multiplier, group: Index) -> Index:
    return group * group_words(dot.microkernel.steps)


@dataclass(frozen=True)
class IntegerTile:
    tile: Tile
    dot: Multiplier

    def outer_products(self, height: int, width: int, _unroll: int) -> None:
        tile, lanes, f32 = self.tile, self.dot.lanes, ir.F32Type.get()
        assert tile.rhs.quantized is not None
        rows = [tile.lhs.matrix.row(tile.lhs.rows.start, skip) for skip in range(height)]
        columns = [Run(tile.rhs.rows.start, lanes, skip=j * lanes) for j in range(width)]
        slots = [Run(Index(0), lanes, skip=j * lanes) for j in range(width)]
        for i in range(height):
            for slot in slots:
                tile.acc.row(i).store(slot, vectors.zeros(lanes, f32))
        for group in emit.loop(0, tile.lhs.depth.length.ceildiv(GROUP)):
            totals = self._group(group, rows, columns)
            reader = tile.rhs.quantized[1].transposed.row(group)
            for run in columns[:: PANEL // lanes]:
                reader.prefetch(run, _SCALES_AHEAD)
            scales = [reader.load_f32(run) for run in columns]
            for i, row in enumerate(rows):
                own, offset = (
                    self._word(row, group, GROUP // self.dot.microkernel.steps + x) for x in (0, 1)
                )
                for total, scale, slot in zip(totals[i * width :], scales, slots, strict=False):
                    exact = arith.sitofp(scale.type, self.dot.finish(total, offset))
                    factor, acc = arith.mulf(scale, vectors.recast(own, f32)), tile.acc.row(i)
                    acc.store(slot, vector.fma(exact, factor, acc.load(slot)))

    def _group(self, group: Index, rows: list[Row], columns: list[Run]) -> list[ir.Value]:
        """Multiplies one group, in a rolled loop: LLVM would reorder unrolled sums and spill."""
        dot, steps = self.dot, GROUP // self.dot.per_word
        together = len(columns) if len(rows) > 1 else 1

        def step(number: Index, totals: list[ir.Value]) -> list[ir.Value]:
            reader = self.tile.rhs.matrix.transposed.row(group * steps + number)
            for run in columns[:: PANEL // dot.lanes]:
                reader.prefetch(run, _WORDS_AHEAD)
            updated = list(totals)
            # A tile of one row is too wide to hold all its weights, so it loads them one by one.
            for first in range(0, len(columns), together):
                words = [reader.load(run) for run in columns[first : first + together]]
                for part in range(dot.parts):
                    integers = [dot.unpack(each, part) for each in words]
                    for i, row in enumerate(rows):
                        factor = self._word(row, group, number * dot.parts + part)
                        for at, each in enumerate(integers, i * len(columns) + first):
                            updated[at] = dot.add(updated[at], factor, each)
            return updated

        offsets = (self._word(row, group, GROUP // dot.microkernel.steps + 1) for row in rows)
        return emit.accumulate(
            0, steps, 1, [x for x in map(dot.start, offsets) for _ in columns], step
        )

    def _word(self, row: Row, group: Index, number: IndexLike) -> ir.Value:
        word = Scalar(row.scalar(_start_of(self.dot, group) + number)).bits
        return vectors.splat(word.value, self.dot.lanes)
