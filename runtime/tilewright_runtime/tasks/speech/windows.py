"""The strategy for one window of sound, which decodes it again if the text loops or is unsure.

The tests and their thresholds are those of Whisper (Radford et al. 2022, section 4.5).
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from tilewright_runtime.tasks.speech import timestamps
from tilewright_runtime.tasks.speech.description import Speech
from tilewright_runtime.tasks.text.beams import search
from tilewright_runtime.tasks.text.model import Model
from tilewright_runtime.tasks.text.planner import CacheFull
from tilewright_runtime.tasks.text.requests import Request, Strategy, TokenSequence
from tilewright_runtime.tasks.text.rules import Rules
from tilewright_runtime.tasks.text.sampling import Sampler, log_sum_exp, sample
from tilewright_runtime.tasks.text.settings import Settings

_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_NO_SPEECH = ("<|nospeech|>", "<|nocaptions|>")


@dataclass(frozen=True)
class _TimedRules(Rules):
    speech: Speech

    def apply(self, scores: np.ndarray, sequence: Sequence[int]) -> None:
        super().apply(scores, sequence)
        timestamps.restrict(scores, sequence[self.start :], self.speech, min(self.end_tokens))


class WindowDecoder:
    """Makes the requests for the windows of one recording, and keeps their language."""

    def __init__(self, model: Model, speech: Speech, language: str | None, task: list[int]) -> None:
        self.language, self._model, self._speech, self._task = language, model, speech, task
        self._no_speech = next(filter(None, map(model.codec.token, _NO_SPEECH)), None)
        self.knows_silence = self._no_speech is not None
        """Whether the model has a token for "no speech". Without one it was not trained as Whisper
        was, so Whisper's thresholds do not apply, and its first text stands."""

    def request(self, window: np.ndarray, has_timestamps: bool, beams: int) -> Request:
        """Returns a request whose result is the window's tokens, which are none without speech.

        A checkpoint that asks neither for beams nor for sampling gets a search with these `beams`.
        """
        settings = self._model.description.defaults
        if settings.beams == 1 and not settings.temperature and self.knows_silence:
            settings = replace(settings, beams=beams)
        return Request(self._decode(settings, has_timestamps), settings.beams, window)

    def _decode(self, settings: Settings, has_timestamps: bool) -> Strategy[list[int]]:
        speech, start = self._speech, self._model.description.start_tokens
        (first,) = yield [TokenSequence(list(start))]
        language = self.language or max(speech.languages, key=lambda x: first[speech.languages[x]])
        choices = [speech.languages[language]] if speech.languages else []
        choices += [*self._task, *[speech.no_timestamps] * (not has_timestamps)]
        tokens = yield from self._best_attempt([*start, *choices], settings, has_timestamps, first)
        self.language = language if tokens else self.language
        return tokens

    def _best_attempt(
        self, start: list[int], settings: Settings, has_timestamps: bool, first_logits: np.ndarray
    ) -> Strategy[list[int]]:
        """Returns the first attempt that passes the tests, or else the surest that is no loop."""
        limits, codec, no_speech = self._speech.thresholds, self._model.codec, self._no_speech
        failed = list[tuple[bool, float, list[int]]]()
        for each in _ever_more_random(settings):
            rules = self._rules(len(start), each, has_timestamps)
            found, total = yield from _attempt(start, rules)
            tokens, logprob = [x for x in found if x not in rules.end_tokens], total / len(found)
            if no_speech is None:
                return tokens
            text = codec.decode([x for x in tokens if x < no_speech]).strip().encode()
            repeats = len(text) > limits.compression_ratio * len(zlib.compress(text))
            silence = math.exp(first_logits[no_speech] - log_sum_exp(first_logits))
            if logprob < limits.logprob and silence > limits.no_speech:
                return []
            if logprob >= limits.logprob and not repeats:
                return tokens
            failed.append((not repeats, logprob, tokens))
        return max(failed)[2]

    def _rules(self, start: int, settings: Settings, has_timestamps: bool) -> Rules:
        description = self._model.description
        # Unlike other models, Whisper does not count its first tokens towards `max_length`.
        room, (fewest, _) = description.context - start, settings.token_range(start)
        most = min(settings.max_tokens or settings.max_length or room, room)
        limits = settings, description.end_tokens, start, fewest, most
        return _TimedRules(*limits, self._speech) if has_timestamps else Rules(*limits)


def _ever_more_random(settings: Settings) -> Iterator[Settings]:
    yield settings
    for temperature in (each for each in _TEMPERATURES if each > settings.temperature):
        yield replace(settings, temperature=temperature, beams=1)


def _attempt(start: list[int], rules: Rules) -> Strategy[tuple[list[int], float]]:
    """Returns the tokens after `start`, with any end token, and their log-probability."""
    if rules.settings.beams > 1:
        with suppress(CacheFull):  # as when each beam is caught in a loop of its own
            return (yield from search(start, rules))
    sampler = Sampler(rules.settings, seed=0)  # so that a recording always gets the same text
    logprobs = []

    def choose(scores: np.ndarray) -> int:
        token = sampler(scores.copy() if rules.settings.temperature else scores)
        logprobs.append(float(scores[token]) - log_sum_exp(scores))
        return token

    return (yield from sample(start, rules, choose)), sum(logprobs)
