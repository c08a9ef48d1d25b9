"""Turns a workgroup's accumulators into quads for the epilogue, by way of shared memory.

The epilogue then stays a rolled loop that stores whole lines, whatever a fragment's layout is. The
subgroups that have shared out K are added up on the way.
"""

import math
from collections.abc import Iterator, Sequence
from functools import reduce

from tilewright.codegen.common import vectors
from tilewright.codegen.gpu.matrix import blocks
from tilewright.codegen.gpu.matrix.fragments import Fragments
from tilewright.codegen.gpu.quads import add
from tilewright.codegen.gpu.workgroups import barrier, unravel
from tilewright.mlir import emit, ir, vector
from tilewright.mlir.emit import Index
from tilewright.targets.gpus import QUAD, THREADS
from tilewright.targets.matrix_units import SIDE

_WORD_BYTES = 4
# Columns that a subgroup hands over at a time: a line of 128 bytes once they are rounded.
_COLUMNS = 64


def finished(
    tile: Fragments, totals: Sequence[ir.Value]
) -> Iterator[tuple[Index, Index, list[ir.Value]]]:
    """Loops over the quads that this thread must store, with the totals of each contraction."""
    group, fragment = tile.group, tile.unit.accumulator
    (down, across), (parts, wide, high) = tile.tiles, tile.subgroups
    contractions = len(totals) // (down * across)
    width = math.gcd(tile.variant.nr, max(SIDE, _COLUMNS >> contractions - 1))
    run, count = min(fragment.run, QUAD), width // SIDE
    # The padding puts the rows that lanes write at the same time in different banks.
    pitch = width + (2 * QUAD if run == 2 else QUAD)
    size = contractions * parts * wide * high * SIDE * pitch * _WORD_BYTES
    memory = blocks.allocate(group, tile.unit, size)

    def address(contraction: int, subgroup: Index, row: Index, column: Index) -> Index:
        line = (subgroup + contraction * parts * wide * high) * SIDE + row
        return memory + (line * pitch + column) * _WORD_BYTES

    def hand_over(number: int) -> None:
        row, column = tile.own(fragment)
        for contraction in range(contractions):
            first = contraction * down * across + number * count
            for j, total in enumerate(totals[first : first + count]):
                for at, (below, beside) in list(enumerate(fragment.elements))[::run]:
                    position = row + below, column + j * SIDE + beside
                    values = vector.shuffle(total, total, range(at, at + run))
                    blocks.store(address(contraction, group.subgroup, *position), values)

    def total(contraction: int, subgroup: Index, row: Index, column: Index) -> ir.Value:
        quad, owners = vectors.vector_of(QUAD, tile.accumulator), wide * high
        shares = (address(contraction, subgroup + x * owners, row, column) for x in range(parts))
        return reduce(add, [blocks.load(each, quad) for each in shares])

    rounds, shape = down * across // count, (wide * high, SIDE, width // QUAD)
    for number in emit.loop(0, rounds):
        barrier()
        emit.specialize(number, range(rounds), hand_over)
        barrier()
        i, j = unravel(number, (down, across // count))
        for first in emit.loop(0, math.prod(shape), THREADS):
            for _ in emit.when(
                math.prod(shape) % THREADS == 0 or first + group.thread < math.prod(shape)
            ):
                subgroup, row, quad = unravel(first + group.thread, shape)
                top, left, _k = tile.corner(subgroup)
                quads = [total(x, subgroup, row, quad * QUAD) for x in range(contractions)]
                yield top + i * tile.row_step(1) + row, left + j * width + quad * QUAD, quads
