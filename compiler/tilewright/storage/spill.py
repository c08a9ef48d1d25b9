"""Keeps a large model's rearranged weights in temporary files, and not beside it in memory."""

import mmap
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


class Spill:
    def __init__(self) -> None:
        self._held = 0
        self._maps: list[mmap.mmap] = []
        self._file: IO[bytes] | None = None

    def keep(self, array: np.ndarray) -> np.ndarray:
        """The array itself, or the same values in a file."""
        if array.nbytes < _SMALL_BYTES or self._held + array.nbytes <= _IN_MEMORY_BYTES:
            self._held += array.nbytes
            return array
        try:
            file = self._with_room(array.nbytes)
            start = file.tell()
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
            file.seek(-array.nbytes % mmap.PAGESIZE, 1)
            file.flush()
        except OSError as error:
            raise Error(
                f"cannot write the weights to {gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder with room for three copies of them"
            ) from error
        self.release()
        return np.frombuffer(self._maps[-1], array.dtype, array.size, start).reshape(array.shape)

    def release(self) -> None:
        """Gives back the pages that have been read. Another read brings them in again."""
        for each in self._maps:
            each.madvise(mmap.MADV_DONTNEED)

    def _with_room(self, size: int) -> IO[bytes]:
        if self._file is None or self._file.tell() + size > len(self._maps[-1]):
            self._file = TemporaryFile(prefix="tilewright-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._file.truncate(max(size, _FILE_BYTES))
            self._maps.append(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
        return self._file
