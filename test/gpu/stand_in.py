"""Helpers for the scripts that run against cuda_driver.c, which must be the process's driver."""

import ctypes
import re
import sys
from contextlib import contextmanager
from unittest import mock

from tilewright_runtime import Program
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.gpus import torch_tensors

driver = ctypes.CDLL("libcuda.so.1")
_DLPACK_CUDA = 2


def count(name):
    return ctypes.c_int.in_dll(driver, name).value


def read_journal(with_addresses=True):
    """The lines since the last reading."""
    length = ctypes.c_int.in_dll(driver, "journal_length")
    text = ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(driver, "journal")), length.value)
    length.value = 0
    return text.decode() if with_addresses else re.sub(r"@\d+", "@", text.decode())


def load_in_iree(path):
    """Loads a program as a host does for which the file has no native code."""
    artifact = Artifact(path)
    artifact.cuda_host = None
    return Program(artifact)


def at_each_launch(function):
    is_native = isinstance(function, ctypes._CFuncPtr)
    return _setting("at_launch", function if is_native else ctypes.CFUNCTYPE(None)(function))


def allocations_up_to(size):
    return _setting("largest_allocation", size)


@contextmanager
def _setting(name, value):
    variable = ctypes.c_void_p.in_dll(driver, name)
    before, variable.value = variable.value, ctypes.cast(value, ctypes.c_void_p).value
    yield
    variable.value = before


def pretend_that_torch_has_cuda(device):
    """Returns torch, whose attribute `stream` is then the current stream.

    PyTorch for the CPU can hold a tensor on `cuda`, although it cannot allocate one. So results
    lie on the CPU, which is the stand-in's memory too.
    """
    import torch

    torch.cuda._lazy_init, torch.cuda.current_stream = mock.Mock(), mock.Mock()
    torch.cuda.is_initialized, torch.cuda.current_device = lambda: True, lambda: device
    torch._C._cuda_getCurrentRawStream, torch.stream = lambda _: torch.stream, 0
    torch_tensors._device = lambda _: torch.device("cpu")
    return torch


def on_cuda(array, device):
    """A copy that claims to lie on that device."""
    torch = sys.modules["torch"]
    capsule = torch._C._to_dlpack(torch.tensor(array))
    contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )(capsule, b"dltensor")
    (ctypes.c_int * 4).from_address(contents)[2:] = _DLPACK_CUDA, device
    return torch._C._from_dlpack(capsule)
