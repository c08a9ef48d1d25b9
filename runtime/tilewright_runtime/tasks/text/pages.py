"""Keeps track of which tokens a causal model's cache holds, and in which pages."""

import heapq
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import count

from tilewright_runtime.language.paging import KEPT_BEHIND, Paging, Pool

_GONE = -1
"""In a table: a page that a sliding window has left behind."""


@dataclass(eq=False)
class Place:
    """A stream's part of the cache. It outlives the stream, for a later prompt to start from."""

    tables: list[list[int]]
    """For each pool."""
    tokens: list[int] = field(default_factory=list)
    last_taken: int = 0


class _Allocator:
    """Gives out the lowest free page, so that memory is touched only as far as it is needed."""

    def __init__(self, pool: Pool) -> None:
        self.window, self._free = pool.window, list(range(pool.pages))
        self.holders = Counter[int]()

    def take(self) -> int:
        self.holders[page := heapq.heappop(self._free)] = 1
        return page

    def share(self, pages: Sequence[int]) -> None:
        self.holders.update(page for page in pages if page != _GONE)

    def release(self, pages: Sequence[int]) -> None:
        for page in (each for each in pages if each != _GONE):
            self.holders[page] -= 1
            if not self.holders[page]:
                heapq.heappush(self._free, page)


class Pages:
    """Places that start alike share those pages, and none writes to a page that another holds."""

    def __init__(self, paging: Paging) -> None:
        self._page, self._pools = paging.page, list(map(_Allocator, paging.pools))
        self._places = [Place([[] for _ in paging.pools]) for _ in range(paging.streams)]
        self._clock = count(1)

    def take(self, start: Sequence[int], busy: Collection[Place]) -> Place:
        """A place that is not busy, with as much of this start of a sequence as any place holds."""
        common = {each: _common_length(each.tokens, start) for each in self._places}

        def loss(place: Place) -> tuple[int, int]:
            """A place that mostly is the start goes on. Or else the longest unused one is taken."""
            is_continued = 2 * common[place] > len(place.tokens)
            return -common[place] * is_continued, place.last_taken

        own = min((each for each in self._places if each not in busy), key=loss)
        usable = {each: self._usable(each, common[each], each is own) for each in self._places}
        source = max(self._places, key=usable.__getitem__)
        length = usable[source]
        tables = [each[: self._count(length)] for each in source.tables]
        for pool, new, old in zip(self._pools, tables, own.tables, strict=True):
            pool.share(new)
            pool.release(old)
        own.tables, own.tokens, own.last_taken = tables, list(start[:length]), next(self._clock)
        self.keep(own, [])
        return own

    def tables(self, place: Place, more: int) -> list[list[int]]:
        """With pages for so many more tokens. Any page stands for one that is out of sight."""
        needed = self._count(len(place.tokens) + more)
        for pool, table in zip(self._pools, place.tables, strict=True):
            table += [pool.take() for _ in range(len(table), needed)]
        pairs = zip(self._pools, place.tables, strict=True)
        return [[max(x, 0) for x in table] if pool.window else table for pool, table in pairs]

    def keep(self, place: Place, tokens: Sequence[int]) -> None:
        """Notes the tokens that a step has written, and frees the pages that no token needs."""
        place.tokens += tokens
        needed = self._count(len(place.tokens))
        for pool, table in zip(self._pools, place.tables, strict=True):
            pool.release(table[needed:])
            del table[needed:]
            if pool.window:
                behind = self._first_seen(pool, len(place.tokens) - KEPT_BEHIND)
                pool.release(table[:behind])
                table[:behind] = [_GONE] * behind

    def _usable(self, place: Place, length: int, is_own: bool) -> int:
        """The first tokens of these from which another sequence can go on."""
        pairs, last = list(zip(self._pools, place.tables, strict=True)), length // self._page
        if length % self._page and not (is_own and all(x.holders[y[last]] == 1 for x, y in pairs)):
            length = last * self._page
        seen = (table[self._first_seen(x, length) : self._count(length)] for x, table in pairs)
        return 0 if any(_GONE in each for each in seen) else length

    def _first_seen(self, pool: _Allocator, position: int) -> int:
        """The first page of a table that the token at the position sees."""
        return max(position + 1 - pool.window, 0) // self._page if pool.window else 0

    def _count(self, tokens: int) -> int:
        return -(-tokens // self._page)


def _common_length(one: Sequence[int], other: Sequence[int]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
