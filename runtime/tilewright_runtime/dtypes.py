"""The element types that cross a program's boundary, under each library's name for them."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class DType:
    """An element type. PyTorch spells each one as numpy does."""

    name: str
    numpy: np.dtype
    hal: int
    """IREE's number for the type, with its kind in the top byte and its bits in the lowest."""

    @property
    def is_float8(self) -> bool:
        """True for a float of 8 bits, which can be moved and converted but has no arithmetic."""
        return self.name.startswith("f8")

    def __str__(self) -> str:
        return self.name


DTYPES = {
    name: DType(name, np.dtype(scalar), hal << 24 | 8 * np.dtype(scalar).itemsize)
    for name, scalar, hal in [
        ("f8E4M3FN", ml_dtypes.float8_e4m3fn, 0x25),
        ("f8E5M2", ml_dtypes.float8_e5m2, 0x24),
        ("f16", np.float16, 0x21),
        ("bf16", ml_dtypes.bfloat16, 0x22),
        ("f32", np.float32, 0x21),
        ("f64", np.float64, 0x21),
        ("i1", np.bool_, 0x13),
        ("i8", np.int8, 0x11),
        ("i16", np.int16, 0x11),
        ("i32", np.int32, 0x11),
        ("i64", np.int64, 0x11),
        ("ui8", np.uint8, 0x12),
        ("ui16", np.uint16, 0x12),
        ("ui32", np.uint32, 0x12),
        ("ui64", np.uint64, 0x12),
    ]
}
_BY_LIBRARY_NAME = {dtype.numpy.name: dtype for dtype in DTYPES.values()}


def find_dtype(library_dtype: object) -> DType | None:
    """Looks up a numpy or torch dtype, whatever its byte order."""
    name = library_dtype.name if isinstance(library_dtype, np.dtype) else str(library_dtype)
    return _BY_LIBRARY_NAME.get(name.removeprefix("torch."))
