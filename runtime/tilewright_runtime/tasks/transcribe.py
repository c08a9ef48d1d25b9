"""`transcribe`: a recording in, and a stream of text out."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice, takewhile

from tilewright_runtime.errors import RunError, UsageError
from tilewright_runtime.program import Program
from tilewright_runtime.tasks.common import read_settings
from tilewright_runtime.tasks.phases import phase
from tilewright_runtime.tasks.speech import timestamps
from tilewright_runtime.tasks.speech.description import SPECTROGRAM, SPEECH, Speech
from tilewright_runtime.tasks.speech.features import Features
from tilewright_runtime.tasks.speech.passages import Passage, Segment, split_into_passages
from tilewright_runtime.tasks.speech.sound import Sound, Source
from tilewright_runtime.tasks.speech.voice import Voice
from tilewright_runtime.tasks.speech.windows import WindowDecoder
from tilewright_runtime.tasks.table import require_task
from tilewright_runtime.tasks.text.model import model_of

# Where skipping the pauses saves half of the windows, that time pays for a beam search. Such a
# recording mostly has noise too, in which the search mends about a sixth of the word errors.
_SPARE_TIME_BEAMS = 5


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
    require_task(program, "transcribe")
    speech = read_settings(program.attachments, SPEECH, Speech)
    code, task = checked_choices(speech, language, translate)
    return Transcription(
        program, speech, Sound(sound, speech.spectrogram.rate), code, task, timestamps
    )


def run_example(program: Program, sound: Source) -> None:
    deque(transcribe(program, sound), maxlen=0)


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
        self._program, self._speech, self._model = program, speech, model_of(program)
        self._decoder = WindowDecoder(self._model, speech, language, task)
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
        """Returns the next segment. After a failure it raises, where a generator would just end."""
        if (segment := next(self._pending, None)) is None and not self._is_whole:
            raise RunError("the transcription was interrupted or has failed; start it again")
        return segment

    def _run(self, sound: Sound, has_timestamps: bool) -> Iterator[Segment]:
        settings, scheduler = self._speech.spectrogram, self._model.scheduler
        features = Features(sound, settings, partial(scheduler.call, self._program, SPECTROGRAM))
        features.skip_pauses()
        voice, self.seconds = features.voice, self._seconds(features.length)
        kept, whole = (-(-each // settings.frames) for each in (voice.length, features.length))
        options = has_timestamps or features.is_long, _SPARE_TIME_BEAMS if 2 * kept <= whole else 1
        streams = self._model.description.paging.streams
        passages = deque(split_into_passages(voice, settings.frames, streams))
        while passages:
            if (first := passages[0]).segments:
                self.seconds_done = self._seconds(voice.locate(0, min(first.seek, first.end))[1])
                yield first.segments.popleft()
            elif first.is_done:
                passages.popleft()
            else:
                features.forget(first.seek)
                # The language is detected from the first speech, so the others wait for that.
                self._advance(
                    self._next(passages, streams if self.language else 1), features, options
                )
        self.seconds_done, self._is_whole = self.seconds, True

    def _next(self, passages: deque[Passage], count: int) -> list[Passage]:
        """Returns the first unfinished passages, but none so far ahead that many frames wait."""
        horizon = passages[0].seek + 2 * count * self._speech.spectrogram.frames
        near = takewhile(lambda each: each.seek < horizon, passages)
        return list(islice((each for each in near if not each.is_done), count))

    def _advance(
        self, running: list[Passage], features: Features, options: tuple[bool, int]
    ) -> None:
        """Decodes the next window of each passage, until one of those is done."""
        requests = []
        for each in running:
            if each.request is None:
                window = features.window(each.seek, each.end)
                each.request = self._decoder.request(window, *options)
            requests.append(each.request)
        while not any(each.is_done for each in requests):
            self._model.scheduler.advance(self._program, requests)
        for passage, request in zip(running, requests, strict=True):
            if request.error:
                raise request.error
            if request.is_done:
                self._finish_window(passage, request.result, features.voice)

    def _finish_window(self, passage: Passage, tokens: list[int], voice: Voice) -> None:
        """Adds the window's segments to the passage, which goes on where they end."""
        seek, first_special = passage.seek, min(self._model.description.end_tokens)
        frames = min(self._speech.spectrogram.frames, passage.end - seek)
        spans, finished = timestamps.split(tokens, frames, self._speech)
        for span in spans:
            words = [each for each in span.tokens if each < first_special]
            is_invented = span.start >= frames and self._decoder.knows_silence
            start, end = voice.locate(*(min(seek + x, passage.end) for x in span[:2]))
            with phase("tokenizing"):
                text = self._model.codec.decode(words)
            if text and not is_invented:
                passage.segments.append(
                    Segment(self._seconds(start), self._seconds(end), text, words)
                )
        passage.seek, passage.request = seek + finished, None

    def _seconds(self, frames: int) -> float:
        return round(frames * self._speech.spectrogram.hop / self._speech.spectrogram.rate, 3)
