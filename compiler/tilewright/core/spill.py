"""Keeps a large model's rearranged weights in temporary files, and not beside it in memory."""

import mmap
import os
import weakref
from tempfile import TemporaryFile, gettempdir
from typing import IO

import numpy as np

from tilewright_runtime import Error

# This much stays in memory, which is all of a small model.
_IN_MEMORY_BYTES = 256 << 20
_SMALL_BYTES = 64 << 10
# Each file takes two descriptors, so one holds many arrays. It is sparse until they are written.
_FILE_BYTES = 1 << 30

FileRange = tuple[int, int, int]
"""A file descriptor, an offset and a size."""


class Spill:
    def __init__(self) -> None:
        self._held = 0
        self._files: list[tuple[IO[bytes], mmap.mmap]] = []

    @property
    def is_in_use(self) -> bool:
        return bool(self._files)

    def keep(self, array: np.ndarray) -> np.ndarray:
        """Returns the array itself, or once memory is used up, the same values in a file."""
        if array.nbytes < _SMALL_BYTES or self._held + array.nbytes <= _IN_MEMORY_BYTES:
            self._held += array.nbytes
            return array
        try:
            file, contents = self._with_room(array.nbytes)
            start = file.tell()
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            file.seek(-array.nbytes % mmap.PAGESIZE, os.SEEK_CUR)
            file.flush()
        except OSError as error:
            raise Error(
                f"cannot write the weights to {gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder with room for two copies of them"
            ) from error
        for _, each in self._files:  # what has been read since need not stay in memory
            each.madvise(mmap.MADV_DONTNEED)
        return np.frombuffer(contents, array.dtype, array.size, start).reshape(array.shape)

    def range_of(self, array: np.ndarray) -> FileRange | None:
        for file, contents in self._files:
            offset = array.ctypes.data - np.frombuffer(contents, np.uint8).ctypes.data
            if 0 <= offset < len(contents):
                return file.fileno(), offset, array.nbytes
        return None

    def _with_room(self, size: int) -> tuple[IO[bytes], mmap.mmap]:
        if not self._files or self._files[-1][0].tell() + size > len(self._files[-1][1]):
            file = TemporaryFile(prefix="tilewright-")  # noqa: SIM115
            weakref.finalize(self, file.close)
            file.truncate(max(size, _FILE_BYTES))
            self._files.append((file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
        return self._files[-1]
