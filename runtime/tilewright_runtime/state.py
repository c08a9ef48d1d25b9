"""The buffers that a model changes. They stay in IREE's hands from one call to the next."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from tilewright_runtime import tensors
from tilewright_runtime.devices import inline_device
from tilewright_runtime.signature import Signature


class State:
    def __init__(self, signature: Signature, initial: Callable[[], list[np.ndarray]]) -> None:
        self._specs, self._zeroed, self._initial = signature.state, signature.zeroed, initial
        self._views: list[Any] | None = None

    @property
    def views(self) -> list[Any]:
        """A call replaces the items. Zeros take no memory until they are written to."""
        if self._views is None:
            self._views = [
                self._adopted(at, tensors.aligned_zeros(cast(tuple[int], x.shape), x.dtype.numpy))
                for at, x in enumerate(self._specs)
            ]
            self._restore_values()
        return self._views

    def reset(self) -> None:
        """In the same memory, so that the next call does not wait for fresh pages."""
        if self._views is not None:
            for at in self._zeroed:
                self._array(at).reshape(-1).view(np.uint8).fill(0)
            self._restore_values()

    def save(self) -> list[np.ndarray] | None:
        """None before the first call."""
        return self._views and [self._array(at).copy() for at in range(len(self._specs))]

    def load(self, saved: Sequence[np.ndarray] | None) -> None:
        if saved:
            self._views = [self._adopted(at, tensors.copy(x)) for at, x in enumerate(saved)]

    def take_over(self, other: "State") -> None:
        self._views = other._views

    def _restore_values(self) -> None:
        if len(self._zeroed) < len(self._specs):
            for at, values in enumerate(self._initial()):
                if at not in self._zeroed:
                    self._array(at)[...] = values

    def _array(self, at: int) -> np.ndarray:
        return tensors.to_numpy(tensors.as_view(self.views[at]), self._specs[at].dtype)

    def _adopted(self, at: int, array: np.ndarray) -> Any:
        return tensors.from_numpy(inline_device(), array, self._specs[at].dtype)
