"""The grammar of timestamps: each segment of text lies between two, and they never go back."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tilewright_runtime.tasks.speech.description import Speech
from tilewright_runtime.tasks.text.sampling import log_sum_exp


class Span(NamedTuple):
    """The tokens of a segment, with its times in frames from the window's start."""

    start: int
    end: int
    tokens: Sequence[int]


def restrict(logits: np.ndarray, tokens: Sequence[int], speech: Speech, end_token: int) -> None:
    """Rules out every token that may not follow those that a window has so far."""
    zero = speech.no_timestamps + 1
    logits[speech.no_timestamps] = -np.inf
    if not tokens:
        logits[:zero] = -np.inf
        if speech.latest_start is not None:
            logits[zero + speech.latest_start + 1 :] = -np.inf
        return
    has_opened = tokens[-1] >= zero and (len(tokens) == 1 or tokens[-2] >= zero)
    has_closed = tokens[-1] >= zero and not has_opened
    if has_opened:
        logits[zero:] = -np.inf
    if has_closed:
        logits[:end_token] = -np.inf
    logits[zero : max(tokens) + (not has_closed)] = -np.inf
    # The timestamps count as one token against the likeliest of the others.
    if log_sum_exp(logits[zero:]) > logits[:zero].max():
        logits[:zero] = -np.inf


def split(tokens: Sequence[int], frames: int, speech: Speech) -> tuple[list[Span], int]:
    """Returns the segments of a window of so many frames, and the frames that they finish.

    The text after the last pair of timestamps is unfinished, and the next window starts with it.
    """
    zero = speech.no_timestamps + 1

    def frame(token: int) -> int:
        return max(token - zero, 0) * speech.frames_per_timestamp

    is_time = [token >= zero for token in tokens]
    cuts = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]
    if not cuts:
        return [Span(0, frame(max(tokens, default=0)) or frames, tokens)], frames
    is_whole = is_time[-2:] == [False, True]
    segments = [tokens[a:b] for a, b in pairwise([0, *cuts, *[len(tokens)] * is_whole])]
    spans = [Span(frame(each[0]), frame(each[-1]), each) for each in segments]
    return spans, frames if is_whole else spans[-1].end or frames
