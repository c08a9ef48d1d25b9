"""The buffers that a model changes. They stay in IREE's hands from one call to the next."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from tilewright_runtime import tensors
from tilewright_runtime.backends.iree.memory import Memory
from tilewright_runtime.format.signature import Signature


class State:
    def __init__(
        self,
        signature: Signature,
        initial: Callable[[], list[np.ndarray]],
        memory_of: Callable[[int], Memory],
    ) -> None:
        """`memory_of` takes the position of one of the entry point's operands."""
        self._specs, self._zeroed, self._initial = signature.state, signature.zeroed, initial
        self._memory: Callable[[int], Memory] = lambda at: memory_of(len(signature.inputs) + at)
        self._views: list[Any] | None = None

    @property
    def views(self) -> list[Any]:
        """A call replaces the items. The host's zeros take no memory until they are written to."""
        if self._views is None:
            shapes = [(cast(tuple[int], x.shape), x.dtype.numpy) for x in self._specs]
            self._views = self._adopted([tensors.aligned_zeros(*each) for each in shapes])
            self._restore_values()
        return self._views

    def reset(self) -> None:
        if self._views is not None:
            for at in self._zeroed:
                self.refill(at, None)
            self._restore_values()

    def save(self) -> list[np.ndarray] | None:
        """None before the first call."""
        return self._views and [
            self._memory(at).read(view, self._specs[at].dtype).copy()
            for at, view in enumerate(self._views)
        ]

    def load(self, saved: Sequence[np.ndarray] | None) -> None:
        if saved:
            self._views = self._adopted(list(map(tensors.copy, saved)))

    def take_over(self, other: "State") -> None:
        self._views = other._views

    def _restore_values(self) -> None:
        if len(self._zeroed) < len(self._specs):
            for at, values in enumerate(self._initial()):
                if at not in self._zeroed:
                    self.refill(at, values)

    def refill(self, at: int, values: np.ndarray | None) -> None:
        self.views[at] = self._memory(at).refill(self.views[at], self._specs[at].dtype, values)

    def _adopted(self, arrays: Sequence[np.ndarray]) -> list[Any]:
        return [self._memory(at).adopt(x, self._specs[at].dtype) for at, x in enumerate(arrays)]
