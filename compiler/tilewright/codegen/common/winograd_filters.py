"""Recovers 3x3 filters from Winograd's form, which is the only form in which they are stored.

A tile whose transforms meet a NaN or an infinity is convolved again directly. An infinite input
shows whether a tap is positive, negative or zero, so the recovery has to keep that exactly,
although it rounds. It takes a tap that is within its rounding error for zero, and `separate_taps`
moves every other tap out of that range beforehand.
"""

from collections.abc import Callable
from functools import cache, reduce

import numpy as np

from tilewright.analysis.cook_toom import transforms
from tilewright.codegen.common import vectors
from tilewright.mlir import arith, ir, math

# A tap is a sum of at most four stored terms. Rounding them and their sum loses at most three
# units of 2**-24 of the terms' total size.
_ROUNDING = 4 * 2.0**-24
# With taps of at least this size, no stored term loses digits to underflow.
_LEAST_TAP = 2.0**-100
# If the largest tap is in this range, `_LEAST_TAP` is negligible and no stored term overflows.
_USUAL_SIZES = 2.0**-60, 2.0**60


def is_recoverable(filters: np.ndarray) -> bool:
    """Tells whether the filters are finite, and neither extremely large nor extremely small."""
    return _USUAL_SIZES[0] < float(np.abs(filters).max()) < _USUAL_SIZES[1]


def separate_taps(filters: np.ndarray, tile: int) -> np.ndarray:
    """Raises the rare taps of `[tap, filter]` that rounding would confuse with zero.

    Such a tap changes by a few millionths of the others in its filter.
    """
    matrices, sizes = transforms(tile), np.abs(filters)
    terms = np.abs(matrices.recovery) @ np.abs(matrices.filters)
    least = (2 * _ROUNDING * np.kron(terms, terms)).astype(np.float32) @ sizes
    return np.maximum(np.maximum(sizes, _LEAST_TAP), least) * np.sign(filters)


def recover_taps(tile: int, read: Callable[[int, int], ir.Value]) -> list[ir.Value]:
    """Computes the nine taps, row by row. `read` loads the stored element at a pair of points."""
    matrix, stored = transforms(tile).recovery, cache(read)

    def tap(factors: np.ndarray) -> ir.Value:
        """Sums stored elements times factors, which are zero or differ only in their signs."""
        first, *rest = (tuple(map(int, each)) for each in np.argwhere(factors))
        total = stored(*first)
        for each in rest:
            add = arith.addf if factors[each] == factors[first] else arith.subf
            total = add(total, stored(*each))
        size = reduce(arith.addf, (math.absf(stored(*each)) for each in (first, *rest)))
        error = arith.mulf(size, vectors.constant(_ROUNDING, size))
        is_zero = arith.cmpf(arith.CmpFPredicate.OLE, math.absf(total), error)
        scaled = arith.mulf(total, vectors.constant(factors[first], total))
        return arith.select(is_zero, vectors.constant(0, total), scaled)

    return [tap(np.outer(row, column)) for row in matrix for column in matrix]
