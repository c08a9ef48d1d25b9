"""Passing numpy arrays and torch tensors to and from a device, without a copy where possible."""

import ctypes
import math
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilewright_runtime.backends.iree.binding import hal
from tilewright_runtime.backends.iree.memory_kinds import ON_HOST
from tilewright_runtime.dtypes import DTYPES, DType
from tilewright_runtime.errors import ArgumentError

ALIGNMENT = 64
"""What kernels assume of every buffer, in bytes."""

# Copying an array of this size takes no longer than asking numpy for its address.
_ALWAYS_COPY_BYTES = 16 << 10
_DLPACK_CPU, _DLPACK_CUDA = 1, 2


def aligned_empty(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Like `numpy.empty`, but aligned so that a program can read the array in place."""
    return _aligned(np.empty, shape, dtype)


def aligned_zeros(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    return _aligned(np.zeros, shape, dtype)


def _aligned(make: Callable[..., np.ndarray], shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    storage = make(size + ALIGNMENT, np.uint8)
    start = -storage.ctypes.data % ALIGNMENT
    return storage[start : start + size].view(dtype).reshape(shape)


def is_torch(value: object) -> bool:
    """Never imports torch: a caller who holds a tensor has imported it already."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_complex(value: Any) -> bool:
    if is_torch(value):
        return value.is_complex()
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "c"


def as_pairs(z: Any) -> Any:
    """A complex tensor as a real one, with a last axis of its two parts."""
    if is_torch(z):
        return sys.modules["torch"].view_as_real(z.resolve_conj())
    return np.asarray(z)[..., None].view(z.real.dtype)


def as_complex(pairs: Any) -> Any:
    """A `DeviceTensor` stays as it is."""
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


def lies_in(view: Any, tensor: Any) -> bool:
    """Whether a buffer view of the host's is the tensor's own memory."""
    return bool(view.byte_length) and np.may_share_memory(np.asarray(view.map()), _as_array(tensor))


def overwrite(target: Any, values: Any) -> None:
    if not is_torch(target):
        target[...] = _as_array(values).view(target.dtype.newbyteorder("="))
        return
    # Outside inference mode, a tensor that was made in it may not be written to.
    torch = sys.modules["torch"]
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(values)


def copy(tensor: Any) -> Any:
    if is_torch(tensor):
        return tensor.clone()
    result = aligned_empty(tensor.shape, tensor.dtype)
    result[...] = tensor
    return result


def _is_plain_torch(tensor: Any) -> bool:
    is_strided = is_torch(tensor) and tensor.layout is sys.modules["torch"].strided
    return is_strided and (tensor.is_cpu or tensor.is_cuda)


def _as_array(tensor: Any) -> np.ndarray:
    """Over the same memory. numpy is handed integers, since torch cannot hand it bf16.

    Over a GPU's memory, the array tells where the elements lie, and must not be read.
    """
    if not _is_plain_torch(tensor):
        return tensor if isinstance(tensor, np.ndarray) else np.empty(0)
    if tensor.is_cuda:
        place = {"data": (tensor.data_ptr() or ALIGNMENT, True), "typestr": f"V{tensor.itemsize}"}
        place |= {
            "shape": tensor.shape,
            "strides": tuple(x * tensor.itemsize for x in tensor.stride()),
        }
        return np.asarray(SimpleNamespace(__array_interface__=place))
    bits = getattr(sys.modules["torch"], f"int{8 * tensor.itemsize}")
    return tensor.detach().resolve_neg().view(bits).numpy()


def checked_array(tensor: Any, dtype: DType | None = None) -> Any:
    """An argument as numpy has it. A torch tensor passes if its `dtype` is given."""
    if dtype is not None and is_torch(tensor):
        _check_dense(tensor)
        return _as_array(tensor).view(dtype.numpy)
    if not isinstance(tensor, np.ndarray | np.generic):
        kind = type(tensor).__name__
        advice = "; take its numpy() for a program on the CPU" if hasattr(tensor, "memory") else ""
        raise ArgumentError(f"expected a numpy array or a torch tensor, got {kind}{advice}")
    return tensor


def dense_array(tensor: Any, dtype: DType) -> np.ndarray:
    """A plain array in row-major order, over the tensor's own memory if that is possible."""
    array = np.asarray(checked_array(tensor, dtype))
    if array.flags.c_contiguous and array.dtype == dtype.numpy:
        return array.view(dtype.numpy)
    (dense := aligned_empty(array.shape, dtype.numpy))[...] = array
    return dense


def as_torch(array: np.ndarray) -> Any:
    """Over the same memory."""
    torch = sys.modules["torch"]
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def _check_dense(tensor: Any) -> None:
    if not tensor.is_cpu or tensor.layout is not sys.modules["torch"].strided:
        advice = "; to pass it in place, compile with the target 'cuda'" * is_on_cuda(tensor)
        got = f"{tensor.layout} on {tensor.device}{advice}"
        raise ArgumentError(f"arguments must be dense tensors on the CPU, got {got}")


def from_numpy(device: Any, array: Any, dtype: DType) -> Any:
    if array.dtype != dtype.numpy:
        array = array.astype(dtype.numpy)  # only the byte order can differ
    if array.size == 0:
        return _empty(device, array.shape, dtype)
    if array.nbytes <= _ALWAYS_COPY_BYTES:
        buffer = device.allocator.allocate_buffer_copy(*ON_HOST, device, array.tobytes())
    else:
        # Only DLPack makes the buffer keep the array alive. It knows no bf16, hence the bytes.
        buffer = device.from_dlpack_capsule(_aligned_bytes(array).__dlpack__()).get_buffer()
    return hal.HalBufferView(buffer, array.shape, dtype.hal)


def from_torch(device: Any, tensor: Any, dtype: DType) -> Any:
    _check_dense(tensor)
    return (
        in_place(device, tensor, dtype) if tensor.numel() else _empty(device, tensor.shape, dtype)
    )


def in_place(device: Any, tensor: Any, dtype: DType) -> Any:
    """For a torch tensor in the device's memory. IREE's DLPack import crashes on an empty one."""
    torch = sys.modules["torch"]
    if tensor.data_ptr() % ALIGNMENT or not tensor.is_contiguous() or tensor.is_neg():
        tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
    if dtype.is_float8:  # IREE's DLPack knows no such type
        view = device.from_dlpack_capsule(torch._C._to_dlpack(tensor.view(torch.uint8)))
        return hal.HalBufferView(view.get_buffer(), tensor.shape, dtype.hal)
    return device.from_dlpack_capsule(torch._C._to_dlpack(tensor))


def as_view(reference: Any) -> Any:
    """The buffer view that a `VmRef` holds. Passing a reference on takes less time."""
    return reference.deref(hal.HalBufferView) if hasattr(reference, "deref") else reference


def to_numpy(view: Any, dtype: DType) -> np.ndarray:
    if not view.byte_length:
        return np.empty(view.shape, dtype.numpy)
    return np.ndarray(view.shape, dtype.numpy, view.map())


def to_torch(device: Any, view: Any, dtype: DType, gpu: int | None = None) -> Any:
    """Over the same memory, which is the host's or that of the CUDA device with this number."""
    torch = sys.modules["torch"]
    if not view.byte_length:
        home = "cpu" if gpu is None else f"cuda:{gpu}"
        return torch.empty(view.shape, dtype=getattr(torch, dtype.numpy.name), device=home)
    if dtype.is_float8:
        return to_torch(device, view, DTYPES["ui8"], gpu).view(getattr(torch, dtype.numpy.name))
    if view.element_type != dtype.hal:  # MLIR's integers have no sign
        view = hal.HalBufferView(view.get_buffer(), view.shape, dtype.hal)
    kind = _DLPACK_CPU if gpu is None else _DLPACK_CUDA
    return torch._C._from_dlpack(device.create_dlpack_capsule(view, kind, gpu or 0))


def _empty(device: Any, shape: Sequence[int], dtype: DType) -> Any:
    buffer = device.allocator.allocate_buffer(*ON_HOST, ALIGNMENT)
    return hal.HalBufferView(buffer, shape, dtype.hal)


def _aligned_bytes(array: np.ndarray) -> np.ndarray:
    """Writable bytes over the array, as IREE demands even of memory that it only reads."""
    address = array.ctypes.data
    if address % ALIGNMENT or not array.flags.c_contiguous:
        copy = aligned_empty(array.shape, array.dtype)
        copy[...] = array
        return copy.reshape(-1).view(np.uint8)
    if array.flags.writeable:
        return np.asarray(array).reshape(-1).view(np.uint8)
    alias: Any = (ctypes.c_uint8 * array.nbytes).from_address(address)
    alias.owner = array
    return np.frombuffer(alias, np.uint8)
