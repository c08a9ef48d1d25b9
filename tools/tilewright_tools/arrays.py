"""Arrays on the command line: .npy files, and static SPECs filled with seeded random values."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tilewright_runtime import Error, UsageError
from tilewright_runtime.dtypes import DTYPES
from tilewright_runtime.examples import aligned, random_array
from tilewright_runtime.files import replacing
from tilewright_tools.specs import Spec, parse_spec

_BF16 = DTYPES["bf16"].numpy


def read_arrays(texts: Sequence[str]) -> list[np.ndarray]:
    return [read_array(text, seed) for seed, text in enumerate(texts)]


def is_file(text: str) -> bool:
    """As opposed to a SPEC."""
    return text.startswith("@") or bool(Path(text).suffix) or "/" in text or Path(text).is_file()


def read_array(text: str, seed: int) -> np.ndarray:
    """The result is aligned, so a program reads it in place."""
    if is_file(text):
        values = _load(Path(text.removeprefix("@")))
    else:
        spec = parse_spec(text)
        values = random_array(spec.dtype, _static_shape(spec, text), seed)
    return aligned(values)


def read_type(text: str) -> np.ndarray:
    """Only its shape and its dtype count, so a SPEC takes no memory."""
    if is_file(text):
        return read_array(text, 0)
    spec = parse_spec(text)
    return np.broadcast_to(np.zeros((), spec.dtype.numpy), _static_shape(spec, text))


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


def _static_shape(spec: Spec, text: str) -> tuple[int, ...]:
    if spec.static_shape is None:
        raise UsageError(f"'{text}' has a dynamic size; an input needs all of its sizes")
    return spec.static_shape
