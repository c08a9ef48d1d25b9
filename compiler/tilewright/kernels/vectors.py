"""Operations on whole registers."""

from collections.abc import Sequence

from tilewright.mlir import arith, ir, tensors, vector
from tilewright.mlir.emit import Index


def vector_of(width: int, element: ir.Type) -> ir.VectorType:
    return ir.VectorType.get([width], element)


def splat(scalar: ir.Value, width: int) -> ir.Value:
    return vector.broadcast(vector_of(width, scalar.type), scalar)


def zeros(width: int, element: ir.Type) -> ir.Value:
    return splat(tensors.zero(element), width)


def first_lanes(count: Index, width: int) -> ir.Value:
    """A mask. Its comparison is on 32 bits, so that it takes one register and not two."""
    i32 = ir.IntegerType.get_signless(32)
    lanes = arith.index_castui(
        vector_of(width, i32), vector.step(vector_of(width, ir.IndexType.get()))
    )
    limit = splat(arith.index_castui(i32, count.value), width)
    return arith.cmpi(arith.CmpIPredicate.slt, lanes, limit)


def transpose(square: Sequence[ir.Value]) -> list[ir.Value]:
    """Transposes a square of f32 registers, by the shuffles that every target has."""
    rows, width = list(square), len(square)

    def exchange(distance: int, low: list[int], high: list[int]) -> None:
        for a in (i for i in range(width) if not i & distance):
            pair = rows[a], rows[a + distance]
            rows[a], rows[a + distance] = vector.shuffle(*pair, low), vector.shuffle(*pair, high)

    # Within each 128 bits: interleave elements, then pairs of them.
    quads = range(0, width, 4)
    for distance, picks in ((1, (0, width, 1, width + 1)), (2, (0, 1, width, width + 1))):
        low = [quad + pick for quad in quads for pick in picks]
        exchange(distance, low, [lane + 2 for lane in low])
    rows = [rows[quad + i] for quad in quads for i in (0, 2, 1, 3)]
    # Across registers: take the even groups of 128 bits, and the odd ones.
    even = [start + lane for start in range(0, 2 * width, 8) for lane in range(4)]
    for distance in (4, 8):
        if distance < width:
            exchange(distance, even, [lane + 4 for lane in even])
    return rows


def sum_each(registers: Sequence[ir.Value]) -> ir.Value:
    """A vector of the sums of a power of two of registers, at about one addition for each."""

    def add_pairs(a: ir.Value, b: ir.Value, count: int) -> ir.Value:
        even, odd = (vector.shuffle(a, b, range(first, count, 2)) for first in (0, 1))
        return arith.addf(even, odd)

    level, width = list(registers), registers[0].type.shape[0]
    while len(level) > 1:
        level = [add_pairs(a, b, 2 * width) for a, b in zip(level[::2], level[1::2], strict=True)]
    (total,) = level
    while width > len(registers):
        total, width = add_pairs(total, total, width), width // 2
    return total
