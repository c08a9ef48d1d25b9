"""Emits the microkernels that take two words along K at once.

Each function adds one outer product to a tile's accumulators. It loads a word where it first needs
it, which keeps the live values within the registers.
"""

from collections.abc import Callable
from functools import cache, reduce

from tilewright.codegen.common import vectors
from tilewright.codegen.cpu.multipliers import add_pairs, typed_operands, widened
from tilewright.mlir import arith, ir, vector
from tilewright.targets.microkernels import Microkernel

Accumulators = list[list[ir.Value]]
"""A tile's accumulators, by row and then by vector of columns."""

Words = Callable[[int, int], ir.Value]
"""Loads a register, given a row or a vector of columns, and one of the words."""

_LOW_WORDS, _HIGH_WORDS = [0, 4, 1, 5], [2, 6, 3, 7]
_LOW_HALVES, _HIGH_HALVES = [0, 1, 4, 5], [2, 3, 6, 7]


def add_product(row: Microkernel, acc: Accumulators, lhs: Words, rhs: Words) -> Accumulators:
    emitter = _two_by_two if pairs_rows(row) else _quads
    return emitter(row, acc, cache(lhs), cache(rhs))


def exchanged(row: Microkernel, acc: Accumulators) -> Accumulators:
    """Swaps the accumulators between the order that `add_product` keeps and the usual one."""
    result = list(acc)
    for i in range(0, len(acc) - 1 if pairs_rows(row) else 0, 2):
        result[i : i + 2] = (
            [vector.shuffle(*pair, halves) for pair in zip(acc[i], acc[i + 1], strict=True)]
            for halves in (_LOW_HALVES, _HIGH_HALVES)
        )
    return result


def pairs_rows(row: Microkernel) -> bool:
    return row.emitter == "two_by_two"


def _quads(row: Microkernel, acc: Accumulators, lhs: Words, rhs: Words) -> Accumulators:
    """Adds the pairs of products from both words in 16 bits, and only then widens them."""

    def add(total: ir.Value, i: int, j: int) -> ir.Value:
        operands = (typed_operands(row, lhs(i, word), rhs(j, word)) for word in range(row.words))
        narrow = reduce(arith.addi, (add_pairs(row.intrinsic, *each) for each in operands))
        return arith.addi(total, widened(row, narrow))

    return [[add(total, i, j) for j, total in enumerate(totals)] for i, totals in enumerate(acc)]


def _two_by_two(row: Microkernel, acc: Accumulators, lhs: Words, rhs: Words) -> Accumulators:
    """Multiplies two rows by two columns in each instruction, as Arm's smmla and bfmmla do.

    For a pair of rows, the first accumulator has the lower two columns of both, and the second the
    upper two.
    """

    def add(using: Microkernel, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        return vectors.intrinsic(using.intrinsic, total, *typed_operands(using, a, b))

    @cache
    def two_rows(i: int) -> ir.Value:
        first, second = (vector.shuffle(lhs(x, 0), lhs(x, 1), _LOW_WORDS) for x in (i, i + 1))
        return vector.shuffle(first, second, _LOW_HALVES)

    assert row.single is not None
    result, paired = [list(each) for each in acc], len(acc) // 2 * 2
    for j in range(len(acc[0])):
        columns = [vector.shuffle(rhs(j, 0), rhs(j, 1), x) for x in (_LOW_WORDS, _HIGH_WORDS)]
        for i in range(paired):
            result[i][j] = add(row, acc[i][j], two_rows(i - i % 2), columns[i % 2])
        for word in range(row.words if paired < len(acc) else 0):
            result[-1][j] = add(row.single, result[-1][j], lhs(paired, word), rhs(j, word))
    return result
