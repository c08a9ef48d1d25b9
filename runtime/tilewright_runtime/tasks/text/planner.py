"""Decides which tokens each step feeds, and records its results. It touches no model and no lock.

A step has the last tokens of each sequence that is decoding, with any draft tokens, and one prefill
chunk. A draft counts only if the token that is then chosen equals it, so speculative decoding
changes neither the distribution of the samples nor the draws from a seed.

A stream is one of the entries of the batch. A causal model has a block table for each. In an
encoder-decoder each has its own part of the cache, for one source (the encoder's input) and its
beams.
"""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilewright_runtime.errors import RunError
from tilewright_runtime.language.conventions import Convention
from tilewright_runtime.language.paging import CHUNK, MOST_DRAFTS, Paging, Piece
from tilewright_runtime.tasks.text.pages import Pages
from tilewright_runtime.tasks.text.requests import Request, TokenSequence

# While other sequences decode, a prompt comes in chunks that hold them up for less long.
_SHARED_CHUNK = 128
# Up to about so many rows, a step is bound by memory bandwidth, and a draft token costs little.
_CHEAP_ROWS = 8
# These last tokens of a prompt are always fed. Unlike a single token, two take the same kernels as
# a longer chunk, so that a cached prompt gives the same logits the second time.
_ALWAYS_FED = 2


class CacheFull(RunError):
    """A request's beams have more tokens of their own than its cache has slots."""


class _Feed(NamedTuple):
    """A sequence's tokens in a step, and for how many of the last ones logits are wanted."""

    request: Request
    sequence: TokenSequence
    tokens: list[int]
    wanted: int


class Work(NamedTuple):
    request: Request
    sequence: TokenSequence
    piece: Piece


@dataclass
class Plan:
    sources: list[tuple[np.ndarray, int]] = field(default_factory=list)
    """The sources to encode before the step, each with the stream that gets its keys and values."""
    work: list[Work] = field(default_factory=list)
    overflowing: list[Request] = field(default_factory=list)
    """The requests for whose next tokens the cache has no room."""


