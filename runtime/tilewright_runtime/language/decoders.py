"""Feeds tokens to an encoder-decoder, and keeps track of what its cache holds."""

from collections.abc import Sequence

import numpy as np

from tilewright_runtime.errors import RunError, UsageError
from tilewright_runtime.language.description import DECODE, ENCODE
from tilewright_runtime.language.model import Model
from tilewright_runtime.locks import exclusive
from tilewright_runtime.program import Program
from tilewright_runtime.tasks import TAKEN_OVER, call


class TreeDecoder:
    """Its beams share one cache, and logits have a row for each.

    A token's keys and values go to a free slot, and each beam sees the slots of its own tokens. So
    beams that part ways copy nothing, and a slot is free again once no beam sees it.
    It has the program's cache until a later one is made.
    """

    def __init__(self, program: Program, model: Model, source: np.ndarray) -> None:
        self._program, self._model, self._turn = program, model, object()
        self.length = 0
        """Of each beam, in tokens."""
        model.recover(program)
        with exclusive(model.lock):
            model.owner = self._turn
        self._positions = np.zeros(model.description.slots, np.int64)
        self._visible = np.zeros((1, 0), bool)
        self._call(ENCODE, source)

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        """To the only beam."""
        for token in tokens:
            logits = self.branch([0], [token])
        return logits

    def branch(self, parents: Sequence[int], tokens: Sequence[int]) -> np.ndarray:
        """The new beams, each of which continues an old one with a token."""
        count, used = len(tokens), self._visible.shape[1]
        visible = np.zeros((count, used + count), bool)
        visible[:, :used] = self._visible[parents]
        slots = np.flatnonzero(~visible.any(0))[:count]
        used = max(used, slots[-1] + 1)
        if used > len(self._positions):
            raise RunError(
                f"{count} beams of {self.length} tokens have filled the cache's "
                f"{len(self._positions)} slots; take fewer beams, or compile with a larger context"
            )
        visible[np.arange(count), slots], self._positions[slots] = True, self.length
        self._visible, self.length = np.ascontiguousarray(visible[:, :used]), self.length + 1
        tensors = np.array(tokens, np.int64), slots, self._positions[:used], self._visible
        return self._call(DECODE, *tensors)

    def _call(self, entry: str, *tensors: np.ndarray) -> np.ndarray:
        with exclusive(self._model.lock):
            if self._model.owner is not self._turn:
                raise UsageError(TAKEN_OVER)
            return call(self._program, entry, *tensors)
