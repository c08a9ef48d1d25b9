"""A tensor that stays on a GPU between calls."""

import importlib
from typing import Any, NoReturn, Protocol

import numpy as np

from tilewright_runtime import tensors
from tilewright_runtime.dtypes import DType
from tilewright_runtime.format.gpu_info import Present
from tilewright_runtime.format.signature import describe_tensor


class DeviceMemory(Protocol):
    """A GPU's memory. Each runtime has its own kind of view, which has a `shape`."""

    gpu: Present

    def adopt(self, array: np.ndarray, dtype: DType) -> Any:
        """Copies an array to the device, and returns a view of the copy."""

    def read(self, view: Any, dtype: DType) -> np.ndarray: ...


class DeviceTensor:
    """Comes from `Program.on_device` or `to_device`. Any program on that GPU reads it in place."""

    def __init__(self, memory: DeviceMemory, view: Any, dtype: DType, is_torch: bool) -> None:
        self.memory, self.view, self._dtype = memory, tensors.as_view(view), dtype
        self.is_torch = is_torch
        """Whether it comes from torch tensors, and so leads to results of that kind."""
        self.shape: tuple[int, ...] = tuple(self.view.shape)
        self.dtype: np.dtype = dtype.numpy

    def __repr__(self) -> str:
        return (
            f"<DeviceTensor {describe_tensor(self._dtype, self.shape)} on {self.memory.gpu.name}>"
        )

    def numpy(self) -> np.ndarray:
        """A copy on the host."""
        return self.memory.read(self.view, self._dtype)

    def torch(self) -> Any:
        """A copy on the host."""
        importlib.import_module("torch")
        return tensors.as_torch(self.numpy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a tensor on a GPU cannot become an array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a tensor on a GPU cannot be pickled; take its numpy() first")


def leads_to_torch(argument: Any) -> bool:
    """Whether a call with this argument returns torch tensors."""
    return argument.is_torch if isinstance(argument, DeviceTensor) else tensors.is_torch(argument)
