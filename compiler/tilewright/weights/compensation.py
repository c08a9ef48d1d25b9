"""Rounds a weight so as to keep its layer's output, in the manner of GPTQ.

The columns are rounded in turn. Each one's error is made up for by the columns that are still to
come, as far as their inputs correlate with its own.
"""

from collections.abc import Callable

import numpy as np

from tilewright.weights.statistics import Moments

# Errors reach the columns of one batch one by one, and all later columns in one matmul.
_BATCH = 64
# This share of the mean square is added to each input's, which keeps the matrix invertible.
_DAMPING = 0.01


def round_compensating(
    matrix: np.ndarray, moments: Moments, nearest: Callable[[int, np.ndarray], np.ndarray]
) -> np.ndarray:
    """Rounds a matrix by `nearest`, which maps a column's number and values to storable ones."""
    result, first = np.zeros(matrix.shape[::-1], np.float32), 0
    for block in moments.blocks:
        # The inputs that matter most come first, while many columns can make up for them.
        order = np.argsort(-np.diag(block), kind="stable")
        shares = _shares(block[np.ix_(order, order)], moments.rows)
        columns = first + order
        wanted = np.ascontiguousarray(matrix.T[columns], np.float32)
        errors = np.empty_like(wanted)
        for start in range(0, len(order), _BATCH):
            batch = wanted[start : start + _BATCH]
            batch = batch + shares[start : start + _BATCH, :start] @ errors[:start]
            for at, values in enumerate(batch, start):
                values = values + shares[at, start:at] @ errors[start:at]
                result[columns[at]] = nearest(columns[at], values)
                errors[at] = wanted[at] - result[columns[at]]
        first += len(block)
    return result.T


def _shares(moments: np.ndarray, rows: int) -> np.ndarray:
    """Returns the share of each earlier column's error that a column takes on: an LDL factor.

    With few rows for their number, inputs correlate by chance, so that is trusted less.
    """
    squares = np.maximum(np.diag(moments), 0).astype(np.float64)
    doubt = len(moments) / (len(moments) + rows)
    damped = moments * (1 - doubt)
    damped = damped.astype(np.float64)
    np.fill_diagonal(damped, squares + _DAMPING * (squares.mean() or 1))
    factor = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    return np.ascontiguousarray((factor / np.diag(factor)).T, np.float32)
