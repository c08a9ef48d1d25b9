"""Loads a shared library from bytes, without needing a folder that allows executable files."""

import ctypes
import os

_MFD_CLOEXEC = 1


def load_library(name: str, contents: bytes) -> ctypes.CDLL:
    """Loads the library through an anonymous file, and raises OSError if that fails.

    The file comes from the C library, because a Python that was built against an old glibc, such as
    conda-forge's, has no `os.memfd_create`. Its descriptor stays open: the loader identifies a
    library by its path, and would mistake a later file with the same number for this one.
    """
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    with open(descriptor, "wb", closefd=False) as file:
        file.write(contents)
    return ctypes.CDLL(f"/proc/self/fd/{descriptor}")
