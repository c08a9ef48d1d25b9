"""The calling conventions of language models: what one step can take, and as which arguments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright_runtime.format.signature import ENTRY
from tilewright_runtime.language.paging import Paging, Piece

ENCODE, DECODE = "encode", "decode"
"""The entry points of an encoder-decoder."""


@dataclass(frozen=True)
class Convention:
    entry: str
    """The entry point that takes a step and returns logits."""
    arguments: Callable[[Paging, Sequence[Piece]], list[np.ndarray]]
    source_arguments: Callable[[np.ndarray, int], list[np.ndarray]] | None = None
    """Makes the arguments of `encode` from a source and its stream, if there is an encoder."""
    is_lockstep: bool = False
    """Whether a step takes one token of each sequence, all at the same position, and equally many
    sequences of each request. A model then needs no more than its own code for a batch."""
    takes_drafts: bool = False
    """Whether a step can return the logits of several tokens of one sequence."""
    is_exclusive: bool = False
    """Whether a new request ends the earlier ones, which would have to prefill again in turn."""


def _contiguous(_paging: Paging, pieces: Sequence[Piece]) -> list[np.ndarray]:
    """Returns the tokens of the only piece, and their positions."""
    ((tokens, start, _, _),) = pieces
    return [np.array([tokens], np.int64), np.arange(start, start + len(tokens))]


def _batched(_paging: Paging, pieces: Sequence[Piece]) -> list[np.ndarray]:
    """Returns the tokens and their block tables, both by source and beam, and the streams."""
    streams = list(dict.fromkeys(each.tables[1][0] for each in pieces))
    tokens = np.array([each.tokens for each in pieces], np.int64).reshape(len(streams), -1)
    tables = np.array([each.tables[0] for each in pieces], np.int64).reshape(*tokens.shape, -1)
    return [tokens, tables, np.array(streams, np.int64)]


def _masked(paging: Paging, pieces: Sequence[Piece]) -> list[np.ndarray]:
    """Returns the beams' tokens and slots, each slot's position, and the slots that each sees."""
    (tokens,), (tables,), _ = _batched(paging, pieces)
    positions = np.zeros(tables.max() + 1, np.int64)
    positions[tables] = np.arange(tables.shape[1])
    visible = np.zeros((len(tokens), len(positions)), bool)
    np.put_along_axis(visible, tables, True, 1)
    return [tokens, tables[:, -1].copy(), positions, visible]


CONVENTIONS = {
    "contiguous": Convention(ENTRY, _contiguous, is_exclusive=True),
    "paged": Convention(ENTRY, Paging.arguments, takes_drafts=True),
    "batched": Convention(DECODE, _batched, lambda x, at: [x, np.array([at])], is_lockstep=True),
    # This is the code in an encoder-decoder's file of format 8 or 9.
    "masked": Convention(DECODE, _masked, lambda x, _: [x], is_lockstep=True),
}
