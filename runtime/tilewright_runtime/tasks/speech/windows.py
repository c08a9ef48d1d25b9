"""Decodes one window of sound, and decodes it again if the text repeats itself or is unsure.

The tests and their thresholds are those of Whisper (Radford et al. 2022, section 4.5).
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tilewright_runtime.program import Program
from tilewright_runtime.tasks.common import owning_cache
from tilewright_runtime.tasks.phases import phase
from tilewright_runtime.tasks.speech import timestamps
from tilewright_runtime.tasks.speech.description import Speech
from tilewright_runtime.tasks.text.beams import search
from tilewright_runtime.tasks.text.decoders import CacheFull, TreeDecoder
from tilewright_runtime.tasks.text.model import model_of
from tilewright_runtime.tasks.text.rules import Rules
from tilewright_runtime.tasks.text.sampling import Sampler, log_sum_exp
from tilewright_runtime.tasks.text.settings import Settings

_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_NO_SPEECH = ("<|nospeech|>", "<|nocaptions|>")


class _Attempt(NamedTuple):
    tokens: list[int]
    logprob: float
    """The mean over the tokens and the end token."""


@dataclass(frozen=True)
class _TimedRules(Rules):
    speech: Speech

    def apply(self, scores: np.ndarray, sequence: Sequence[int]) -> None:
        super().apply(scores, sequence)
        timestamps.restrict(scores, sequence[self.start :], self.speech, min(self.end_tokens))


class WindowDecoder:
    """Decodes the windows of one recording. Other threads may use the program between them."""

    def __init__(
        self, program: Program, speech: Speech, language: str | None, task: list[int]
    ) -> None:
        self.language = language
        self._program, self._model = program, model_of(program)
        self._speech, self._task = speech, task
        self._no_speech = next(filter(None, map(self._model.codec.token, _NO_SPEECH)), None)
        self.knows_silence = self._no_speech is not None
        """Whether the model has a token for "no speech". Without one it was not trained as Whisper
        was, so Whisper's thresholds do not apply, and its first text stands."""

    def decode(self, window: np.ndarray, has_timestamps: bool, beams: int) -> list[int]:
        """Returns the window's tokens, which are none if it has no speech.

        A checkpoint that asks neither for beams nor for sampling gets a search with these `beams`.
        """
        description, speech, known = self._model.description, self._speech, self._speech.languages
        with owning_cache(self._program):
            decoder = TreeDecoder(self._program, description.slots, window)
            (first,) = logits = decoder.feed(description.start_tokens)
            language = self.language or max(known, key=lambda code: first[known[code]])
            choices = [known[language]] if known else []
            choices += [*self._task, *[speech.no_timestamps] * (not has_timestamps)]
            logits = decoder.feed(choices) if choices else logits
            start = [*description.start_tokens, *choices]
            attempts = (
                self._attempt(decoder, logits.copy(), start, settings, has_timestamps)
                for settings in self._ways(beams)
            )
            tokens = self._choose(attempts, first)
        self.language = language if tokens else self.language
        return tokens

    def _ways(self, beams: int) -> Iterator[Settings]:
        """Yields the checkpoint's way of decoding, and then ever more random ones."""
        own = self._model.description.defaults
        is_greedy = own.beams == 1 and not own.temperature
        yield replace(own, beams=beams) if is_greedy and self.knows_silence else own
        for temperature in (each for each in _TEMPERATURES if each > own.temperature):
            yield replace(own, temperature=temperature, beams=1)

    def _choose(self, attempts: Iterator[_Attempt], first_logits: np.ndarray) -> list[int]:
        """Takes the first attempt that passes the tests, or else the surest that is no loop."""
        limits, codec, no_speech = self._speech.thresholds, self._model.codec, self._no_speech
        if no_speech is None:
            return next(attempts).tokens
        is_silent = math.exp(first_logits[no_speech] - log_sum_exp(first_logits)) > limits.no_speech
        failed = list[tuple[bool, float, list[int]]]()
        for tokens, logprob in attempts:
            text = codec.decode([x for x in tokens if x < no_speech]).strip().encode()
            repeats = len(text) > limits.compression_ratio * len(zlib.compress(text))
            if logprob < limits.logprob and is_silent:
                return []
            if logprob >= limits.logprob and not repeats:
                return tokens
            failed.append((not repeats, logprob, tokens))
        return max(failed)[2]

    def _attempt(
        self,
        decoder: TreeDecoder,
        logits: np.ndarray,
        start: list[int],
        settings: Settings,
        has_timestamps: bool,
    ) -> _Attempt:
        description, ends = self._model.description, self._model.description.end_tokens
        # Unlike other models, Whisper does not count its first tokens towards `max_length`.
        room, (fewest, _) = description.context - len(start), settings.token_range(len(start))
        most = min(settings.max_tokens or settings.max_length or room, room)
        limits = settings, ends, len(start), fewest, most
        rules = _TimedRules(*limits, self._speech) if has_timestamps else Rules(*limits)
        decoder.rewind(len(start))
        if settings.beams > 1:
            try:
                tokens, total = search(decoder, logits, start, rules)
            except CacheFull:  # as when each beam is caught in a loop of its own
                decoder.rewind(len(start))
                tokens, total = _sample(decoder, logits, start, rules)
        else:
            tokens, total = _sample(decoder, logits, start, rules)
        return _Attempt([each for each in tokens if each not in ends], total / len(tokens))


def _sample(
    decoder: TreeDecoder, logits: np.ndarray, start: list[int], rules: Rules
) -> tuple[list[int], float]:
    """Returns the tokens after `start`, with any end token, and their log-probability."""
    sequence, total = list(start), 0.0
    sampler = Sampler(rules.settings, seed=0)  # so that a recording always gets the same text
    while True:
        with phase("choosing tokens"):
            rules.apply(scores := logits[0], sequence)
            token = sampler(scores.copy() if rules.settings.temperature else scores)
            total += float(scores[token]) - log_sum_exp(scores)
        sequence.append(token)
        if token in rules.end_tokens or len(sequence) - len(start) >= rules.most:
            return sequence[len(start) :], total
        logits = decoder.feed([token])
