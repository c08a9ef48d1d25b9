"""The tokens that may come next, whichever way one is chosen among them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright_runtime.tasks.text.settings import Settings


@dataclass(frozen=True)
class Rules:
    """A request's limits on its tokens, which apply in the order that `transformers` has."""

    settings: Settings
    end_tokens: Collection[int]
    start: int
    """The length of the sequence that the decoder starts from."""
    fewest: int
    most: int
    """The least and the greatest number of new tokens."""

    def apply(self, scores: np.ndarray, sequence: Sequence[int]) -> None:
        """Changes the logits or log-probabilities of what follows the whole sequence."""
        settings, count = self.settings, len(sequence) - self.start
        if (penalty := settings.repetition_penalty) != 1:
            seen = np.fromiter(set(sequence), np.intp)
            scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
        if settings.no_repeat_ngram:
            scores[_repeating(sequence, settings.no_repeat_ngram)] = -np.inf
        if count < self.fewest:
            _forbid(scores, self.end_tokens)
        is_first_forced = settings.forced_first is not None and self.start == 1
        if is_first_forced and not count:
            _force(scores, [settings.forced_first or 0])
        if settings.forced_last and count == self.most - 1:
            _force(scores, settings.forced_last)
        _forbid(scores, settings.suppressed)
        if count == is_first_forced:
            _forbid(scores, settings.suppressed_at_first)


def _repeating(sequence: Sequence[int], size: int) -> np.ndarray:
    """Returns the tokens that would complete a run of this size for the second time."""
    if len(sequence) < size:
        return np.empty(0, np.intp)
    runs = np.lib.stride_tricks.sliding_window_view(np.array(sequence), size)
    return runs[(runs[:, :-1] == runs[-1, 1:]).all(1), -1]


def _forbid(scores: np.ndarray, tokens: Collection[int]) -> None:
    if tokens:
        scores[[each for each in tokens if 0 <= each < len(scores)]] = -np.inf


def _force(scores: np.ndarray, tokens: Sequence[int]) -> None:
    scores[:] = -np.inf
    scores[[each for each in tokens if 0 <= each < len(scores)]] = 0
