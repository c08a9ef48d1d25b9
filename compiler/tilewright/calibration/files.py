"""Calibration examples that lie in a file, or in a folder of files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tilewright_runtime import Error, UsageError
from tilewright_runtime.command.arrays import is_archive, read_archive, read_npy
from tilewright_runtime.format.signature import Signature

_ARRAYS, _TEXTS = (".npy", ".npz"), (".txt", ".md")
_SOUNDS = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".mp4", ".webm")


def read_tensors(path: Path, signature: Signature) -> Iterator[list[np.ndarray]]:
    """Reads the tensors of each example, in the order of `signature.inputs`."""
    names = signature.input_names
    for file in _files(path, _ARRAYS):
        if file.suffix.lower() not in _ARRAYS:
            raise UsageError(f"{file} is neither .npy nor .npz, and only an hf: model takes text")
        arrays = (
            read_archive(str(file), names)
            if is_archive(file)
            else {names[0]: read_npy(file, maps=True)}
        )
        if missing := [name for name in names if name not in arrays]:
            raise UsageError(f"{file} lacks the input {missing[0]}; save all in one .npz file")
        yield from _unstacked([arrays[name] for name in names], signature, file)


def read_texts(path: Path) -> Iterator[str]:
    """Reads each file as one text."""
    for file in _files(path, _TEXTS):
        try:
            yield file.read_text(encoding="utf-8-sig").strip()
        except UnicodeDecodeError as error:
            raise Error(f"{file} is not text in UTF-8: {error}") from error


def read_lines(path: Path) -> Iterator[str]:
    """Reads each line that is not blank as one text."""
    return filter(None, (line.strip() for text in read_texts(path) for line in text.split("\n")))


def sound_files(path: Path) -> list[Path]:
    return _files(path, _SOUNDS)


def _files(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = [x for x in path.iterdir() if x.suffix.lower() in suffixes and x.name[0] != "."]
    if not found:
        raise UsageError(
            f"the calibration set is empty: {path} has no {' or '.join(suffixes)} file"
        )
    return sorted(found)


def _unstacked(
    arrays: list[np.ndarray], signature: Signature, file: Path
) -> Iterator[list[np.ndarray]]:
    """Separates examples that are stacked along a further first axis, or along a fixed batch."""
    first, shape = arrays[0], signature.inputs[0].shape
    batch = shape[0] if shape and first.ndim == len(shape) else None
    if first.ndim == len(shape) + 1:
        parts: list[int | slice] = list(range(len(first)))
    elif isinstance(batch, int) and 0 < batch < len(first) and len(first) % batch == 0:
        parts = [slice(start, start + batch) for start in range(0, len(first), batch)]
    else:
        yield arrays
        return
    if any(each.shape[:1] != first.shape[:1] for each in arrays):
        raise UsageError(f"the inputs in {file} hold different numbers of examples")
    yield from ([each[part] for each in arrays] for part in parts)
