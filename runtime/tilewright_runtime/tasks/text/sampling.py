"""Chooses the next token from the logits, in a few passes over them and without sorting."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewright_runtime.errors import RunError, UsageError
from tilewright_runtime.tasks.text.settings import Settings

# A running sum is slow, so it is taken over the sums of columns, and then inside one column.
_ROWS = 32
# A million tokens with this share of the likeliest one's weight are below f32's rounding.
_NEGLIGIBLE = 1e-14
# Below this temperature most tokens are negligible, and their denormal weights would be slow.
_COLD = 0.5
# The exponential of this, times any number of tokens, fits f32.
_MODERATE = 60
# So that rounding cannot put the likeliest token below a min-p of 1.
_JUST_UNDER = 1 - 1e-5
# Dividing by less could overflow f32, and would change no choice.
_COLDEST = 1e-20


def likeliest(logits: np.ndarray) -> int:
    if not math.isfinite(logits[best := int(logits.argmax())]):
        raise RunError(f"the model gave a logit of {logits[best]}; check its weights")
    return best


def log_sum_exp(logits: np.ndarray) -> float:
    """Returns log(sum(exp(logits))). It subtracts the largest only where f32's range needs that."""
    if (largest := float(logits.max())) == -math.inf:
        return largest
    if abs(largest) < _MODERATE:
        return math.log(np.exp(logits).sum())
    return largest + math.log(np.exp(logits - largest).sum())


class Sampler:
    """Chooses the tokens of one generation, and applies its settings as `transformers` does."""

    def __init__(self, settings: Settings, seed: int | None) -> None:
        if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
            raise UsageError(f"seed must be an integer from 0 up, got {seed!r}")
        self._settings, self._random = settings, np.random.default_rng(seed)

    def __call__(self, logits: np.ndarray) -> int:
        """Returns the next token, which is sampled, or the likeliest at a temperature of 0.

        Sampling overwrites the logits, since a second array as large would not fit the L2 cache.
        """
        best, settings = likeliest(logits), self._settings
        if settings.temperature < _COLDEST:
            return best
        grid, largest = _Grid.of(logits), float(logits[best])
        if 0 < settings.top_k < len(logits):
            grid = grid.likeliest(settings.top_k)
        # top_p counts the weight of the tokens that min_p leaves out.
        least = max(settings.min_p * (settings.top_p == 1), _NEGLIGIBLE)
        if least > _NEGLIGIBLE or settings.temperature < _COLD:
            grid = grid.reaching(largest + settings.temperature * math.log(least))
        return self._sample(grid, largest)

    def _sample(self, grid: "_Grid", largest: float) -> int:
        settings, scale = self._settings, 1 / float(self._settings.temperature)
        # Subtracting the largest takes a pass, and only keeps the weights within f32's range.
        shift = largest * (abs(largest * scale) > _MODERATE)
        weights = grid.values
        if shift:
            weights -= shift
        if scale != 1:
            weights *= np.float32(scale)
        grid = _Grid(np.exp(weights, out=weights), grid.columns, grid.width)
        sums = grid.sums()
        nucleus = settings.top_p * float(sums.sum())
        if settings.min_p:
            grid = grid.above(settings.min_p * math.exp((largest - shift) * scale) * _JUST_UNDER)
            sums = grid.sums()
        # A token is in the nucleus if the likelier ones do not fill it. If they do, it lies among
        # them, so drawing again from those keeps its odds, and halves the excess on average.
        while True:
            column = self._pick(sums)
            row = self._pick(grid.values[:, column])
            token, weight = row * grid.width + int(grid.columns[column]), grid.values[row, column]
            if settings.top_p == 1 or float(sums @ (grid.tops > weight)) < nucleus:
                return token
            sums = (grid := grid.above(weight)).sums()
            if float(sums.sum()) < nucleus:
                return token

    def _pick(self, weights: np.ndarray) -> int:
        sums = weights.cumsum(dtype=np.float64)
        return int(sums.searchsorted((1 - self._random.random()) * sums[-1]))


@dataclass
class _Grid:
    """A number for each token, in rows. Whole columns are ruled out by their largest."""

    values: np.ndarray
    columns: np.ndarray
    """The indices of the columns that have not been ruled out."""
    width: int

    @staticmethod
    def of(logits: np.ndarray) -> "_Grid":
        if padding := -len(logits) % _ROWS:
            logits = np.concatenate([logits, np.full(padding, -np.inf, logits.dtype)])
        width = len(logits) // _ROWS
        return _Grid(logits.reshape(_ROWS, width), np.arange(width), width)

    @cached_property
    def tops(self) -> np.ndarray:
        return self.values.max(0)

    def sums(self) -> np.ndarray:
        return self.values.sum(0)

    def reaching(self, least: float) -> "_Grid":
        """Drops the columns that are all lower, if they are enough to be worth a copy."""
        (kept,) = np.nonzero(self.tops >= least)
        if 2 * len(kept) > len(self.columns):
            return self
        return _Grid(self.values.take(kept, 1), self.columns[kept], self.width)

    def likeliest(self, count: int) -> "_Grid":
        """Returns the first so many tokens of a whole grid, and their equals, as one row."""
        floor = _ranked(self.tops, count) if count <= self.width else -np.inf
        values = self.values.ravel()
        (places,) = np.nonzero(values >= floor)
        places = places[values[places] >= _ranked(values[places], count)]
        return _Grid(values[places][None], places, self.width)

    def above(self, least: float) -> "_Grid":
        """Keeps the weights above this one, and sets the others to 0."""
        grid = self.reaching(least)
        np.multiply(grid.values, grid.values > least, out=grid.values)
        return _Grid(grid.values, grid.columns, self.width)


def _ranked(values: np.ndarray, rank: int) -> float:
    return np.partition(values, -rank)[-rank]
