"""Arrays on the command line: .npy and .npz files, and SPECs for seeded random values."""

import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.lib import format as npy
from numpy.lib.npyio import NpzFile

from tilewright_runtime import Error, UsageError
from tilewright_runtime.command.specs import Spec, parse_spec
from tilewright_runtime.dtypes import DTYPES
from tilewright_runtime.examples import aligned, random_array
from tilewright_runtime.system.files import replacing
from tilewright_runtime.tensors import as_pairs, is_complex

_Read = TypeVar("_Read")
_BF16 = DTYPES["bf16"].numpy


def read_arrays(texts: Sequence[str], names: Sequence[str]) -> list[np.ndarray]:
    """Reads the inputs in the entry point's order, with complex ones as pairs of reals."""
    return [as_pairs(x) if is_complex(x) else x for x in in_order(texts, names, read_array)]


def in_order(
    texts: Sequence[str], names: Sequence[str], read: Callable[[str, int], _Read]
) -> list[_Read | np.ndarray]:
    """Returns the inputs of these names: from .npz files by name, and the other texts in order."""
    named: dict[str, _Read | np.ndarray] = {}
    for text in filter(is_archive, texts):
        arrays = read_archive(text, names)
        if twice := arrays.keys() & named.keys():
            raise UsageError(f"two .npz files have the input {min(twice)}")
        named |= arrays
    others: list[_Read | np.ndarray] = [
        read(x, at) for at, x in enumerate(texts) if not is_archive(x)
    ]
    if not named:
        return others
    missing = [name for name in names if name not in named]
    if len(missing) != len(others):
        raise UsageError(
            f"the inputs are {', '.join(names)}; an .npz file gives {', '.join(named)}, "
            f"and {len(others)} more are given where {len(missing)} are left"
        )
    named |= zip(missing, others, strict=True)
    return [named[name] for name in names]


def is_archive(text: str | Path) -> bool:
    return Path(text).suffix.lower() == ".npz"


def read_archive(text: str, names: Sequence[str] | None = None) -> dict[str, np.ndarray]:
    """Reads an .npz file, and matches its keys to `names`. `arr_0` and so on mean positions."""
    path = _existing(text)
    try:
        with path.open("rb") as file, NpzFile(file) as archive:
            arrays = {key: aligned(_with_bf16(archive[key])) for key in archive}
    except (ValueError, EOFError, AttributeError, zipfile.BadZipFile, zlib.error) as error:
        raise Error(f"{path} is not a readable .npz file: {error}") from error
    if names is None:
        return arrays
    known = {f"arr_{at}": name for at, name in enumerate(names)} | {name: name for name in names}
    known = {name.lower(): name for name in names} | known
    found = {known.get(key) or known.get(key.lower()): values for key, values in arrays.items()}
    if None in found or len(found) != len(arrays) or not arrays:
        given = ", ".join(arrays) or "nothing"
        raise UsageError(f"{path} has {given}, but the inputs are {', '.join(names)}")
    return {name: values for name, values in found.items() if name}


def is_file(text: str) -> bool:
    """Tells a file's name from a SPEC."""
    has_suffix = bool(Path(text.replace("torch.", "")).suffix)
    return text.startswith("@") or has_suffix or "/" in text or Path(text).is_file()


def read_array(text: str, seed: int) -> np.ndarray:
    """Reads a .npy file or fills a SPEC, into an aligned array that a program reads in place."""
    if is_file(text):
        return aligned(read_npy(_existing(text)))
    spec = _static_spec(text)
    return aligned(random_array(spec.dtype, spec.example_shape, seed))


def read_type(text: str, _seed: int = 0) -> np.ndarray:
    """Returns an array of the right shape and dtype. For a SPEC, it takes no memory."""
    if is_file(text):
        return read_array(text, 0)
    spec = _static_spec(text)
    return np.broadcast_to(np.zeros((), spec.dtype.numpy), spec.example_shape)


def write_array(path: Path, array: np.ndarray) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        np.save(file, _storable(array))


def write_archive(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, _storable(array))


def _storable(array: np.ndarray) -> np.ndarray:
    """Converts bf16 and float8, which the .npy format lacks, to f32, which holds them exactly."""
    is_foreign = array.dtype.name.startswith(("bfloat16", "float8"))
    return array.astype(np.float32) if is_foreign else array


def _existing(text: str) -> Path:
    if not (path := Path(text.removeprefix("@"))).is_file():
        raise UsageError(f"no such file: {path}")
    return path


def read_npy(path: Path, maps: bool = False) -> np.ndarray:
    """Reads a .npy file. If it maps the file, only the parts that are used are read."""
    try:
        with path.open("rb") as file:
            return _with_bf16(npy.open_memmap(path, "r") if maps else npy.read_array(file))
    except (ValueError, EOFError) as error:
        raise Error(f"{path} is not a readable .npy file: {error}") from error


def _with_bf16(values: np.ndarray) -> np.ndarray:
    """Reads raw pairs of bytes as bf16, since that is how numpy.save writes that type."""
    return values.view(_BF16) if values.dtype == np.dtype("V2") else values


def _static_spec(text: str) -> Spec:
    spec = parse_spec(text)
    if not all(isinstance(size, int) for size in spec.shape):
        raise UsageError(f"'{text}' has a dynamic size; an input needs all of its sizes")
    return spec
