"""Chooses the next token from the logits, in a few passes over them and without sorting."""

import math

import numpy as np

from tilewright_runtime.errors import RunError, UsageError

# A running sum is slow, so it is taken over the sums of blocks, and then inside one block.
_BLOCK = 256
# Dividing by less could overflow f32, and would change no choice.
_COLDEST = 1e-20
_NUMBER = int | float | np.integer | np.floating


class Sampler:
    def __init__(self, temperature: float, top_p: float, seed: int | None) -> None:
        if not (isinstance(temperature, _NUMBER) and 0 <= temperature < math.inf):
            raise UsageError(f"temperature must be a number from 0 up, got {temperature!r}")
        if not (isinstance(top_p, _NUMBER) and 0 < top_p <= 1):
            raise UsageError(f"top-p must be above 0 and at most 1, got {top_p!r}")
        if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
            raise UsageError(f"seed must be an integer from 0 up, got {seed!r}")
        self._temperature, self._top_p = float(temperature), float(top_p)
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise RunError(f"the model gave a logit of {logits[best]}; check its weights")
        if self._temperature < _COLDEST:
            return best
        weights = np.exp((logits - logits[best]) * (1 / self._temperature))
        token = self._draw(weights)
        if self._top_p == 1:
            return token
        # A token is in the nucleus if the likelier ones do not fill it. If they do, it lies among
        # them, so drawing again from those keeps its odds, and halves the excess on average.
        nucleus = self._top_p * float(weights.sum())
        while float((weights := weights * (weights > weights[token])).sum()) >= nucleus:
            token = self._draw(weights)
        return token

    def _draw(self, weights: np.ndarray) -> int:
        start = _BLOCK * self._pick(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
        return start + self._pick(weights[start : start + _BLOCK])

    def _pick(self, weights: np.ndarray) -> int:
        sums = weights.cumsum(dtype=np.float64)
        return int(sums.searchsorted((1 - self._random.random()) * sums[-1]))
