"""Decodes a file's sound with FFmpeg, to its real end, whatever length its header states."""

import math
import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any, BinaryIO

import numpy as np

from tilewright_runtime.errors import UsageError
from tilewright_runtime.tasks.common import TruncationWarning, import_extra

KINDS = "WAV, FLAC, MP3, Ogg, M4A, MP4 or WebM"
# FFmpeg's names for the containers that it may read. Among its others are playlists, which would
# make it open the files and the addresses that they name.
_CONTAINERS = (
    "wav,w64,aiff,au,caf,flac,mp3,ogg,aac,ac3,amr,mov,matroska,asf,avi,flv,mpeg,mpegts,"
    "nistsphere,voc,ircam,wv"
)
_RIFF = struct.Struct("<4sI4s")
# The head of an MP4 box: its size and its type, and then its real size if the first one is 1.
_BOX = struct.Struct(">I4sQ")
# The seam of two MP3s loses one frame, which has fewer seconds and bytes than these.
_SHORTEST_GAP, _LARGEST_MP3_FRAME = 0.2, 2048


def check_readable(path: str) -> None:
    with _opened(path):
        pass


def read_blocks(path: str, rate: int, size: int) -> Iterator[np.ndarray]:
    """Yields the first sound track in blocks of at most `size` samples, with its channels averaged.

    The rate and the channels may change on the way, as where two recordings have been joined.
    """
    av = import_extra("av", "transcribe")
    with _opened(path) as container:
        for _, frames in groupby(_frames(path, container), _kind_of):
            resampler = av.AudioResampler("flt", rate=rate, frame_size=size)
            for frame in frames:
                yield from map(_averaged, resampler.resample(frame))
            yield from map(_averaged, resampler.resample(None))


def _frames(path: str, container: Any) -> Iterator[Any]:
    """Passes over what is not sound, such as a tag between two MP3s, and warns if sound is lost."""
    av, end, gaps = import_extra("av", "transcribe"), math.inf, list[float]()
    try:
        for packet in container.demux(container.streams.audio[0]):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                frames = []
                gaps += [end] * (packet.size > _LARGEST_MP3_FRAME)
            for frame in frames:
                if (start := frame.time) is not None:
                    gaps += [end] * (start - end > _SHORTEST_GAP)
                    end, frame.pts = start + frame.samples / frame.sample_rate, None
                yield frame
    except av.FFmpegError as error:
        raise UsageError(
            f"cannot read {path}{f' past {end:.1f} s' * (end < math.inf)}: it is damaged, or it "
            f"joins recordings of different kinds ({error.strerror})"
        ) from error
    if gaps:
        at = gaps[0] if gaps[0] < math.inf else 0
        notice = f"{path} has a gap, or data that is not sound, first at {at:.1f} s; is it damaged?"
        warnings.warn(notice, TruncationWarning, stacklevel=1)


def _kind_of(frame: Any) -> tuple[int, str, str]:
    return frame.sample_rate, frame.layout.name, frame.format.name


def _averaged(frame: Any) -> np.ndarray:
    channels = frame.to_ndarray().reshape(-1, frame.layout.nb_channels).T
    return sum(channels[1:], channels[0]) / np.float32(len(channels))


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    av = import_extra("av", "transcribe")
    try:
        with open(path, "rb") as file:
            if not file.seekable():
                raise UsageError(f"cannot read {path}: it is a pipe; save it to a file")
            if sum(each == b"ftyp" for each in _mp4_boxes(file)) > 1:
                raise UsageError(f"cannot read {path}: it joins MP4 files; pass them one by one")
            options = {"format_whitelist": _CONTAINERS}
            options |= {"ignore_length": "1"} if _is_unfinished_wav(file) else {}
            with av.open(file, container_options=options) as container:
                # FFmpeg may go by the suffix alone, and then finds a track without a rate.
                codecs = (each.codec_context for each in container.streams.audio[:1])
                if not any(each and each.sample_rate for each in codecs):
                    raise UsageError(f"cannot read {path} as {KINDS}: it has no sound track")
                yield container
    except av.FFmpegError as error:
        raise UsageError(f"cannot read {path} as {KINDS}: {error.strerror}") from error
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def _mp4_boxes(file: BinaryIO) -> Iterator[bytes]:
    """Yields the types of an MP4's outer boxes. FFmpeg would pass over those of a second MP4."""
    at, end = 0, os.fstat(file.fileno()).st_size
    while at + _BOX.size <= end:
        size, kind, large = _BOX.unpack(os.pread(file.fileno(), _BOX.size, at))
        if (size := large if size == 1 else size) < 8 or (not at and kind != b"ftyp"):
            return
        yield kind
        at += size


def _is_unfinished_wav(file: BinaryIO) -> bool:
    """Whether this is a WAV file whose recorder stopped before it wrote the final length."""
    tag, length, kind = _RIFF.unpack(os.pread(file.fileno(), _RIFF.size, 0).ljust(_RIFF.size))
    is_wrong = abs(os.fstat(file.fileno()).st_size - length) > _RIFF.size
    return (tag, kind) == (b"RIFF", b"WAVE") and is_wrong
