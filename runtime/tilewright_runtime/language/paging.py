"""The layout of a paged cache, and the arguments of a step of the program that has it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

CHUNK = 512
"""The most tokens of a prompt in a step. It bounds the memory of the intermediate results, and is
enough rows to run at full speed."""
MOST_DRAFTS = 7
"""For one sequence in a step."""
KEPT_BEHIND = 16
"""Positions before a sliding window that stay, so that a next turn may differ in the last few."""


class Piece(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    start: int
    """The position of the first."""
    tables: Sequence[Sequence[int]]
    """For each pool, the sequence's pages in the order of their positions."""
    wanted: int
    """The logits after so many of its last tokens are needed."""

    @property
    def is_single_tokens(self) -> bool:
        """A step takes any number of these, and one other piece."""
        return self.wanted == len(self.tokens)


@dataclass(frozen=True)
class Pool:
    """Each layer with the same window has so many pages, and all follow the same tables."""

    pages: int
    window: int = 0
    """The positions that a token sees, with its own. 0 means all."""


@dataclass(frozen=True)
class Paging:
    pools: list[Pool]
    streams: int = 1
    page: int = 16
    """Slots in a page."""
    table_step: int = 16
    """A table's length is a multiple of this, which lets attention split the keys evenly."""

    @staticmethod
    def of(streams: int, context: int, windows: Sequence[int]) -> "Paging":
        """With pools that no use of the streams can exhaust."""
        page = Paging.page
        whole = streams * -(-context // page)

        def pages(window: int) -> int:
            # A run of positions may start and end inside a page.
            own = (window + KEPT_BEHIND + MOST_DRAFTS) // page + 2
            return min(whole, streams * own + CHUNK // page) if window else whole

        return Paging([Pool(pages(each), each) for each in windows], streams)

    def arguments(self, pieces: Sequence[Piece]) -> list[np.ndarray]:
        """The tokens, positions and tables of single tokens, those of a piece, and the rows wanted.

        A piece that is not single tokens must come last.
        """
        singles = [each for each in pieces if each.is_single_tokens]
        (long,) = pieces[len(singles) :] or [Piece([], 0, [[]] * len(self.pools), 0)]
        longest = max(len(each.tables[0]) for each in pieces)
        width = -(-longest // self.table_step) * self.table_step
        tokens = [token for each in singles for token in each.tokens]
        positions = [each.start + at for each in singles for at in range(len(each.tokens))]
        tables = np.zeros((len(self.pools), len(tokens), width), np.int64)
        of_piece, row = np.zeros((len(self.pools), width), np.int64), 0
        for each in singles:
            own = np.array(each.tables)
            tables[:, row : row + len(each.tokens), : own.shape[1]] = own[:, None]
            row += len(each.tokens)
        of_piece[:, : len(long.tables[0])] = long.tables
        end = row + len(long.tokens)
        wanted = [*range(row), *range(end - long.wanted, end)]
        lists = tokens, positions, tables, long.tokens, range(long.start, long.start + end - row)
        return [np.asarray(each, np.int64) for each in (*lists, of_piece, wanted)]
