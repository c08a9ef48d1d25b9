"""Lets PyTorch resize a result that lies in a program's memory, without copying it first.

A storage over foreign memory has no allocator, so `resize_` and a growing `out=` fail on it. Given
one, it grows like any other: PyTorch copies the values to new memory and releases the old. Python
has no way to set an allocator, so this writes to the fields of `c10::StorageImpl`.
"""

import ctypes
from functools import cache

import numpy as np
import torch

from tilewright_runtime import CompileError


class _StorageImpl(ctypes.Structure):
    _fields_ = (
        ("_vtable_and_counts", ctypes.c_int64 * 2),
        ("data", ctypes.c_int64),
        ("_deleter_context_and_device", ctypes.c_int64 * 3),
        ("size", ctypes.c_int64),
        ("_has_symbolic_size", ctypes.c_bool),
        ("is_resizable", ctypes.c_bool),
        ("_materializer", ctypes.c_int64),
        ("allocator", ctypes.c_int64),
    )


def make_resizable(tensor: torch.Tensor) -> None:
    storage = tensor.untyped_storage()
    if tensor.is_cpu and not storage.resizable():
        fields = _fields_of(storage)
        fields.allocator, fields.is_resizable = _cpu_allocator(), True


def _fields_of(storage: torch.UntypedStorage) -> _StorageImpl:
    return _StorageImpl.from_address(storage._cdata)


@cache
def _cpu_allocator() -> int:
    """Returns the address of PyTorch's CPU allocator, after checking `_StorageImpl`'s layout."""
    own = torch.UntypedStorage(24, device="cpu")
    foreign = torch.from_numpy(np.empty(5)).untyped_storage()
    for storage in (own, foreign):
        fields = _fields_of(storage)
        found = fields.data, fields.size, fields.is_resizable, bool(fields.allocator)
        if found != (storage.data_ptr(), storage.nbytes(), storage is own, storage is own):
            raise CompileError(
                f"the tilewright backend cannot make results for PyTorch {torch.__version__}; "
                "install the version that Tilewright requires"
            )
    return _fields_of(own).allocator
