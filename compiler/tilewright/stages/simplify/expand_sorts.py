"""Replaces top-k on a GPU by a stable merge sort. IREE's own sorts take quadratic time.

    %keys, %places = iree_linalg_ext.topk ins(%rows)

becomes

    %all = scf.for %level = 0 to %levels iter_args(%order = %iota) { linalg.generic }
    %places = tensor.extract_slice %all

Each pass merges runs of twice the width. Every element finds its source by itself, so a pass is one
parallel loop.
"""

from collections.abc import Callable

from tilewright.analysis.affinities import Affinities
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import emit, ir, ops, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.extensions import TOP_K, as_top_k
from tilewright.mlir.scalars import Scalar, integer, where
from tilewright.mlir.structured import Operand, generic
from tilewright.numerics.bisection import bisect, bit_length
from tilewright.patterns.primitive import clamped, in_memory, loop_index, position, read


def expand_sorts(unit: Unit, _options: Options) -> None:
    affinities = Affinities(unit.op)
    found = [op for op in ops.walk(unit.op, TOP_K) if not affinities.cpus(op)]
    for top in filter(None, map(as_top_k, found)):
        with ops.before(top.op):
            count = tensors.size(top.op.operands[2], 1)
            first = tensors.narrow(_merge_sort(in_memory(top.keys)), 1, 0, count)
            first = tensors.cast(first, tensors.static_shape(top.indices))
        top.indices.replace_all_uses_with(first)
        top.op.erase()


def _merge_sort(keys: ir.Value) -> ir.Value:
    sizes = tensors.shape(keys)
    total = Scalar.of_index(length := sizes[1])

    def tabulate(element: Callable[[], Scalar]) -> ir.Value:
        blank = Operand(tensors.empty(sizes, integer(32)), (0, 1))
        return generic([], blank, lambda _: element().to(integer(32)).value)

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
            taken = bisect(
                level + 1,
                (rank - (end - right)).max(0),
                rank.min(right - left),
                lambda count: precedes(left + count, right + rank - 1 - count),
            )
            a, b = left + taken, right + rank - taken
            return source(where((a < right) & ((b >= end) | precedes(a, b)), a, b))

        return [tabulate(element)]

    unsorted = in_memory(tabulate(lambda: position(1)))
    return emit.accumulate(0, bit_length((total - 1).max(0)), 1, [unsorted], merge)[0]
