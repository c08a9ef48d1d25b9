"""How a language model's cache is divided into pages, and the arguments of a paged step.

Every cache is described so. A contiguous cache has one page as long as the context, and the cache
of an encoder-decoder has pages of one slot, so that beams share their whole common prefix.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

CHUNK = 512
"""The most tokens of a prefill chunk. It bounds the memory of the intermediate results, and is
enough rows to run at full speed."""
MOST_DRAFTS = 7
"""The most draft tokens of one sequence in a step."""
KEPT_BEHIND = 16
"""The positions that stay cached behind a sliding window, so that a sequence can rewind so far."""


class Piece(NamedTuple):
    """The consecutive tokens of one sequence in a step: decode tokens, or a prefill chunk."""

    tokens: Sequence[int]
    start: int
    """The position of the first token."""
    tables: Sequence[Sequence[int]]
    """The sequence's block table in each pool: its pages in the order of their positions."""
    wanted: int
    """The number of its last tokens whose logits are needed."""


@dataclass(frozen=True)
class Pool:
    """The cache of the layers that hold the same thing, and so follow the same block tables."""

    pages: int
    window: int = 0
    """The number of positions that a token sees, with its own. 0 means all."""
    holds: Literal["tokens", "source"] = "tokens"
    """Whose keys and values these are. Those of the encoder's source are written once, into one
    page for each stream."""
    can_rewind: bool = True
    """Whether dropping the last tokens leaves a valid cache of the earlier ones."""


@dataclass(frozen=True)
class Paging:
    pools: list[Pool]
    streams: int = 1
    """The number of requests that can run at once."""
    page: int = 16
    """The number of slots in a page of tokens."""
    table_step: int = 16
    """A table's length is a multiple of this, which lets attention split the keys evenly."""

    @staticmethod
    def of(streams: int, context: int, windows: Sequence[int]) -> "Paging":
        """Returns a pool for each window, so large that no use of the streams can exhaust it."""
        page = Paging.page
        whole = streams * -(-context // page)

        def pages(window: int) -> int:
            # A run of positions may start and end inside a page.
            own = (window + KEPT_BEHIND + MOST_DRAFTS) // page + 2
            return min(whole, streams * own + CHUNK // page) if window else whole

        return Paging([Pool(pages(each), each) for each in windows], streams)

    @staticmethod
    def with_sources(streams: int, slots: int) -> "Paging":
        """Returns an encoder-decoder's cache, with a source and so many slots for each stream."""
        source = Pool(streams, holds="source", can_rewind=False)
        return Paging([Pool(streams * slots), source], streams, page=1)

    @property
    def token_pools(self) -> list[Pool]:
        return [each for each in self.pools if each.holds == "tokens"]

    def arguments(self, pieces: Sequence[Piece]) -> list[np.ndarray]:
        """Returns the arguments of a step of a causal model that was compiled with `streams`.

        The last piece is the prefill chunk, whose tokens share one table, unless all its logits are
        wanted. Each other token is a decode token with a table of its own.
        """
        *decoding, chunk = pieces
        if chunk.wanted == len(chunk.tokens):
            decoding, chunk = list(pieces), Piece([], 0, [[]] * len(self.pools), 0)
        longest = max(len(each.tables[0]) for each in pieces)
        width = -(-longest // self.table_step) * self.table_step
        tokens = [token for each in decoding for token in each.tokens]
        positions = [each.start + at for each in decoding for at in range(len(each.tokens))]
        tables = np.zeros((len(self.pools), len(tokens), width), np.int64)
        chunk_table = np.zeros((len(self.pools), width), np.int64)
        chunk_table[:, : len(chunk.tables[0])] = chunk.tables
        wanted, end = list[int](), 0
        for each in (*decoding, chunk):
            row, end = end, end + len(each.tokens)
            wanted += range(end - each.wanted, end)
            if each is not chunk:
                tables[:, row:end, : len(each.tables[0])] = np.array(each.tables)[:, None]
        chunk_positions = range(chunk.start, chunk.start + len(chunk.tokens))
        lists = tokens, positions, tables, chunk.tokens, chunk_positions, chunk_table, wanted
        return [np.asarray(each, np.int64) for each in lists]
