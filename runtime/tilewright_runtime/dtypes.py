"""The element types that cross a program's boundary, under each library's name for them."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from iree.runtime import HalElementType


@dataclass(frozen=True)
class DType:
    """An element type. PyTorch spells each one as numpy does."""

    name: str
    numpy: np.dtype
    hal: int

    @property
    def is_float8(self) -> bool:
        """Such a type is for storage: it can be moved and converted, but has no arithmetic."""
        return self.name.startswith("f8")

    def __str__(self) -> str:
        return self.name


DTYPES = {
    name: DType(name, np.dtype(scalar), int(hal))
    for name, scalar, hal in [
        ("f8E4M3FN", ml_dtypes.float8_e4m3fn, HalElementType.FLOAT_8_E4M3_FN),
        ("f8E5M2", ml_dtypes.float8_e5m2, HalElementType.FLOAT_8_E5M2),
        ("f16", np.float16, HalElementType.FLOAT_16),
        ("bf16", ml_dtypes.bfloat16, HalElementType.BFLOAT_16),
        ("f32", np.float32, HalElementType.FLOAT_32),
        ("f64", np.float64, HalElementType.FLOAT_64),
        ("i1", np.bool_, HalElementType.BOOL_8),
        ("i8", np.int8, HalElementType.SINT_8),
        ("i16", np.int16, HalElementType.SINT_16),
        ("i32", np.int32, HalElementType.SINT_32),
        ("i64", np.int64, HalElementType.SINT_64),
        ("ui8", np.uint8, HalElementType.UINT_8),
        ("ui16", np.uint16, HalElementType.UINT_16),
        ("ui32", np.uint32, HalElementType.UINT_32),
        ("ui64", np.uint64, HalElementType.UINT_64),
    ]
}
_BY_LIBRARY_NAME = {dtype.numpy.name: dtype for dtype in DTYPES.values()}


def find_dtype(library_dtype: object) -> DType | None:
    """Looks up a numpy or torch dtype, whatever its byte order."""
    name = library_dtype.name if isinstance(library_dtype, np.dtype) else str(library_dtype)
    return _BY_LIBRARY_NAME.get(name.removeprefix("torch."))