class Planner:
    """The bookkeeping of one cache, which starts empty. A reset needs a new planner."""

    def __init__(self, paging: Paging, convention: Convention) -> None:
        self._paging, self._convention = paging, convention
        self._shared = Pages(paging, paging.streams)
        self._own = weakref.WeakKeyDictionary[Request, Pages]()
        """The cache of each request with a source. Keys depend on the source, so none is shared."""

    def plan(self, requests: Sequence[Request]) -> Plan:
        """Plans a step for some of the requests, which come with the oldest first."""
        plan, running = Plan(), list(self._running(requests))
        for request in running:
            if request.source is not None and request not in self._own:
                plan.sources.append((request.source, self._take_stream(request, running)))
        # If a request has more beams than there are block tables, the beams take turns.
        is_too_wide = running[0].source is None and running[0].width > self._paging.streams
        protected = {
            x for each in running for x in (each.unanswered if is_too_wide else each.sequences)
        }
        feeds = self._in_lockstep if self._convention.is_lockstep else self._with_prefill
        for request, sequence, tokens, wanted in feeds(running, protected):
            table = (pages := self._pages(request)).held[sequence]
            if pages.grow(table, len(tokens), protected):
                piece = Piece(tokens, len(table.tokens), pages.arguments(table), wanted)
                plan.work.append(Work(request, sequence, piece))
            elif request not in plan.overflowing:
                plan.overflowing.append(request)
        plan.work = [each for each in plan.work if each.request not in plan.overflowing]
        return plan

    def record(self, plan: Plan, logits: np.ndarray) -> None:
        """Notes what the cache now holds, and hands each request its rows of the step's logits."""
        end = 0
        for request, sequence, piece in plan.work:
            end += piece.wanted
            self._accept(request, sequence, piece, logits[end - piece.wanted : end])
        for request in plan.overflowing:
            request.refuse(self._cache_full(request))

    def _pages(self, request: Request) -> Pages:
        return self._shared if request.source is None else self._own[request]

    def _running(self, requests: Sequence[Request]) -> Iterator[Request]:
        """Yields as many requests as the streams can hold, with those that have a cache first."""

        def is_new(request: Request) -> bool:
            is_held = any(map(self._shared.held.__contains__, request.sequences))
            return not is_held and request not in self._own

        room = streams = self._paging.streams
        for request in sorted(requests, key=is_new):
            room -= min(request.width, streams) if request.source is None else 1
            if room < 0:
                return
            yield request

    def _take_stream(self, request: Request, running: Sequence[Request]) -> int:
        """Gives the request a free stream, or else that of a request which is not running."""
        for ended in [each for each in self._own if each.is_done]:
            del self._own[ended]
        owners = {pages.stream: each for each, pages in self._own.items()}
        streams = (x for x in range(self._paging.streams) if owners.get(x) not in running)
        if (stream := min(streams, key=owners.__contains__)) in owners:
            del self._own[owners[stream]]
        self._own[request] = Pages(self._paging, request.width, stream)
        return stream

    def _in_lockstep(
        self, running: Sequence[Request], protected: set[TokenSequence]
    ) -> Iterator[_Feed]:
        """Feeds the requests that have the oldest one's position and number of beams.

        An encoder-decoder's step is such a rectangle. Later requests wait, and start together.
        """
        oldest = None
        for request in running:
            pages, waiting = self._pages(request), request.unanswered
            for sequence in (each for each in waiting if each not in pages.held):
                pages.admit(sequence, 1, protected)
            position = min(len(pages.held[each].tokens) for each in waiting)
            behind = [each for each in waiting if len(pages.held[each].tokens) == position]
            oldest = oldest or (position, len(behind))
            if (position, len(behind)) == oldest:
                yield from (_Feed(request, x, [x.tokens[position]], 1) for x in behind)

    def _with_prefill(
        self, running: Sequence[Request], protected: set[TokenSequence]
    ) -> Iterator[_Feed]:
        """Feeds the sequences that lack only a few tokens, and then a chunk of one other."""
        pages = self._shared
        decoding, prefilling = (list[tuple[Request, TokenSequence]]() for _ in range(2))
        for request in running:
            for sequence in request.unanswered:
                if request.has_chosen and sequence not in pages.held:
                    pages.admit(sequence, 1, protected)
                most = 1 + MOST_DRAFTS if request.has_chosen else 1
                is_short = sequence in pages.held and len(self._unfed(sequence)) <= most
                (decoding if is_short else prefilling).append((request, sequence))
        takes_drafts = self._convention.takes_drafts and pages.can_rewind
        spare = _CHEAP_ROWS - len(decoding) if takes_drafts else 0
        for request, sequence in decoding:
            unfed = self._unfed(sequence)
            most = min(spare, 1 + MOST_DRAFTS - len(unfed), request.longest - len(sequence.tokens))
            drafts = request.drafter.propose(sequence.tokens, most) if most > 0 else []
            spare -= len(drafts)
            yield _Feed(request, sequence, [*unfed, *drafts], 1 + len(drafts))
        # A prompt is admitted only now, so that it can reuse the prefix of an earlier one.
        for request, sequence in prefilling:
            if sequence not in pages.held and pages.admit(sequence, _ALWAYS_FED, protected):
                request.reused_tokens = len(pages.held[sequence].tokens)
            if sequence in pages.held:
                chunk = self._unfed(sequence)[: _SHARED_CHUNK if decoding else CHUNK]
                yield _Feed(request, sequence, chunk, 1)
                return

    def _unfed(self, sequence: TokenSequence) -> list[int]:
        return sequence.tokens[len(self._shared.held[sequence].tokens) :]

    def _accept(
        self, request: Request, sequence: TokenSequence, piece: Piece, logits: np.ndarray
    ) -> None:
        """Hands over each row of logits, until the chosen token differs from its draft."""
        table = (pages := self._pages(request)).held[sequence]
        known, accepted = len(piece.tokens) + 1 - piece.wanted, 0
        drafts = piece.tokens[known:]
        if piece.start + known == len(sequence.tokens) and not request.is_done:
            request.receive(sequence, logits[0])
            for draft, row in zip(drafts, logits[1:], strict=True):
                if request.is_done or sequence.tokens[-1] != draft:
                    break
                accepted += 1
                request.receive(sequence, row)
        if drafts:
            request.drafter.learn(len(drafts), accepted)
            request.accepted_drafts += accepted
        pages.keep(table, piece.tokens[: known + accepted])

    def _cache_full(self, request: Request) -> CacheFull:
        beams, slots = request.sequences, self._pages(request).slots
        return CacheFull(
            f"{len(beams)} beams of {len(beams[0].tokens) - 1} tokens have filled the cache's "
            f"{slots} slots; take fewer beams, or compile with a larger context"
        )
