"""Chooses the next token from the logits, in a few passes over them and without sorting."""

import math
from collections.abc import Sequence

import numpy as np

from tilewright_runtime.errors import RunError, UsageError
from tilewright_runtime.language.settings import Settings

# A running sum is slow, so it is taken over the sums of blocks, and then inside one block.
_BLOCK = 256
# Dividing by less could overflow f32, and would change no choice.
_COLDEST = 1e-20


class Sampler:
    """For one generation. It applies the settings in the order that `transformers` does."""

    def __init__(self, settings: Settings, seed: int | None, prompt: Sequence[int] = ()) -> None:
        if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
            raise UsageError(f"seed must be an integer from 0 up, got {seed!r}")
        self._settings, self._random = settings, np.random.default_rng(seed)
        self._seen = set(prompt)

    def __call__(self, logits: np.ndarray, forbidden: Sequence[int] = ()) -> int:
        """It may change the logits."""
        if (penalty := self._settings.repetition_penalty) != 1 and self._seen:
            seen = np.fromiter(self._seen, np.intp)
            logits[seen] *= np.where(logits[seen] < 0, penalty, 1 / penalty)
        if forbidden:
            logits[[each for each in forbidden if 0 <= each < len(logits)]] = -np.inf
        self._seen.add(token := self._choose(logits))
        return token

    def _choose(self, logits: np.ndarray) -> int:
        best, settings = int(logits.argmax()), self._settings
        if not math.isfinite(logits[best]):
            raise RunError(f"the model gave a logit of {logits[best]}; check its weights")
        if settings.temperature < _COLDEST:
            return best
        if 0 < settings.top_k < len(logits):
            least = np.partition(logits, -settings.top_k)[-settings.top_k]
            (kept,) = np.nonzero(logits >= least)
            return int(kept[self._sample(logits[kept] - logits[best])])
        return self._sample(logits - logits[best])

    def _sample(self, logits: np.ndarray) -> int:
        """The largest is 0."""
        settings = self._settings
        weights = np.exp(logits * (1 / float(settings.temperature)))
        nucleus = settings.top_p * float(weights.sum()) if settings.top_p < 1 else None
        if settings.min_p:
            weights *= weights >= settings.min_p
        token = self._draw(weights)
        if nucleus is None:
            return token
        # A token is in the nucleus if the likelier ones do not fill it. If they do, it lies among
        # them, so drawing again from those keeps its odds, and halves the excess on average.
        while float((weights := weights * (weights > weights[token])).sum()) >= nucleus:
            token = self._draw(weights)
        return token

    def _draw(self, weights: np.ndarray) -> int:
        start = _BLOCK * self._pick(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
        return start + self._pick(weights[start : start + _BLOCK])

    def _pick(self, weights: np.ndarray) -> int:
        sums = weights.cumsum(dtype=np.float64)
        return int(sums.searchsorted((1 - self._random.random()) * sums[-1]))
