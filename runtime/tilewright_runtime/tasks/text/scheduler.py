"""Advances the streams of a causal language model, several in each call of its program.

A step has the last token of each stream that is answering, with any guesses of the next ones, and a
piece of one prompt. A guess counts only if the token that is then chosen equals it, so guessing
changes neither the odds nor the random numbers.
"""

import time
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from tilewright_runtime.errors import Error, RunError, UsageError
from tilewright_runtime.format.signature import ENTRY
from tilewright_runtime.language.paging import CHUNK, MOST_DRAFTS, Paging, Piece, Pool
from tilewright_runtime.program import Program
from tilewright_runtime.system.locks import exclusive, fork_safe_lock
from tilewright_runtime.tasks.common import TAKEN_OVER, call, owning_cache
from tilewright_runtime.tasks.text.answer import Stream
from tilewright_runtime.tasks.text.description import Description
from tilewright_runtime.tasks.text.pages import Pages, Place

# While other streams answer, a prompt comes in pieces that hold them up for less long.
_SHARED_CHUNK = 128
# Up to about so many rows, a step waits for the weights, and a guess costs little.
_CHEAP_ROWS = 8
# These last tokens of a prompt are always fed. They then take the same kernels as in a longer
# piece, so that a prompt gives the same logits the second time.
_ALWAYS_FED = 2

_Part = tuple[Stream, Place, Piece]


class Scheduler:
    """Decides which tokens each step feeds.

    It takes the program as an argument, since a stored reference would be a cycle.
    """

    def __init__(self, description: Description) -> None:
        self._description = description
        self._paging = description.paging or Paging([Pool(1)], page=description.context)
        self.capacity = self._paging.streams
        self._pages, self._changes = Pages(self._paging), -1
        """The program's `changes` after the last step. With any other, the cache is unknown."""
        self._queue, self._queue_lock = weakref.WeakKeyDictionary[Stream, None](), fork_safe_lock()
        self._places = weakref.WeakKeyDictionary[Stream, Place]()
        self._round = fork_safe_lock()
        """Held by the thread that advances the streams, and then replaced. The threads that have
        waited for it so get to read their tokens, however soon that thread comes back."""

    def enqueue(self, stream: Stream) -> None:
        exclusive(self._round)  # refuses a signal handler that has interrupted a step
        with exclusive(self._queue_lock):
            if self._description.paging is None and stream not in self._queue:
                for earlier in (each for each in self._queue if each.stop_reason is None):
                    earlier.fail(UsageError(TAKEN_OVER))
            self._queue[stream] = None

    def advance(self, program: Program) -> None:
        """Runs steps until a stream gets a token. If another thread is doing so, waits for that.

        The cache is owned all the while. Otherwise a thread that keeps calling the program could
        make a long prompt start over after each of its pieces.
        """
        with exclusive(own := self._round):
            if own is self._round:
                with owning_cache(program):
                    self._run(program, None)
                self._round = fork_safe_lock()

    def _run(self, program: Program, only: Stream | None) -> None:
        """Advances the streams, or only one. Those of a failed step are tried again one by one."""
        while streams := [each for each in self._wanted() if only in (None, each)]:
            try:
                if self._step(program, streams):
                    return
            except Error as error:
                if len(streams) == 1:
                    streams[0].fail(error)
                for stream in streams:
                    self._run(program, stream)
                return

    def _wanted(self) -> list[Stream]:
        """Drops the streams that have ended, and returns those that need a token."""
        with exclusive(self._queue_lock):
            for stream in [each for each in self._queue if each.stop_reason]:
                self._places.pop(stream, None)
                del self._queue[stream]
            return [each for each in self._queue if each.is_wanted]

    def _step(self, program: Program, streams: Sequence[Stream]) -> bool:
        """Calls the program once. Returns whether a stream has got a token or has ended."""
        start, changes = time.perf_counter(), self._changes
        self._changes = -1
        if program.changes != changes:
            changes = program.changes + 1
            program.reset()
            self._pages = Pages(self._paging)
            self._places.clear()
        parts = sorted(self._plan(streams), key=lambda part: not part[2].is_single_tokens)
        logits = call(program, ENTRY, *self._description.arguments([x for _, _, x in parts]))
        if program.changes != changes + 1:  # a signal handler has used the program
            return False
        ends = np.cumsum([piece.wanted for _, _, piece in parts])
        before = [(stream, len(stream.tokens)) for stream, _, _ in parts]
        for (stream, place, piece), end in zip(parts, ends, strict=True):
            try:
                self._accept(stream, place, piece, logits[end - piece.wanted : end])
            except BaseException:
                stream.interrupt()
                raise
        for stream, count in before:
            stream.count_step(time.perf_counter() - start, is_decoding=count > 0)
        if not any(stream.error for stream, _ in before):  # its NaNs would reach the others
            self._changes = changes + 1
        return any(stream.stop_reason or len(stream.tokens) > count for stream, count in before)

    def _plan(self, streams: Sequence[Stream]) -> Iterator[_Part]:
        answering = [x for x in streams if x in self._places and len(self._unfed(x)) == 1]
        spare = _CHEAP_ROWS - len(answering) if self._description.paging else 0
        for stream in answering:
            most = min(spare, MOST_DRAFTS, stream.room - 1)
            guesses = stream.lookup.propose(stream.sequence, most) if most > 0 else []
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
        """Admits a stream. If all places are busy, takes one from a stream that nobody reads."""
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
