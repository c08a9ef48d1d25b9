"""Treats numpy arrays and torch tensors alike, without importing torch or copying needlessly."""

import math
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilewright_runtime.dtypes import DType
from tilewright_runtime.errors import ArgumentError

ALIGNMENT = 64
"""The alignment, in bytes, that kernels may assume of every buffer."""


def aligned_empty(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Allocates as `numpy.empty` does, but aligned, so that a program reads the array in place."""
    return _aligned(np.empty, shape, dtype)


def aligned_copy(array: np.ndarray, dtype: DTypeLike | None = None) -> np.ndarray:
    """Returns an aligned copy in row-major order, converted to `dtype` if that is given."""
    (copy := aligned_empty(array.shape, array.dtype if dtype is None else dtype))[...] = array
    return copy


def aligned_zeros(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    return _aligned(np.zeros, shape, dtype)


def _aligned(make: Callable[..., np.ndarray], shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    storage = make(size + ALIGNMENT, np.uint8)
    start = -storage.ctypes.data % ALIGNMENT
    return storage[start : start + size].view(dtype).reshape(shape)


def is_torch(value: object) -> bool:
    """Tests for a torch tensor without importing torch, which a caller who holds one has done."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_complex(value: Any) -> bool:
    if is_torch(value):
        return value.is_complex()
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "c"


def as_pairs(z: Any) -> Any:
    """Views a complex tensor as a real one whose last axis holds the two parts."""
    if is_torch(z):
        return sys.modules["torch"].view_as_real(z.resolve_conj())
    return np.asarray(z)[..., None].view(z.real.dtype)


def as_complex(pairs: Any) -> Any:
    """Undoes `as_pairs`. A `DeviceTensor` is returned as it is."""
    if isinstance(pairs, np.ndarray):
        return pairs.view(np.result_type(pairs, 1j))[..., 0]
    return sys.modules["torch"].view_as_complex(pairs) if is_torch(pairs) else pairs


def is_on_cuda(value: object) -> bool:
    return getattr(value, "is_cuda", False) and _is_plain_torch(value)


def is_dense(tensor: Any) -> bool:
    if isinstance(tensor, np.ndarray):
        return tensor.flags.c_contiguous
    return not _is_plain_torch(tensor) or tensor.is_contiguous()


def is_writable(tensor: Any) -> bool:
    if _is_plain_torch(tensor):
        strides = tensor.stride()
    elif isinstance(tensor, np.ndarray) and tensor.flags.writeable:
        strides = tensor.strides
    else:
        return False
    pairs = zip(tensor.shape, strides, strict=True)
    return 0 in tensor.shape or all(stride or size == 1 for size, stride in pairs)


def overlap(a: Any, b: Any) -> bool:
    if is_on_cuda(a) != is_on_cuda(b):
        return False
    return np.shares_memory(_as_array(a), _as_array(b))


def overwrite(target: Any, values: Any) -> None:
    if not is_torch(target):
        target[...] = _as_array(values).view(target.dtype.newbyteorder("="))
        return
    # Outside inference mode, a tensor that was made in it may not be written to.
    torch = sys.modules["torch"]
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(values)


def _is_plain_torch(tensor: Any) -> bool:
    is_strided = is_torch(tensor) and tensor.layout is sys.modules["torch"].strided
    return is_strided and (tensor.is_cpu or tensor.is_cuda)


def _as_array(tensor: Any) -> np.ndarray:
    """Views a tensor's memory as integers of the same width, since torch cannot export bf16.

    For a tensor on a GPU, the array only tells where the elements lie, and must not be read.
    """
    if not _is_plain_torch(tensor):
        return tensor if isinstance(tensor, np.ndarray) else np.empty(0)
    if tensor.is_cuda:
        strides = tuple(each * tensor.itemsize for each in tensor.stride())
        layout = {"shape": tensor.shape, "strides": strides, "typestr": f"V{tensor.itemsize}"}
        layout["data"] = tensor.data_ptr() or ALIGNMENT, True
        return np.asarray(SimpleNamespace(__array_interface__=layout))
    bits = getattr(sys.modules["torch"], f"int{8 * tensor.itemsize}")
    return tensor.detach().resolve_neg().view(bits).numpy()


def checked_array(tensor: Any, dtype: DType | None = None) -> Any:
    """Returns an argument as an array, or raises ArgumentError. A torch tensor needs `dtype`."""
    if dtype is not None and is_torch(tensor):
        if not tensor.is_cpu or tensor.layout is not sys.modules["torch"].strided:
            advice = "; to pass it in place, compile with the target 'cuda'" * is_on_cuda(tensor)
            got = f"{tensor.layout} on {tensor.device}{advice}"
            raise ArgumentError(f"arguments must be dense tensors on the CPU, got {got}")
        if dtype.numpy.isbuiltin == 1 and not (tensor.requires_grad or tensor.is_neg()):
            return tensor.numpy()
        return _as_array(tensor).view(dtype.numpy)
    if not isinstance(tensor, np.ndarray | np.generic):
        kind = type(tensor).__name__
        advice = "; take its numpy() for a program on the CPU" if hasattr(tensor, "memory") else ""
        raise ArgumentError(f"expected a numpy array or a torch tensor, got {kind}{advice}")
    return tensor


def dense_array(tensor: Any, dtype: DType) -> np.ndarray:
    """Returns a plain array in row-major order, over the tensor's own memory if possible."""
    array = np.asarray(checked_array(tensor, dtype))
    if array.flags.c_contiguous and array.dtype == dtype.numpy:
        return array.view(dtype.numpy)
    return aligned_copy(array, dtype.numpy)


def as_torch(array: np.ndarray) -> Any:
    """Returns a torch tensor over the array's memory."""
    torch = sys.modules["torch"]
    if array.dtype.isbuiltin == 1:  # as opposed to the types of ml_dtypes, which torch cannot take
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
