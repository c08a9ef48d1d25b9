"""The strategy of sampling. It chooses a token in a few passes over the logits, without sorting."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewright_runtime.errors import RunError, UsageError
from tilewright_runtime.tasks.phases import phase
from tilewright_runtime.tasks.text.requests import Strategy, TokenSequence
from tilewright_runtime.tasks.text.rules import Rules
from tilewright_runtime.tasks.text.settings import Settings

# A running sum is slow, so it is taken over the sums of columns, and then inside one column.
_ROWS = 32
# A million tokens with this share of the likeliest one's weight are below f32's rounding.
_NEGLIGIBLE = 1e-14
# Below this temperature most tokens are negligible, and their denormal weights would be slow.
_COLD = 0.5
# The exponential of this, times any number of tokens, fits f32.
_MODERATE = 60
# With this factor, rounding cannot put the likeliest token below a min-p of 1.
_JUST_UNDER = 1 - 1e-5
# Dividing by less could overflow f32, and would change no choice.
_COLDEST = 1e-20


def sample(
    start: Sequence[int],
    rules: Rules,
    choose: Callable[[np.ndarray], int],
    ends_with: Callable[[int], bool] = lambda _: False,
) -> Strategy[list[int]]:
    """Returns the tokens that `choose` takes after `start`, with any end token.

    `ends_with` is told each token as it is chosen, and may end the sequence there.
    """
    sequence = TokenSequence(list(start))
    for _ in range(rules.most):
        (logits,) = yield [sequence]
        with phase("choosing tokens"):
            rules.apply(logits, sequence.tokens)
            token = choose(logits)
        sequence.tokens.append(token)
        if ends_with(token) or token in rules.end_tokens:
            break
    return sequence.tokens[len(start) :]


def likeliest(logits: np.ndarray) -> int:
    if not math.isfinite(logits[best := int(logits.argmax())]):
        raise RunError(f"the model gave a logit of {logits[best]}; check its weights")
    return best


def highest(scores: np.ndarray, count: int) -> list[int]:
    """Returns the indices of the highest finite scores, from the top down. A NaN leaves none."""
    if np.isnan((left := _Candidates.of(scores)).tops).any():
        return []
    left = left.likeliest(min(count, len(scores)))
    indices = left.columns[np.isfinite(left.values[0])]
    return indices[np.argsort(-scores[indices], kind="stable")[:count]].tolist()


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
        left, largest = _Candidates.of(logits), float(logits[best])
        if 0 < settings.top_k < len(logits):
            left = left.likeliest(settings.top_k)
        # top_p counts the weight of the tokens that min_p leaves out.
        least = max(settings.min_p * (settings.top_p == 1), _NEGLIGIBLE)
        if least > _NEGLIGIBLE or settings.temperature < _COLD:
            left = left.reaching(largest + settings.temperature * math.log(least))
        return self._sample(left, largest)

    def _sample(self, left: "_Candidates", largest: float) -> int:
        settings, scale = self._settings, 1 / float(self._settings.temperature)
        # Subtracting the largest takes a pass, and only keeps the weights within f32's range.
        shift = largest * (abs(largest * scale) > _MODERATE)
        weights = left.values
        if shift:
            weights -= shift
        if scale != 1:
            weights *= np.float32(scale)
        left = _Candidates(np.exp(weights, out=weights), left.columns, left.width)
        sums = left.sums()
        nucleus = settings.top_p * float(sums.sum())
        if settings.min_p:
            left = left.above(settings.min_p * math.exp((largest - shift) * scale) * _JUST_UNDER)
            sums = left.sums()
        # A token is in the nucleus if the likelier ones do not fill it. If they do, it lies among
        # them, so drawing again from those keeps its odds, and halves the excess on average.
        while True:
            column = self._pick(sums)
            row = self._pick(left.values[:, column])
            token, weight = row * left.width + int(left.columns[column]), left.values[row, column]
            if settings.top_p == 1 or float(sums @ (left.tops > weight)) < nucleus:
                return token
            sums = (left := left.above(weight)).sums()
            if float(sums.sum()) < nucleus:
                return token

    def _pick(self, weights: np.ndarray) -> int:
        sums = weights.cumsum(dtype=np.float64)
        return int(sums.searchsorted((1 - self._random.random()) * sums[-1]))


@dataclass
class _Candidates:
    """The tokens' logits or weights as a matrix, whose columns are ruled out by their largest."""

    values: np.ndarray
    columns: np.ndarray
    """The indices of the columns that have not been ruled out."""
    width: int

    @staticmethod
    def of(logits: np.ndarray) -> "_Candidates":
        if padding := -len(logits) % _ROWS:
            logits = np.concatenate([logits, np.full(padding, -np.inf, logits.dtype)])
        width = len(logits) // _ROWS
        return _Candidates(logits.reshape(_ROWS, width), np.arange(width), width)

    @cached_property
    def tops(self) -> np.ndarray:
        return self.values.max(0)

    def sums(self) -> np.ndarray:
        return self.values.sum(0)

    def reaching(self, least: float) -> "_Candidates":
        """Drops the columns that are all lower, if they are enough to be worth a copy."""
        (kept,) = np.nonzero(self.tops >= least)
        if 2 * len(kept) > len(self.columns):
            return self
        return _Candidates(self.values.take(kept, 1), self.columns[kept], self.width)

    def likeliest(self, count: int) -> "_Candidates":
        """Returns the `count` likeliest tokens and their equals, from all the columns."""
        floor = _ranked(self.tops, count) if count <= self.width else -np.inf
        values = self.values.ravel()
        (tokens,) = np.nonzero(values >= floor)
        tokens = tokens[values[tokens] >= _ranked(values[tokens], count)]
        return _Candidates(values[tokens][None], tokens, self.width)

    def above(self, least: float) -> "_Candidates":
        """Keeps the weights above this one, and sets the others to 0."""
        left = self.reaching(least)
        np.multiply(left.values, left.values > least, out=left.values)
        return _Candidates(left.values, left.columns, self.width)


def _ranked(values: np.ndarray, rank: int) -> float:
    return np.partition(values, -rank)[-rank]
