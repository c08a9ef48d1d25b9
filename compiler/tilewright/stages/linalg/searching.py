"""Lowers sorting and searching of integer keys in the rows of a matrix. Both bisect."""

from collections.abc import Callable

from tilewright.mlir import emit, ir, math, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.primitive import Primitive, clamped, in_memory, loop_index, position, read
from tilewright.mlir.scalars import Scalar, repeat, where
from tilewright.mlir.structured import Operand


def searchsorted(op: Primitive) -> ir.Value:
    """How many keys of its row are less than each query."""
    keys, queries = in_memory(op.inputs[0]), op.inputs[1]
    length = tensors.size(keys, 1)
    rounds = _bit_length(Scalar.of_index(length))

    def count(query: Scalar) -> Scalar:
        row = loop_index(0)
        return _bisect(
            rounds,
            query.like(0),
            Scalar.of_index(length),
            lambda at: read(keys, [row, clamped(at, length)]) < query,
        )

    return op.tabulate([Operand(queries, op.axes)], count)


def argsort(op: Primitive) -> ir.Value:
    """A stable merge sort. IREE's own sort takes quadratic time.

    Each pass merges runs of twice the width. Every element finds its source by itself, so a pass
    is one parallel loop.
    """
    keys, length = in_memory(op.inputs[0]), op.sizes[1]
    total = Scalar.of_index(length)

    def merge(level: Index, state: list[ir.Value]) -> list[ir.Value]:
        width = total.like(1) << Scalar.of_index(level)

        def element() -> Scalar:
            row, rank = loop_index(0), position(1) & (2 * width - 1)
            left = position(1) - rank
            right, end = (left + width).min(total), (left + 2 * width).min(total)

            def source(at: Scalar) -> Scalar:
                return read(state[0], [row, clamped(at, length)])

            def precedes(a: Scalar, b: Scalar) -> Scalar:
                first, second = (read(keys, [row, source(at).to_index().value]) for at in (a, b))
                return first <= second

            # How many of the elements before this one come from the left run.
            taken = _bisect(
                level + 1,
                (rank - (end - right)).max(0),
                rank.min(right - left),
                lambda count: precedes(left + count, right + rank - 1 - count),
            )
            a, b = left + taken, right + rank - taken
            return source(where((a < right) & ((b >= end) | precedes(a, b)), a, b))

        return [op.tabulate([], element)]

    unsorted = in_memory(op.tabulate([], lambda: position(1)))
    return emit.accumulate(0, _bit_length((total - 1).max(0)), 1, [unsorted], merge)[0]


def _bit_length(number: Scalar) -> Index:
    return (64 - number.call(math.ctlz)).to_index()


def _bisect(rounds: Index, low: Scalar, high: Scalar, holds: Callable[[Scalar], Scalar]) -> Scalar:
    """The first place from `low` where `holds` fails, or `high`."""

    def halve(_round: Scalar, low: Scalar, high: Scalar) -> list[Scalar]:
        middle = (low + high) >> 1
        is_above = (low < high) & holds(middle)
        return [where(is_above, middle + 1, low), where(is_above, high, middle)]

    return repeat(rounds, [low, high], halve)[0]
