"""Works with tensors on PyTorch's `cuda` device. A caller who has one has imported torch."""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

from tilewright_runtime.dtypes import DTYPES, DType
from tilewright_runtime.errors import ArgumentError
from tilewright_runtime.format.gpu_info import Present


def current_device() -> int:
    """Returns the number of the device that PyTorch has selected for this thread, or 0."""
    torch = sys.modules.get("torch")
    return torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0


def current_stream(gpu: Present) -> int:
    return sys.modules["torch"]._C._cuda_getCurrentRawStream(gpu.number)


def dense(tensor: Any, gpu: Present) -> Any:
    """Returns a tensor in row-major order, copying it only if it is not in that order already."""
    if tensor.get_device() != gpu.number:
        raise ArgumentError(
            f"a tensor is on {tensor.device}, but the program runs on cuda:{gpu.number}; "
            f"move it there, or load the program inside torch.cuda.device({tensor.get_device()})"
        )
    if tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return tensor.detach().clone(memory_format=sys.modules["torch"].contiguous_format)


def allocate(size: int, gpu: Present) -> Any:
    return sys.modules["torch"].UntypedStorage(size or 1, device=_device(gpu.number))


def tensor_in(storage: Any, offset: int, shape: Sequence[int], dtype: DType, gpu: Present) -> Any:
    """Makes a tensor that starts so many bytes into the storage. An empty one needs none."""
    empty, settings = sys.modules["torch"].empty, _settings(dtype.name, gpu.number)
    if storage is None:
        return empty(shape, **settings)
    return empty(0, **settings).set_(storage, offset // dtype.numpy.itemsize, shape)


@cache
def _device(number: int) -> Any:
    return sys.modules["torch"].device("cuda", number)


@cache
def _settings(dtype: str, number: int) -> dict[str, Any]:
    return {
        "dtype": getattr(sys.modules["torch"], DTYPES[dtype].numpy.name),
        "device": _device(number),
    }
