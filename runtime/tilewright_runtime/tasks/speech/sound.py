"""A recording, as blocks of mono samples at the model's rate. It can be read several times."""

import os
from collections.abc import Iterator

import numpy as np

from tilewright_runtime.errors import UsageError
from tilewright_runtime.tasks.phases import phase
from tilewright_runtime.tasks.speech import sound_files

_BLOCK_SECONDS = 10

Source = np.ndarray | str | os.PathLike[str]


class Sound:
    def __init__(self, source: Source, rate: int) -> None:
        self._rate, self._path, self._samples = rate, None, np.empty(0, np.float32)
        if isinstance(source, str | os.PathLike):
            self._path = self.name = os.fspath(source)
            sound_files.check_readable(self._path)
            return
        self._samples, self.name = np.asarray(source), "the recording"
        if self._samples.ndim != 1 or self._samples.dtype.kind != "f":
            raise UsageError(
                f"expected a path, or one channel of float samples at {rate} Hz; got "
                f"{self._samples.dtype} of the shape {list(self._samples.shape)}"
            )

    def blocks(self) -> Iterator[np.ndarray]:
        size = _BLOCK_SECONDS * self._rate
        if self._path is None:
            pending = self._from_memory(size)
        else:
            pending = sound_files.read_blocks(self._path, self._rate, size)
        while True:
            with phase("reading sound"):
                block = next(pending, None)
            if block is None:
                return
            if not np.isfinite(block).all():
                raise UsageError(f"{self.name} has a sample that is NaN or infinite")
            yield block

    def _from_memory(self, size: int) -> Iterator[np.ndarray]:
        for start in range(0, len(self._samples), size):
            yield self._samples[start : start + size].astype(np.float32, copy=False)
