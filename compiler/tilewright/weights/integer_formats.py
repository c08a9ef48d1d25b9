"""Weights as small integers, with a scale for each group of 32 along K.

A weight is `(quantized - zero) * scale`. The quantized values of one row fill words of 32 bits from
the lowest bit up, and the words lie in panels, as floats do: `[panels, words along K, 16]`.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tilewright.weights.compensation import round_compensating
from tilewright.weights.statistics import Moments
from tilewright_runtime.system.threads import usable_cpus

GROUP = 32
ROUNDER = 1.5 * 2**23
"""Adding this to an f32 rounds it to a whole number, and leaves that in the lowest bits."""
# Rows are quantized this many elements at a time, which stay in the cache through the search.
_CHUNK = 1 << 17
# The candidate scales put a group's largest element this far past the lowest integer. With 4 bits,
# clipping it buys a finer scale for the rest. With 8, some scales happen to fit a group better.
_OVERSHOOTS = {4: (-1.0, -0.6, -0.3, 0.0, 0.3, 0.6, 1.0, 1.5), 8: (-3.2, -2.4, -1.6, -0.8, 0.0)}

# A column's error counts once for itself, and so many times if its input is as large as the median
# one. The first part keeps an input that the examples leave quiet from counting for nothing.
_MEDIAN_IMPORTANCE = 10


@dataclass(frozen=True)
class IntegerFormat:
    bits: int

    @property
    def zero(self) -> int:
        return 1 << self.bits - 1

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    def bytes_for(self, rows: int, depth: int) -> int:
        return rows * -(-depth // GROUP) * (GROUP * self.bits // 8 + 2)

    def encode(
        self, matrix: np.ndarray, moments: Moments | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the words and the bf16 scales of each row, padded with zeros to whole groups.

        With the `moments` of its inputs, it keeps the products close, and not each weight.
        """
        rows, depth = matrix.shape
        count, chunk = -(-depth // GROUP), max(1, _CHUNK // depth)
        stored = np.empty((rows, count * GROUP), np.uint8)
        scales = np.empty((rows, count), ml_dtypes.bfloat16)
        importance = grouped(_importance(moments)[None]) if moments else None

        def encode_rows(start: int) -> None:
            part = matrix[start : start + chunk]
            repeated = None if importance is None else np.tile(importance, len(part))
            codes, best = self._search(grouped(part), repeated)
            stored[start : start + chunk] = (codes + self.zero).T.reshape(len(part), -1)
            scales[start : start + chunk] = best.reshape(-1, count)

        with ThreadPoolExecutor(len(usable_cpus())) as pool:
            list(pool.map(encode_rows, range(0, rows, chunk)))
        if moments:
            stored[:, :depth] = self._compensated(matrix, scales, moments) + self.zero
        packed = stored[:, ::2] | stored[:, 1::2] << 4 if self.bits == 4 else stored
        return packed.view("<i4"), scales

    def decode(self, words: np.ndarray, scales: np.ndarray) -> np.ndarray:
        shifted = words[..., None] >> np.arange(0, 32, self.bits)
        codes = (shifted & 2 * self.zero - 1).reshape(len(words), -1) - self.zero
        return codes * scales.astype(np.float32).repeat(GROUP, 1)

    def _compensated(self, matrix: np.ndarray, scales: np.ndarray, moments: Moments) -> np.ndarray:
        by_group = np.ascontiguousarray(scales.T, np.float32)
        inverses = 1 / np.where(by_group == 0, np.inf, by_group)

        def nearest(column: int, values: np.ndarray) -> np.ndarray:
            return self._nearest(values * inverses[column // GROUP]) * by_group[column // GROUP]

        rounded = round_compensating(matrix, moments, nearest).T
        return np.rint(rounded * inverses.repeat(GROUP, 0)[: len(rounded)]).T

    def _search(
        self, groups: np.ndarray, importance: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Tries several scales for each group, and keeps that with the least squared error."""
        low, high = groups.min(0), groups.max(0)
        extreme = np.where(high > -low, high, low)
        # In units of the extreme, no square overflows. It gets the code farthest from zero.
        unit = np.where(np.abs(extreme) < np.finfo(np.float32).tiny, 1, extreme)
        relative = groups / unit
        best, least = np.zeros_like(unit), np.full_like(unit, np.inf)
        for overshoot in _OVERSHOOTS[self.bits]:
            codes = self._nearest(relative * np.float32(-self.zero - overshoot))
            weighted = codes if importance is None else codes * importance
            fitted = _dot(weighted, relative) / np.maximum(_dot(weighted, codes), 1)
            scale = (fitted * unit).astype(ml_dtypes.bfloat16).astype(np.float32)
            codes *= scale / unit
            codes -= relative
            error = _dot(codes if importance is None else codes * importance, codes)
            best, least = np.where(error < least, scale, best), np.minimum(error, least)
        return self._nearest(groups / np.where(best == 0, 1, best)), best

    def _nearest(self, values: np.ndarray) -> np.ndarray:
        return np.clip(np.rint(values, out=values), -self.zero, self.zero - 1, out=values)


def grouped(matrix: np.ndarray) -> np.ndarray:
    """Converts to f32 with a column for each group, since numpy is slow along short rows."""
    padded = np.pad(matrix.astype(np.float32), [(0, 0), (0, -matrix.shape[1] % GROUP)])
    return np.ascontiguousarray(padded.reshape(-1, GROUP).T)


def _importance(moments: Moments) -> np.ndarray:
    """Returns the factor, at least 1, by which each column's squared error counts."""
    squares = moments.mean_squares
    return 1 + _MEDIAN_IMPORTANCE * squares / (float(np.median(squares)) or 1)


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", a, b)
