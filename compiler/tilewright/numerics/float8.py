"""Rounding to a float8 type as PyTorch does, in integer operations that any kernel can run."""

import ml_dtypes
import numpy as np

from tilewright.mlir import ir
from tilewright.mlir.scalars import Scalar, integer, where
from tilewright_runtime.dtypes import DTYPES

_FRACTION_BITS, _BIAS, _NAN = 23, 127, 0x7F


def to_float8(x: Scalar, of: ir.Type) -> Scalar:
    """Rounds an f32 to the nearest float8, ties to even. A type without infinity saturates."""
    dtype = DTYPES[str(of)].numpy
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    dropped, size = _FRACTION_BITS - info.nmant, abs(x)
    rebiased = size.bits - (_BIAS - 1 + info.minexp << _FRACTION_BITS)
    normal = rebiased + ((1 << dropped - 1) - 1) + (rebiased >> dropped & 1) >> dropped
    # For a subnormal, adding this leaves its multiple of the smallest subnormal in the low bits.
    rounder = size.like(float(info.smallest_subnormal) * 2**_FRACTION_BITS)
    small = (size + rounder).bits - rounder.bits
    has_infinity = bool(np.isinf(np.array(np.inf).astype(dtype)))
    top = int(np.array(info.max, dtype).view(np.uint8)) + has_infinity
    code = where(size < float(info.smallest_normal), small, normal.min(top))
    code = where(x.is_nan, _NAN, code) | (x.bits >> 24 & 0x80)
    return code.to(integer(8)).reinterpret(of)
