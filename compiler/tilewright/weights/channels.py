"""Weights as signed bytes with one scale for each feature, which is per-channel quantization.

A CPU without a dot product of bytes adds up to four products in 16 bits: those of the same half of
two consecutive words. The scales keep the positive weights of each such *quad* to a sum of 128, and
the negative ones too, so that no input can saturate it. Every target gets the same integers.
"""

import numpy as np

from tilewright.core.statistics import Moments
from tilewright.targets.microkernels import NARROW_TERMS
from tilewright.weights.compensation import round_compensating

WORD = 4
"""The bytes along K that a kernel reads as one element."""

_LARGEST = 127
# In steps: a few roundings in f32 stay below this. So many elements rule out most wrong scales.
_OFF_THE_GRID, _GLANCE = 1e-4, 16
_LARGEST_SUM = np.iinfo(np.int16).max // np.iinfo(np.uint8).max


def narrow_terms(runs: np.ndarray) -> int:
    """How many products 16 bits are sure to hold. Words pair up from the start of each row."""
    pairs = _quads(runs.astype(np.int16))
    sums = [np.maximum(sign * pairs, 0).sum(-1) for sign in (1, -1)]
    fits = {NARROW_TERMS: [each.sum(-2) for each in sums], 2: sums}
    return next((n for n, x in fits.items() if all(y.max() <= _LARGEST_SUM for y in x)), 0)


def feature_scales(weights: np.ndarray) -> np.ndarray:
    """For `[feature, run, step]`. Rounding may add half a step to each of a quad's weights."""
    quads = _quads(weights).reshape(len(weights), -1, 2, 2, 2)
    parts = [quads[:, :, word, :, byte] for word in range(2) for byte in range(2)]
    size, total = sum(map(np.abs, parts)), sum(parts)
    largest = ((size + np.abs(total)) / 2).max((1, 2))
    return np.maximum(largest / (_LARGEST_SUM - NARROW_TERMS / 2), np.finfo(np.float32).tiny)


def quantize_features(
    weights: np.ndarray, moments: Moments | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The bytes and the scales of `[feature, run, step]`. `moments` are those of a run's inputs."""
    scales = feature_scales(weights)
    exact = weights / scales[:, None, None]
    if moments is None:
        return np.rint(exact).astype(np.int8), scales
    runs = exact.reshape(-1, exact.shape[-1])
    # What each quad has left for positive weights, and for negative ones.
    room = np.full((runs.shape[1] // WORD + 2, 2, len(runs)), _LARGEST_SUM, np.float32)

    def nearest(step: int, values: np.ndarray) -> np.ndarray:
        above, below = room[step // (2 * WORD) * 2 + step % WORD // 2]
        whole = np.clip(np.rint(values), -below, np.minimum(above, _LARGEST))
        above -= np.maximum(whole, 0)
        below += np.minimum(whole, 0)
        return whole

    return round_compensating(runs, moments, nearest).astype(np.int8).reshape(exact.shape), scales


def exact_integers(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """If each of `[group, feature, ...]` is bytes times one scale: the bytes and the scales."""
    rows = weights.reshape(len(weights) * weights.shape[1], -1)
    largest, scales = np.abs(rows).max(1, keepdims=True), np.zeros((len(rows), 1), np.float32)
    scales[largest == 0] = 1

    def fit(values: np.ndarray, tried: np.ndarray) -> np.ndarray:
        whole = np.minimum(np.rint(values / tried), _LARGEST)
        return (np.abs(values / tried - whole) < _OFF_THE_GRID).all(1)

    # The coarsest grid has the smallest integers, which the fastest instructions need.
    for top in range(1, _LARGEST + 2):
        pending = np.flatnonzero(scales == 0)
        likely = pending[fit(rows[pending, :_GLANCE], largest[pending] / top)]
        certain = likely[fit(rows[likely], largest[likely] / top)]
        scales[certain] = largest[certain] / top
    if not scales.all():
        return None
    values = np.rint(rows / scales).astype(np.int8)
    return values.reshape(weights.shape), scales.reshape(weights.shape[:2])


def _quads(runs: np.ndarray) -> np.ndarray:
    """As `[..., pair of words, word, half, byte]`."""
    padded = np.pad(runs, [*[(0, 0)] * (runs.ndim - 1), (0, -runs.shape[-1] % (2 * WORD))])
    return padded.reshape(*runs.shape[:-1], -1, 2, 2, 2)
