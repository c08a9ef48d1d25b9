"""The native library that runs programs. Each file has a copy, and equal copies are loaded once."""

import ctypes
import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy._core._multiarray_umath import _ARRAY_API

from tilewright_runtime import tensors
from tilewright_runtime.backends import limits
from tilewright_runtime.backends.native.abi import MASK_BYTES, PYTHON, TORCH
from tilewright_runtime.backends.runner import DirectCall
from tilewright_runtime.dtypes import DTYPES, DType
from tilewright_runtime.errors import LoadError, RunError
from tilewright_runtime.system.loading import load_library
from tilewright_runtime.system.threads import usable_cpus

# The positions of two functions in numpy's C API, which never change.
_NEW_FROM_DESCR, _SET_BASE_OBJECT = 94, 282
# The position of `dltensor_from_py_object_no_sync` among the words of `DLPackExchangeAPI`.
_DLTENSOR_FROM_OBJECT = 5
_METH_O = 8
# DLPack's code for each kind of type.
_DLPACK = {"f8E4M3FN": 10, "f8E5M2": 12, "bf": 4, "f": 2, "i1": 6, "i": 0, "ui": 1}

Words = ctypes.Array[ctypes.c_int64]


def words(values: Iterable[int]) -> Words:
    listed = list(values)
    return (ctypes.c_int64 * len(listed))(*listed)


class _Method(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Library:
    """A loaded library.

    It is never unloaded: its workers run on, and results call it when freed.
    """

    def __init__(self, contents: bytes) -> None:
        try:
            self._code = load_library("tilewright", contents)
        except OSError as error:
            raise LoadError(f"the program's native library cannot be loaded: {error}") from error
        self._method = _Method(b"call", ctypes.cast(self._code.tw_call, ctypes.c_void_p), _METH_O)
        self._table = (ctypes.c_int64 * len(PYTHON)).from_address(self("python_table"))
        self._kept: list[object] = [self._method]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._kept))
        self._knows_torch = False
        functions = _words_in(_ARRAY_API, None)
        self._set(
            type_offset=object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p),
            ndarray=id(np.ndarray),
            new_array=functions[_NEW_FROM_DESCR],
            set_base=functions[_SET_BASE_OBJECT],
            descriptors=self._by_dtype(lambda dtype: id(dtype.numpy)),
            scalar_types=self._by_dtype(lambda dtype: id(dtype.numpy.type)),
            dlpack_types=self._by_dtype(_dlpack_type),
            run_error=id(RunError),
            admit=id(limits.admit),
        )

    def __call__(self, name: str, *arguments: int) -> int:
        return self.partial(name, *arguments)()

    def partial(self, name: str, *arguments: int) -> Callable[[], int]:
        """Binds one of its functions to arguments. It will run without the interpreter's lock."""
        function = self._code[f"tw_{name}"]
        function.restype = ctypes.c_int64
        return partial(function, *map(ctypes.c_int64, arguments))

    def bind(self, binding: Words) -> DirectCall:
        """Makes the built-in function of one entry point. The binding must outlive it."""
        thing, pointer = ctypes.py_object, ctypes.c_void_p
        new = _python("PyCFunction_NewEx", thing, pointer, thing, pointer)
        return new(ctypes.addressof(self._method), ctypes.addressof(binding), None)

    def use_cpus(self) -> None:
        """Tells the library on which CPUs new workers may run."""
        mask = sum(1 << cpu for cpu in usable_cpus() if cpu < 8 * MASK_BYTES)
        contents = ctypes.create_string_buffer(mask.to_bytes(MASK_BYTES, "little"))
        self("set_cpus", ctypes.addressof(contents))

    def meet_torch(self) -> None:
        """Lets the library take and return torch tensors, if the process has imported torch."""
        if self._knows_torch or (torch := sys.modules.get("torch")) is None:
            return

        def converter(dtype: DType) -> int:
            return id(torch.from_numpy if dtype.numpy.isbuiltin == 1 else tensors.as_torch)

        self._kept.append(is_neg := torch._C.TensorBase.is_neg)
        self._set(is_neg=id(is_neg), to_torch=self._by_dtype(converter))
        self._describe_torch(torch)
        self._set(tensor=id(torch.Tensor), parameter=id(torch.nn.Parameter))
        self._knows_torch = True

    def _describe_torch(self, torch: Any) -> None:
        """Fills the table `TORCH`. Without DLPack's exchange API, Python reads the tensors."""
        if (capsule := getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)) is None:
            return
        objects = {
            "requires_grad_name": sys.intern("requires_grad"),
            "is_grad_enabled": torch.is_grad_enabled,
            "is_tracing": torch._C._is_tracing,
            "dispatch_mode_count": torch._C._len_torch_dispatch_stack,
            "forward_ad_globals": vars(torch.autograd.forward_ad),
            "dual_level_name": sys.intern("_current_level"),
        }
        self._kept.append(objects)
        table = (ctypes.c_int64 * len(TORCH)).from_address(self("torch_table"))
        for name, each in objects.items():
            table[TORCH.index(name)] = id(each)
        exchange = _words_in(capsule, b"dlpack_exchange_api")
        table[TORCH.index("describe")] = exchange[_DLTENSOR_FROM_OBJECT]

    def _set(self, **values: int) -> None:
        for name, value in values.items():
            self._table[PYTHON.index(name)] = value

    def _by_dtype(self, entry: Callable[[DType], int]) -> int:
        """Builds an array that a dtype's code indexes, and returns its address."""
        self._kept.append(table := words([0, *map(entry, DTYPES.values())]))
        return ctypes.addressof(table)


@cache
def library_of(kind: type[Library], contents: bytes) -> Library:
    return kind(contents)


def _python(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _words_in(capsule: object, name: bytes | None) -> Any:
    """Returns the table of functions that a capsule points to."""
    read = _python("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return ctypes.cast(read(capsule, name), ctypes.POINTER(ctypes.c_int64))


def _dlpack_type(dtype: DType) -> int:
    """Packs a dtype's `DLDataType` into one number: the code, the bits, and one lane."""
    code = _DLPACK.get(dtype.name, _DLPACK.get(dtype.name.rstrip("0123456789"), 0))
    return code | 8 * dtype.numpy.itemsize << 8 | 1 << 16
