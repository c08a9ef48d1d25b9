"""The interface of a memory that holds IREE's buffers, and its implementation for the host."""

import ctypes
from typing import Any, Protocol

import numpy as np

from tilewright_runtime import tensors
from tilewright_runtime.backends.iree.binding import hal
from tilewright_runtime.backends.iree.devices import inline_device
from tilewright_runtime.backends.iree.memory_kinds import ON_HOST
from tilewright_runtime.dtypes import DType

# Copying an array of this size takes no longer than asking numpy for its address.
_ALWAYS_COPY_BYTES = 16 << 10


class Memory(Protocol):
    """The host's or a GPU's memory. A view is an IREE buffer view, or a reference to one."""

    def adopt(self, array: np.ndarray, dtype: DType) -> Any:
        """Returns a view with the array's values, over the array's memory if that is possible."""

    def read(self, view: Any, dtype: DType) -> np.ndarray:
        """Returns an array with the view's values, over the view's memory if that is possible."""

    def copy(self, view: Any, dtype: DType) -> Any: ...

    def refill(self, view: Any, dtype: DType, values: np.ndarray | None) -> Any:
        """Returns a view that replaces this one, and holds the values or else zeros."""


class _Host:
    def adopt(self, array: np.ndarray, dtype: DType) -> Any:
        device = inline_device()
        if array.dtype != dtype.numpy:
            array = array.astype(dtype.numpy)  # only the byte order can differ
        if array.size == 0:
            buffer = device.allocator.allocate_buffer(*ON_HOST, tensors.ALIGNMENT)
        elif array.nbytes <= _ALWAYS_COPY_BYTES:
            buffer = device.allocator.allocate_buffer_copy(*ON_HOST, device, array.tobytes())
        else:
            # Only DLPack makes the buffer keep the array alive. It knows no bf16, hence the bytes.
            buffer = device.from_dlpack_capsule(_aligned_bytes(array).__dlpack__()).get_buffer()
        return hal.HalBufferView(buffer, array.shape, dtype.hal)

    def read(self, view: Any, dtype: DType) -> np.ndarray:
        view = as_view(view)
        return np.ndarray(view.shape, dtype.numpy, view.map() if view.byte_length else None)

    def copy(self, view: Any, dtype: DType) -> Any:
        return self.adopt(tensors.aligned_copy(self.read(view, dtype)), dtype)

    def refill(self, view: Any, dtype: DType, values: np.ndarray | None) -> Any:
        """Overwrites the view, so that the next call does not wait for fresh pages."""
        if values is None:
            self.read(view, dtype).reshape(-1).view(np.uint8).fill(0)
        else:
            self.read(view, dtype)[...] = values
        return view


HOST: Memory = _Host()


def as_view(reference: Any) -> Any:
    """Returns the buffer view that a `VmRef` holds. Passing the reference on takes less time."""
    return reference.deref(hal.HalBufferView) if hasattr(reference, "deref") else reference


def _aligned_bytes(array: np.ndarray) -> np.ndarray:
    """Returns aligned, writable bytes, as IREE demands even of memory that it only reads."""
    address = array.ctypes.data
    if address % tensors.ALIGNMENT or not array.flags.c_contiguous:
        array = tensors.aligned_copy(array)
    if array.flags.writeable:
        return np.asarray(array).reshape(-1).view(np.uint8)
    alias: Any = (ctypes.c_uint8 * array.nbytes).from_address(address)
    alias.owner = array
    return np.frombuffer(alias, np.uint8)
