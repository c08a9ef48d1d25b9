"""Advances the streams of a causal language model, several in each call of its program.

A step has the last token of each stream that is answering, with any guesses of the next ones, and a
piece of one prompt. A guess counts only if the token that is then chosen equals it, so guessing
changes neither the odds nor the random numbers.
"""

import threading
import time
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from tilewright_runtime.errors import RunError, UsageError
from tilewright_runtime.language.description import Description
from tilewright_runtime.language.pages import Pages, Place
from tilewright_runtime.language.paging import CHUNK, MOST_GUESSES, Paging, Piece, Pool
from tilewright_runtime.language.stream import Stream
from tilewright_runtime.locks import reentry_error
from tilewright_runtime.program import Program
from tilewright_runtime.signature import ENTRY
from tilewright_runtime.tasks import TAKEN_OVER, call

# While other streams answer, a prompt comes in pieces that hold them up for less long.
_SHARED_CHUNK = 128
# Up to about so many rows, a step waits for the weights, and a guess costs little.
_CHEAP_ROWS = 8
# These last tokens of a prompt are always fed. They then take the same kernels as in a longer
# piece, so that a prompt gives the same logits the second time.
_ALWAYS_FED = 2

_Part = tuple[Stream, Place, Piece]


class Scheduler:
    """It must not refer to its program, which could then never be freed."""

    def __init__(self, description: Description) -> None:
        self._description = description
        self._paging = description.paging or Paging([Pool(1)], page=description.context)
        self.capacity = self._paging.streams
        self._pages, self._changes = Pages(self._paging), -1
        """The program's `changes` after the last step. With any other, the cache is unknown."""
        self._queue = weakref.WeakKeyDictionary[Stream, None]()
        self._places = weakref.WeakKeyDictionary[Stream, Place]()
        self._turns = threading.Condition()
        self._stepper: int | None = None
        """The thread that is running a step."""

    def enqueue(self, stream: Stream) -> None:
        self._refuse_reentry()
        with self._turns:
            if self._description.paging is None and stream not in self._queue:
                for earlier in (each for each in self._queue if each.stop_reason is None):
                    earlier.fail(UsageError(TAKEN_OVER))
            self._queue[stream] = None

    def step(self, program: Program) -> None:
        """Runs one step of the model. If another thread is running one, waits for that instead."""
        own = threading.get_ident()
        self._refuse_reentry()
        try:
            with self._turns:
                if self._stepper is not None:
                    self._turns.wait()
                    return
                for stream in [each for each in self._queue if each.stop_reason]:
                    del self._queue[stream]
                    self._places.pop(stream, None)
                streams, self._stepper = [each for each in self._queue if each.is_wanted], own
            if streams:
                self._step(program, streams)
        finally:
            with self._turns:
                if self._stepper == own:
                    self._stepper = None
                    self._turns.notify_all()

    def _refuse_reentry(self) -> None:
        """A signal handler would wait for the step that it has interrupted."""
        if self._stepper == threading.get_ident():
            raise reentry_error()

    def _step(self, program: Program, streams: Sequence[Stream]) -> None:
        start = time.perf_counter()
        if program.changes != self._changes:
            program.reset()
            self._pages = Pages(self._paging)
            self._places.clear()
        self._changes = -1
        parts = sorted(self._plan(streams), key=lambda part: not part[2].is_single_tokens)
        logits = call(program, ENTRY, *self._description.arguments([x for _, _, x in parts]))
        ends = np.cumsum([piece.wanted for _, _, piece in parts])
        were_decoding = [bool(stream.tokens) for stream, _, _ in parts]
        for (stream, place, piece), end in zip(parts, ends, strict=True):
            self._accept(stream, place, piece, logits[end - piece.wanted : end])
        for (stream, _, _), is_decoding in zip(parts, were_decoding, strict=True):
            stream.count_step(time.perf_counter() - start, is_decoding)
        if not any(stream.error for stream, _, _ in parts):  # its NaNs would reach the others
            self._changes = program.changes

    def _plan(self, streams: Sequence[Stream]) -> Iterator[_Part]:
        answering = [x for x in streams if x in self._places and len(self._unfed(x)) == 1]
        spare = _CHEAP_ROWS - len(answering) if self._description.paging else 0
        for stream in answering:
            most = min(spare, MOST_GUESSES, stream.room - 1)
            guesses = stream.lookup.guess(stream.sequence, most) if most > 0 else []
            spare -= len(guesses)
            yield self._part(stream, [*self._unfed(stream), *guesses], 1 + len(guesses))
        # A prompt takes its place only now, so that it can start from those that came before.
        for stream in (each for each in streams if each not in answering):
            if stream in self._places or self._seat(stream, streams):
                yield self._part(
                    stream, self._unfed(stream)[: _SHARED_CHUNK if answering else CHUNK], 1
                )
                return

    def _seat(self, stream: Stream, wanted: Sequence[Stream]) -> bool:
        """If all places are busy, it takes one from a stream that nobody is reading."""
        places = dict(self._places)
        if len(places) == self.capacity:
            if (paused := next((each for each in places if each not in wanted), None)) is None:
                return False
            del places[paused], self._places[paused]
        place = self._pages.take(stream.sequence[:-_ALWAYS_FED], set(places.values()))
        self._places[stream] = place
        if not stream.tokens:
            stream.reused = len(place.tokens)
        return True

    def _unfed(self, stream: Stream) -> list[int]:
        return stream.sequence[len(self._places[stream].tokens) :]

    def _part(self, stream: Stream, tokens: list[int], wanted: int) -> _Part:
        place = self._places[stream]
        tables = self._pages.tables(place, len(tokens))
        return stream, place, Piece(tokens, len(place.tokens), tables, wanted)

    def _accept(self, stream: Stream, place: Place, piece: Piece, logits: np.ndarray) -> None:
        """Chooses a token from each row of logits, until one differs from the guess of it."""
        known, right = len(piece.tokens) + 1 - piece.wanted, 0
        guesses = piece.tokens[known:]
        if piece.start + known == len(stream.sequence) and stream.stop_reason is None:
            try:
                stream.add(token := stream.choose(logits[0]))
                while right < len(guesses) and token == guesses[right] and not stream.stop_reason:
                    right += 1
                    stream.add(token := stream.choose(logits[right]))
            except RunError as error:
                stream.fail(error)
        if guesses:
            stream.lookup.learn(len(guesses), right)
            stream.guessed += right
        self._pages.keep(place, piece.tokens[: known + right])
