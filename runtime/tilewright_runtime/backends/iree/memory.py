"""Where a program's buffers lie: what the host's memory and a GPU's can both do."""

from typing import Any, Protocol

import numpy as np

from tilewright_runtime import tensors
from tilewright_runtime.backends.iree.devices import inline_device
from tilewright_runtime.dtypes import DType


class Memory(Protocol):
    """A view is an IREE buffer view, or a reference to one."""

    def adopt(self, array: np.ndarray, dtype: DType) -> Any:
        """A view with the array's values, and with its memory if that is possible."""

    def read(self, view: Any, dtype: DType) -> np.ndarray:
        """The view's values, in its own memory if that is possible."""

    def copy(self, view: Any, dtype: DType) -> Any: ...

    def refill(self, view: Any, dtype: DType, values: np.ndarray | None) -> Any:
        """A view to take this one's place, with the values or with zeros."""


class _Host:
    def adopt(self, array: np.ndarray, dtype: DType) -> Any:
        return tensors.from_numpy(inline_device(), array, dtype)

    def read(self, view: Any, dtype: DType) -> np.ndarray:
        return tensors.to_numpy(tensors.as_view(view), dtype)

    def copy(self, view: Any, dtype: DType) -> Any:
        return self.adopt(tensors.copy(self.read(view, dtype)), dtype)

    def refill(self, view: Any, dtype: DType, values: np.ndarray | None) -> Any:
        """In the same memory, so that the next call does not wait for fresh pages."""
        if values is None:
            self.read(view, dtype).reshape(-1).view(np.uint8).fill(0)
        else:
            self.read(view, dtype)[...] = values
        return view


HOST: Memory = _Host()
