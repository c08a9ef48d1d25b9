"""Weights as signed bytes with one scale for each feature, which is per-channel quantization.

An x86 CPU without VNNI adds up to four products in 16 bits: those of the same half of two
consecutive words. For a file with such a target (`may_saturate`), the scales keep the positive
weights of each such *quad* to a sum of 128, and the negative ones too, so that no input can
saturate it. That costs up to two bits, so any other file uses the whole range of a byte.
"""

import numpy as np

from tilewright.targets.microkernels import NARROW_TERMS
from tilewright.weights.compensation import round_compensating
from tilewright.weights.statistics import Moments

WORD = 4
"""The bytes along K that a kernel reads as one element."""

_LARGEST = 127
_LARGEST_SUM = np.iinfo(np.int16).max // np.iinfo(np.uint8).max


def narrow_terms(runs: np.ndarray) -> int:
    """Counts the products that 16 bits are sure to hold. Words pair up from each row's start."""
    pairs = _quads(runs.astype(np.int16))
    sums = [np.maximum(sign * pairs, 0).sum(-1) for sign in (1, -1)]
    fits = {NARROW_TERMS: [each.sum(-2) for each in sums], 2: sums}
    return next((n for n, x in fits.items() if all(y.max() <= _LARGEST_SUM for y in x)), 0)


def feature_scales(weights: np.ndarray, may_saturate: bool) -> np.ndarray:
    """Returns a scale for each feature of `[feature, run, byte]`."""
    if not may_saturate:
        return np.maximum(np.abs(weights).max((1, 2)) / _LARGEST, np.finfo(np.float32).tiny)
    quads = _quads(weights).reshape(len(weights), -1, 2, 2, 2)
    parts = [quads[:, :, word, :, byte] for word in range(2) for byte in range(2)]
    size, total = sum(map(np.abs, parts)), sum(parts)
    largest = ((size + np.abs(total)) / 2).max((1, 2))
    # Rounding may add a half to each weight of a quad.
    return np.maximum(largest / (_LARGEST_SUM - NARROW_TERMS / 2), np.finfo(np.float32).tiny)


def quantize_features(
    weights: np.ndarray, may_saturate: bool, moments: Moments | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bytes and scales of `[feature, run, byte]`. `moments` are of a run's inputs."""
    scales = feature_scales(weights, may_saturate)
    exact = weights / scales[:, None, None]
    if moments is None:
        return np.rint(exact).astype(np.int8), scales
    runs = exact.reshape(-1, exact.shape[-1])
    # What each quad has left for positive weights, and for negative ones.
    limit = _LARGEST_SUM if may_saturate else np.inf
    room = np.full((runs.shape[1] // WORD + 2, 2, len(runs)), limit, np.float32)

    def nearest(column: int, values: np.ndarray) -> np.ndarray:
        above, below = room[column // (2 * WORD) * 2 + column % WORD // 2]
        whole = np.clip(
            np.rint(values), -np.minimum(below, _LARGEST + 1), np.minimum(above, _LARGEST)
        )
        above -= np.maximum(whole, 0)
        below += np.minimum(whole, 0)
        return whole

    return round_compensating(runs, moments, nearest).astype(np.int8).reshape(exact.shape), scales


def _quads(runs: np.ndarray) -> np.ndarray:
    """Pads and splits the last axis, as `[..., pair of words, word, half, byte]`."""
    padded = np.pad(runs, [*[(0, 0)] * (runs.ndim - 1), (0, -runs.shape[-1] % (2 * WORD))])
    return padded.reshape(*runs.shape[:-1], -1, 2, 2, 2)
