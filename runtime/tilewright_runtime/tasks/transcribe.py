"""`transcribe`: a recording in, and a stream of text out."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilewright_runtime.errors import RunError, UsageError
from tilewright_runtime.format.artifact import SPEECH
from tilewright_runtime.program import Program
from tilewright_runtime.tasks.common import call, owning_cache, read_settings, recover, require_task
from tilewright_runtime.tasks.phases import phase
from tilewright_runtime.tasks.speech import timestamps
from tilewright_runtime.tasks.speech.description import SPECTROGRAM, Speech
from tilewright_runtime.tasks.speech.features import Features
from tilewright_runtime.tasks.speech.sound import Sound, Source
from tilewright_runtime.tasks.speech.windows import WindowDecoder
from tilewright_runtime.tasks.text.model import model_of

# Where skipping the pauses saves half of the windows, that time pays for a beam search. Such a
# recording mostly has noise too, in which the search mends about a sixth of the word errors.
_SPARE_TIME_BEAMS = 5


@dataclass(frozen=True)
class Segment:
    start: float
    end: float
    """The times are in seconds."""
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
        sound: The path of a sound or video file, or mono f32 samples at the model's rate.
        language: Its code or its name, such as "de" or "German". By default it is the one that
            the checkpoint states, or else it is detected.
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
    """Returns the language's code, and the task's token if the model takes one."""
    language = speech.language if language is None else language
    name = language.strip().lower() if isinstance(language, str) else language
    code, known = speech.language_names.get(name or "", name), speech.languages or ["en"]
    if code is not None and code not in known:
        raise UsageError(f"the model knows no language {language!r}; it has {', '.join(known)}")
    if translate and "translate" not in speech.tasks:
        raise UsageError("the model knows only English, and cannot translate")
    task = speech.tasks.get("translate" if translate else speech.task)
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
        self.seconds = self.seconds_done = 0.0
        """The recording's length once it has been read, and how much of it has been transcribed."""
        self._program, self._speech = program, speech
        self._decoder = WindowDecoder(program, speech, language, task)
        self._pending = self._run(sound, has_timestamps or speech.has_timestamps)
        self._is_whole = False

    @property
    def language(self) -> str | None:
        """The language's code. One that is detected is None until the first piece has come."""
        return self._decoder.language

    def __iter__(self) -> "Transcription":
        return self

    def __next__(self) -> str:
        return next(self.segments()).text

    def segments(self) -> Iterator[Segment]:
        """Yields each piece with its times and its tokens."""
        return iter(self._next_segment, None)

    def _next_segment(self) -> Segment | None:
        """Raises in place of ending early, as a generator does once it has raised."""
        if (segment := next(self._pending, None)) is None and not self._is_whole:
            raise RunError("the transcription was interrupted or has failed; start it again")
        return segment

    def _run(self, sound: Sound, has_timestamps: bool) -> Iterator[Segment]:
        settings, model = self._speech.spectrogram, model_of(self._program)
        features = Features(sound, settings, self._spectrogram)
        features.skip_pauses()
        voice, seconds, seek = features.voice, settings.hop / settings.rate, 0
        self.seconds, first_special = features.length * seconds, min(model.description.end_tokens)
        kept, whole = (-(-each // settings.frames) for each in (voice.length, features.length))
        beams = _SPARE_TIME_BEAMS if 2 * kept <= whole else 1
        while seek < voice.end:
            window, frames = features.window(seek), min(settings.frames, voice.length - seek)
            tokens = self._decoder.decode(window, has_timestamps or features.is_long, beams)
            spans, finished = timestamps.split(tokens, frames, self._speech)
            self.seconds_done = voice.locate(seek, seek + min(finished, frames))[1] * seconds
            for span in spans:
                words = [each for each in span.tokens if each < first_special]
                is_invented = span.start >= frames and self._decoder.knows_silence
                times = voice.locate(*(min(seek + x, voice.length) for x in span[:2]))
                with phase("tokenizing"):
                    text = model.codec.decode(words)
                if text and not is_invented:
                    start, end = (round(each * seconds, 3) for each in times)
                    yield Segment(start, end, text, words)
            seek += finished
        self.seconds_done, self._is_whole = self.seconds, True

    def _spectrogram(self, samples: np.ndarray) -> np.ndarray:
        with owning_cache(self._program):
            recover(self._program)
            return call(self._program, SPECTROGRAM, samples)
