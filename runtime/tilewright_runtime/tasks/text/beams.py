"""The strategy of beam search. It scores and stops as `transformers` does, for the same text."""

from collections.abc import Sequence

import numpy as np

from tilewright_runtime.errors import RunError
from tilewright_runtime.tasks.phases import phase
from tilewright_runtime.tasks.text.requests import Strategy, TokenSequence
from tilewright_runtime.tasks.text.rules import Rules
from tilewright_runtime.tasks.text.sampling import highest


def search(start: Sequence[int], rules: Rules) -> Strategy[tuple[list[int], float]]:
    """Returns the best tokens after `start`, with their end token, and their log-probability."""
    settings, width = rules.settings, rules.settings.beams
    beams, totals = [TokenSequence(list(start))], np.zeros(1, np.float32)
    finished: list[tuple[float, list[int]]] = []
    for length in range(1, rules.most + 1):
        logits = yield beams
        with phase("choosing tokens"):
            scores = _log_probabilities(np.stack(logits), beams, rules)
            scores += totals[:, None]
            # Even if every beam's best tokens end it, enough others go on.
            ranked = highest(scores.ravel(), max(2, 1 + len(rules.end_tokens)) * width)
            running = []
            for rank, (parent, token) in enumerate(divmod(x, scores.shape[1]) for x in ranked):
                if token not in rules.end_tokens and length < rules.most:
                    running.append((parent, token))
                elif rank < width:
                    score = scores[parent, token] / length**settings.length_penalty
                    finished.append((score, [*beams[parent].tokens, token]))
            finished = sorted(finished, key=lambda each: -each[0])[:width]
        if not running:
            break
        beams = _extended(beams, running[:width])
        totals = scores[*zip(*running[:width], strict=True)]
        if len(finished) == width and not _may_improve(totals[0], length, finished[-1][0], rules):
            break
    if not finished:
        raise RunError("the model gave no token a finite logit; check its weights and settings")
    score, tokens = finished[0][0], finished[0][1][len(start) :]
    return tokens, float(score) * len(tokens) ** settings.length_penalty


def _extended(beams: list[TokenSequence], choices: list[tuple[int, int]]) -> list[TokenSequence]:
    """Appends each token to its parent. A parent's first child is the parent, with its cache."""
    length, children = len(beams[0].tokens), []
    for parent, token in choices:
        child = beams[parent]
        if len(child.tokens) > length:
            child = TokenSequence(child.tokens[:length])
        child.tokens.append(token)
        children.append(child)
    return children


def _log_probabilities(logits: np.ndarray, beams: list[TokenSequence], rules: Rules) -> np.ndarray:
    scores = _log_softmax(logits)
    for own, sequence in zip(scores, beams, strict=True):
        rules.apply(own, sequence.tokens)
    return _log_softmax(scores) if rules.settings.renormalizes else scores


def _log_softmax(scores: np.ndarray) -> np.ndarray:
    """Works in place, one row at a time, so that the row stays in the cache."""
    for row in scores:
        row -= row.max()
        row -= np.log(np.exp(row).sum())
    return scores


def _may_improve(total: float, length: int, worst: float, rules: Rules) -> bool:
    """Tells whether the best running beam could still beat the worst of those that have ended."""
    stopping, penalty = rules.settings.early_stopping, rules.settings.length_penalty
    if stopping is True:
        return False
    return (
        total / (rules.most if stopping == "never" and penalty > 0 else length) ** penalty > worst
    )
