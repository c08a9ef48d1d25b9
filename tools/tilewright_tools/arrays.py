"""Arrays on the command line: .npy files, and static SPECs filled with seeded random values."""

from pathlib import Path

import numpy as np

from tilewright_runtime import Error, UsageError, aligned_empty
from tilewright_runtime.dtypes import DTYPES
from tilewright_runtime.files import replacing
from tilewright_tools.specs import parse_spec

_BF16 = DTYPES["bf16"].numpy


def read_array(text: str, seed: int) -> np.ndarray:
    """The result is aligned, so a program reads it in place."""
    path = Path(text.removeprefix("@"))
    is_file = text.startswith("@") or path.suffix or "/" in text or path.is_file()
    values = _load(path) if is_file else _random(text, seed)
    array = aligned_empty(values.shape, values.dtype.newbyteorder("="))
    array[...] = values
    return array


def write_array(path: Path, array: np.ndarray) -> None:
    """The .npy format has no bf16 or float8, so those are written as f32, which holds them."""
    is_foreign = array.dtype.name.startswith(("bfloat16", "float8"))
    with replacing(path) as draft, draft.open("wb") as file:
        np.save(file, array.astype(np.float32) if is_foreign else array)


def _load(path: Path) -> np.ndarray:
    if not path.is_file():
        raise UsageError(f"no such file: {path}")
    try:
        with path.open("rb") as file:
            values = np.lib.format.read_array(file)
    except (ValueError, EOFError) as error:
        raise Error(f"{path} is not a readable .npy file: {error}") from error
    # This is how numpy.save writes an array of ml_dtypes.bfloat16.
    return values.view(_BF16) if values.dtype == np.dtype("V2") else values


def _random(text: str, seed: int) -> np.ndarray:
    spec = parse_spec(text)
    if spec.static_shape is None:
        raise UsageError(f"'{text}' has a dynamic size; an input needs all of its sizes")
    generator = np.random.default_rng(seed)
    if "f" in spec.dtype.name:
        return generator.standard_normal(spec.static_shape, np.float32).astype(spec.dtype.numpy)
    return generator.integers(0, 2, spec.static_shape).astype(spec.dtype.numpy)
