"""Lowers sorting and searching of integer keys in the rows of a matrix."""

from tilewright.mlir import ir, tensors
from tilewright.mlir.extensions import build_top_k
from tilewright.mlir.scalars import Scalar
from tilewright.mlir.structured import Operand
from tilewright.numerics.bisection import bisect, bit_length
from tilewright.patterns.primitive import Primitive, clamped, in_memory, loop_index, read


def searchsorted(op: Primitive) -> ir.Value:
    """Counts for each query the keys in its row that are less, by binary search."""
    keys, queries = in_memory(op.inputs[0]), op.inputs[1]
    length = tensors.size(keys, 1)
    rounds = bit_length(Scalar.of_index(length))

    def count(query: Scalar) -> Scalar:
        row = loop_index(0)
        return bisect(
            rounds,
            Scalar.of_index(0),
            Scalar.of_index(length),
            lambda at: read(keys, [row, clamped(at, length)]) < query,
        )

    return op.tabulate([Operand(queries, op.axes)], count)


def argsort(op: Primitive) -> ir.Value:
    """Returns each row's indices in sorted order, as many as the result has columns."""
    indices = build_top_k(op.inputs[0], op.sizes)
    return op.tabulate([Operand(indices, op.axes)], lambda index: index.to(op.element))
