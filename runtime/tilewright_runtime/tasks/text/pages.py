"""Keeps track of which tokens the cache holds, and in which pages."""

import heapq
import weakref
from bisect import bisect_left
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from itertools import count

from tilewright_runtime.language.paging import KEPT_BEHIND, Paging, Pool
from tilewright_runtime.tasks.text.requests import TokenSequence

_GONE = -1
"""Stands in a block table for a page that a sliding window has left behind."""


@dataclass(eq=False)
class BlockTable:
    """A sequence's part of the cache. It outlives the sequence, so a later one can reuse it."""

    pages: list[list[int]]
    """The pages in the order of their positions, in the pool for each size of sliding window."""
    tokens: list[int] = field(default_factory=list)
    last_used: int = 0


class _Allocator:
    """Gives out the lowest free page, so that memory is touched only as far as it is needed."""

    def __init__(self, pool: Pool, part: int, parts: int) -> None:
        self.window, self.size = pool.window, pool.pages // parts
        self.free = list(range(part * self.size, (part + 1) * self.size))
        self.holders = Counter[int]()

    def take(self) -> int:
        self.holders[page := heapq.heappop(self.free)] = 1
        return page

    def share(self, pages: Sequence[int]) -> None:
        self.holders.update(page for page in pages if page != _GONE)

    def release(self, pages: Sequence[int]) -> None:
        for page in (each for each in pages if each != _GONE):
            self.holders[page] -= 1
            if not self.holders[page]:
                heapq.heappush(self.free, page)


class Pages:
    """Block tables that share the pages of common prefixes. None writes to a shared page."""

    def __init__(self, paging: Paging, tables: int, stream: int | None = None) -> None:
        """Manages the whole cache, or in an encoder-decoder the equal share of one `stream`."""
        share = (0, 1) if stream is None else (stream, paging.streams)
        self.stream, self._page, self._clock = stream, paging.page, count(1)
        self.can_rewind = all(each.can_rewind for each in paging.token_pools)
        self._pools = [_Allocator(each, *share) for each in paging.token_pools]
        self._tables = [BlockTable([[] for _ in self._pools]) for _ in range(tables)]
        self.held = weakref.WeakKeyDictionary[TokenSequence, BlockTable]()

    @property
    def slots(self) -> int:
        return self._page * min(each.size for each in self._pools)

    def admit(
        self, sequence: TokenSequence, uncached: int, running: Container[TokenSequence]
    ) -> bool:
        """Gives the sequence a table with its longest cached prefix, short of `uncached` tokens.

        If all tables are held, it evicts a sequence that is not running, or else returns False.
        """
        held, prefix = dict(self.held), sequence.tokens[:-uncached]
        if len(held) == len(self._tables):
            if (victim := next((each for each in held if each not in running), None)) is None:
                return False
            del held[victim], self.held[victim]
        common = {each: _common_length(each.tokens, prefix) for each in self._tables}

        def loss(table: BlockTable) -> tuple[int, int]:
            """Prefers a table that is mostly the prefix, and else the least recently used one."""
            is_continued = 2 * common[table] > len(table.tokens)
            return -common[table] * is_continued, table.last_used

        own = min((each for each in self._tables if each not in held.values()), key=loss)
        usable = {each: self._usable(each, common[each], each is own) for each in self._tables}
        origin = max(self._tables, key=usable.__getitem__)
        self._copy(origin, own, usable[origin])
        own.last_used, self.held[sequence] = next(self._clock), own
        return True

    def grow(self, table: BlockTable, more: int, running: Container[TokenSequence]) -> bool:
        """Adds pages for more tokens, evicting idle tables if need be. Returns whether they fit."""
        missing = self._count(len(table.tokens) + more) - len(table.pages[0])
        if any(len(pool.free) < missing for pool in self._pools):
            self.held = weakref.WeakKeyDictionary(
                {sequence: own for sequence, own in self.held.items() if sequence in running}
            )
            for idle in set(self._tables).difference(self.held.values()):
                self._copy(idle, idle, 0)
            if any(len(pool.free) < missing for pool in self._pools):
                return False
        for pool, pages in zip(self._pools, table.pages, strict=True):
            pages += [pool.take() for _ in range(missing)]
        return True

    def arguments(self, table: BlockTable) -> list[list[int]]:
        """Returns a step's pages in each pool. The source's one page has its stream's number.

        Page 0 stands for those behind a sliding window, which the model's mask hides.
        """
        pairs = zip(self._pools, table.pages, strict=True)
        tables = [[max(x, 0) for x in pages] if pool.window else pages for pool, pages in pairs]
        return tables if self.stream is None else [*tables, [self.stream]]

    def keep(self, table: BlockTable, tokens: Sequence[int]) -> None:
        """Notes the tokens that a step has written, and frees the pages that no token needs."""
        table.tokens += tokens
        needed = self._count(len(table.tokens))
        for pool, pages in zip(self._pools, table.pages, strict=True):
            pool.release(pages[needed:])
            del pages[needed:]
            if pool.window:
                behind = self._first_seen(pool, len(table.tokens) - KEPT_BEHIND)
                pool.release(pages[:behind])
                pages[:behind] = [_GONE] * behind

    def _copy(self, origin: BlockTable, table: BlockTable, length: int) -> None:
        """Makes the table refer to the first tokens of the origin, and to nothing else."""
        shared = [each[: self._count(length)] for each in origin.pages]
        for pool, new, old in zip(self._pools, shared, table.pages, strict=True):
            same = _common_length(new, old)
            pool.share(new[same:])
            pool.release(old[same:])
        table.pages, table.tokens = shared, origin.tokens[:length]
        self.keep(table, [])

    def _usable(self, table: BlockTable, length: int, is_own: bool) -> int:
        """Returns how many of the table's first `length` tokens another sequence can go on from."""
        if not self.can_rewind:  # as with a recurrent state
            return length if is_own and length == len(table.tokens) else 0
        pairs, last = list(zip(self._pools, table.pages, strict=True)), length // self._page
        # Pages are never copied, so only its sole holder can go on inside a page.
        if length % self._page and not (is_own and all(x.holders[y[last]] == 1 for x, y in pairs)):
            length = last * self._page
        seen = (y[self._first_seen(x, length) : self._count(length)] for x, y in pairs if x.window)
        return 0 if any(_GONE in each for each in seen) else length

    def _first_seen(self, pool: _Allocator, position: int) -> int:
        """Returns the index of the first page in the window of the token at this position."""
        return max(position + 1 - pool.window, 0) // self._page

    def _count(self, tokens: int) -> int:
        return -(-tokens // self._page)


def _common_length(one: list[int], other: list[int]) -> int:
    """Returns the length of the common prefix. Comparing slices is far quicker than a loop."""
    ends = range(1, min(len(one), len(other)) + 1)
    return bisect_left(ends, True, key=lambda end: one[:end] != other[:end])
