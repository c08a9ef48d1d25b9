"""`transcribe`: a recording in, and a stream of text out."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilewright_runtime.artifact import SPEECH
from tilewright_runtime.errors import UsageError
from tilewright_runtime.language.decoders import TreeDecoder
from tilewright_runtime.language.model import model_of
from tilewright_runtime.language.rules import Rules
from tilewright_runtime.language.sampling import likeliest
from tilewright_runtime.phases import phase
from tilewright_runtime.program import Program
from tilewright_runtime.speech import timestamps
from tilewright_runtime.speech.description import SPECTROGRAM, Speech
from tilewright_runtime.speech.features import Features
from tilewright_runtime.speech.sound import Sound, Source
from tilewright_runtime.tasks import read_settings, require_task


@dataclass(frozen=True)
class Segment:
    start: float
    end: float
    """In seconds."""
    text: str
    tokens: list[int]


def transcribe(
    program: Program,
    sound: Source,
    language: str | None = None,
    *,
    translate: bool = False,
    timestamps: bool = False,
) -> "Transcription":
    """Checks the request at once. The model runs as the result is iterated.

    Args:
        program: A speech recognizer, compiled from an `hf:` source.
        sound: The path of a WAV, FLAC, MP3 or Ogg file, or mono f32 samples at the model's rate.
        language: Its code or its name, such as "de" or "German". By default it is detected.
        translate: Gives English text, whatever the language.
        timestamps: Cuts the text into timed segments. A recording of over 30 s always has them.

    Raises:
        UsageError: The program is no speech recognizer, or the sound or an option is wrong.
    """
    require_task(program, SPEECH)
    speech = read_settings(program.attachments, SPEECH, Speech)
    code, task = checked_choices(speech, language, translate)
    return Transcription(
        program, speech, Sound(sound, speech.spectrogram.rate), code, task, timestamps
    )


def checked_choices(
    speech: Speech, language: str | None, translate: bool
) -> tuple[str | None, list[int]]:
    """The language's code, and the task's token if the model takes one."""
    name = language.strip().lower() if isinstance(language, str) else language
    code, known = speech.language_names.get(name or "", name), speech.languages or ["en"]
    if code is not None and code not in known:
        raise UsageError(f"the model knows no language {language!r}; it has {', '.join(known)}")
    if translate and "translate" not in speech.tasks:
        raise UsageError("the model knows only English, and cannot translate")
    task = speech.tasks.get("translate" if translate else "transcribe")
    return code if speech.languages else "en", [] if task is None else [task]


class Transcription:
    """An iterator over the pieces of the text."""

    def __init__(
        self,
        program: Program,
        speech: Speech,
        sound: Sound,
        language: str | None,
        task: list[int],
        has_timestamps: bool,
    ) -> None:
        self.language = language
        """Its code. One that is detected is None until the first piece has come."""
        self.seconds = self.seconds_done = 0.0
        """The recording's length once it has been read, and how much of it has been transcribed."""
        self._program, self._model, self._speech = program, model_of(program), speech
        self._task, self._has_timestamps = task, has_timestamps
        self._segments = self._run(sound)

    def __iter__(self) -> "Transcription":
        return self

    def __next__(self) -> str:
        return next(self._segments).text

    def segments(self) -> Iterator[Segment]:
        """Yields each piece with its times and its tokens."""
        return self._segments

    def _run(self, sound: Sound) -> Iterator[Segment]:
        settings, description = self._speech.spectrogram, self._model.description
        self._model.recover(self._program)
        features = Features(sound, settings, self._program[SPECTROGRAM])
        seek, seconds = 0, settings.hop / settings.rate
        self._has_timestamps |= features.is_long
        self.seconds, first_special = features.length * seconds, min(description.end_tokens)
        while seek < features.length:
            self._model.recover(self._program)
            tokens = self._decode(features.window(seek))
            frames = min(settings.frames, features.length - seek)
            spans, finished = timestamps.split(tokens, frames, self._speech)
            self.seconds_done = min((seek + finished) * seconds, self.seconds)
            for span in spans:
                words = [each for each in span.tokens if each < first_special]
                times = (round(min(seek + x, features.length) * seconds, 3) for x in span[:2])
                with phase("tokenizing"):
                    text = self._model.codec.decode(words)
                if text:
                    yield Segment(next(times), next(times), text, words)
            seek += finished

    def _decode(self, window: np.ndarray) -> list[int]:
        """Always takes the likeliest token."""
        description, speech = self._model.description, self._speech
        decoder = TreeDecoder(self._program, self._model, window)
        logits, sequence = decoder.feed(description.start_tokens), [*description.start_tokens]
        if self.language is None:
            self.language = max(speech.languages, key=lambda x: logits[0, speech.languages[x]])
        choices = [speech.languages[self.language]] if speech.languages else []
        choices += [*self._task, *[speech.no_timestamps] * (not self._has_timestamps)]
        logits, sequence = decoder.feed(choices) if choices else logits, sequence + choices
        start, end_token = len(sequence), min(description.end_tokens)
        most = description.context - start
        rules = Rules(description.defaults, description.end_tokens, start, 0, most)
        while True:
            with phase("choosing tokens"):
                rules.apply(logits[0], sequence)
                if self._has_timestamps:
                    timestamps.restrict(logits[0], sequence[start:], speech, end_token)
                token = likeliest(logits[0])
            if token not in description.end_tokens:
                sequence.append(token)
            if token in description.end_tokens or len(sequence) >= description.context:
                return sequence[start:]
            logits = decoder.feed([token])
