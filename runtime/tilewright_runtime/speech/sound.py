"""A recording, as blocks of mono samples at the model's rate. It can be read several times."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tilewright_runtime.errors import UsageError
from tilewright_runtime.phases import phase
from tilewright_runtime.tasks import import_extra

_BLOCK_SECONDS = 10

Source = np.ndarray | str | os.PathLike[str]


class Sound:
    def __init__(self, source: Source, rate: int) -> None:
        self._rate, self._path, self._samples = rate, None, np.empty(0, np.float32)
        if isinstance(source, str | os.PathLike):
            self._path = self.name = os.fspath(source)
            with self._opened():
                return
        self._samples, self.name = np.asarray(source), "the recording"
        if self._samples.ndim != 1 or self._samples.dtype.kind != "f":
            raise UsageError(
                f"expected a path, or one channel of float samples at {rate} Hz; got "
                f"{self._samples.dtype} of the shape {list(self._samples.shape)}"
            )

    def blocks(self) -> Iterator[np.ndarray]:
        pending = self._from_file() if self._path else self._from_memory()
        while True:
            with phase("reading sound"):
                block = next(pending, None)
            if block is None:
                return
            if not np.isfinite(block).all():
                raise UsageError(f"{self.name} has a sample that is NaN or infinite")
            yield block

    def _from_memory(self) -> Iterator[np.ndarray]:
        size = _BLOCK_SECONDS * self._rate
        for start in range(0, len(self._samples), size):
            yield self._samples[start : start + size].astype(np.float32, copy=False)

    def _from_file(self) -> Iterator[np.ndarray]:
        soxr = import_extra("soxr", "transcribe")
        with self._opened() as file:
            resampler = soxr.ResampleStream(file.samplerate, self._rate, 1)
            convert = np.asarray if file.samplerate == self._rate else resampler.resample_chunk
            while len(block := file.read(_BLOCK_SECONDS * file.samplerate, "float32", True)):
                yield convert(block.mean(1))
            if file.samplerate != self._rate:
                yield resampler.resample_chunk(np.empty(0, np.float32), last=True)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        soundfile = import_extra("soundfile", "transcribe")
        try:
            with open(self.name, "rb") as raw:
                if not raw.seekable():
                    raise UsageError(f"cannot read {self.name}: it is a pipe; save it to a file")
                with soundfile.SoundFile(raw.fileno(), closefd=False) as file:
                    yield file
        except OSError as error:
            raise UsageError(f"cannot read {self.name}: {error.strerror}") from error
        except soundfile.LibsndfileError as error:
            reason = error.error_string.rstrip(".")
            raise UsageError(
                f"cannot read {self.name} as WAV, FLAC, MP3 or Ogg: {reason}"
            ) from error
