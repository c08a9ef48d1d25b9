"""A tensor that stays on a GPU between calls."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

import numpy as np

from tilewright_runtime import tensors
from tilewright_runtime.dtypes import DType
from tilewright_runtime.format.gpu_info import Present
from tilewright_runtime.format.signature import describe_tensor


class DeviceMemory(Protocol):
    """A GPU's memory. Each back end has its own kind of view, which has a `shape`."""

    gpu: Present

    def adopt(self, array: np.ndarray, dtype: DType) -> Any:
        """Copies an array to the device, and returns a view of the copy."""

    def read(self, view: Any, dtype: DType) -> np.ndarray: ...


class DeviceTensor:
    """A tensor from `Program.on_device` or `to_device`.

    Any program on its GPU reads it in place.
    """

    def __init__(self, memory: DeviceMemory, view: Any, dtype: DType, is_torch: bool) -> None:
        self.memory, self.view, self._dtype = memory, view, dtype
        self.is_torch = is_torch
        """True if it was made from torch tensors, so that a call with it returns torch tensors."""
        self.shape: tuple[int, ...] = tuple(self.view.shape)
        self.dtype: np.dtype = dtype.numpy

    def __repr__(self) -> str:
        return (
            f"<DeviceTensor {describe_tensor(self._dtype, self.shape)} on {self.memory.gpu.name}>"
        )

    def numpy(self) -> np.ndarray:
        """Returns a copy on the host, as an array."""
        return self.memory.read(self.view, self._dtype)

    def torch(self) -> Any:
        """Returns a copy on the host, as a torch tensor."""
        importlib.import_module("torch")
        return tensors.as_torch(self.numpy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a tensor on a GPU cannot become an array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a tensor on a GPU cannot be pickled; take its numpy() first")


def returns_torch(arguments: Sequence[Any]) -> bool:
    """Tells whether a call's results are torch tensors, as they are if any argument is one.

    Without arguments, they are if the process has imported torch.
    """
    kinds = (x.is_torch if isinstance(x, DeviceTensor) else tensors.is_torch(x) for x in arguments)
    return any(kinds) if arguments else "torch" in sys.modules
