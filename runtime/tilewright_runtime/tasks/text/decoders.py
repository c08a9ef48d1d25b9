"""Feeds tokens to an encoder-decoder, and keeps track of what its cache holds."""

from collections.abc import Sequence

import numpy as np

from tilewright_runtime.errors import RunError, UsageError
from tilewright_runtime.program import Program
from tilewright_runtime.tasks.common import TAKEN_OVER, call, recover
from tilewright_runtime.tasks.text.description import DECODE, ENCODE


class CacheFull(RunError):
    """The beams have more tokens of their own than the cache has slots."""


class TreeDecoder:
    """Decodes beams that share one cache. Its logits have a row for each beam.

    A token's keys and values go to a free slot, and each beam sees the slots of its own tokens. So
    beams that part ways copy nothing, and a slot is free again once no beam sees it.
    Use it inside `owning_cache`. It fails once anything else has changed the program's state.
    """

    def __init__(self, program: Program, slots: int, source: np.ndarray) -> None:
        recover(program)
        self._program, self._changes = program, program.changes
        self.length = 0
        """The number of tokens in each beam."""
        self._positions = np.zeros(slots, np.int64)
        self._visible = np.zeros((1, 0), bool)
        self._call(ENCODE, source)

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        """Appends the tokens to the first beam, and drops any others."""
        for token in tokens:
            logits = self.branch([0], [token])
        return logits

    def rewind(self, length: int) -> None:
        """Goes back to one beam of the first tokens, which all the beams must share."""
        used = self._visible.shape[1]
        self._visible, self.length = self._visible[:1] & (self._positions[:used] < length), length

    def branch(self, parents: Sequence[int], tokens: Sequence[int]) -> np.ndarray:
        """Replaces the beams with new ones, each of which continues an old one with a token."""
        count, used = len(tokens), self._visible.shape[1]
        visible = np.zeros((count, used + count), bool)
        visible[:, :used] = self._visible[parents]
        slots = np.flatnonzero(~visible.any(0))[:count]
        used = max(used, slots[-1] + 1)
        if used > len(self._positions):
            raise CacheFull(
                f"{count} beams of {self.length} tokens have filled the cache's "
                f"{len(self._positions)} slots; take fewer beams, or compile with a larger context"
            )
        visible[np.arange(count), slots], self._positions[slots] = True, self.length
        self._visible, self.length = np.ascontiguousarray(visible[:, :used]), self.length + 1
        tensors = np.array(tokens, np.int64), slots, self._positions[:used], self._visible
        return self._call(DECODE, *tensors)

    def _call(self, entry: str, *tensors: np.ndarray) -> np.ndarray:
        if self._program.changes == self._changes:
            logits, self._changes = call(self._program, entry, *tensors), self._changes + 1
            if self._program.changes == self._changes:  # or else a signal handler came between
                return logits
        raise UsageError(TAKEN_OVER)
