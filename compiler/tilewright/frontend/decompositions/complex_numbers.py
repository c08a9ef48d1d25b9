"""Decompositions that build complex tensors, take them apart, and raise them to simple powers.

For all other operators, the primitives work on the real and imaginary parts.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.frontend.decompositions.registry import aten, decomposes, prims
from tilewright.frontend.recording.traced import CURRENT, join, split


@decomposes(aten.complex.default)
def from_parts(real: Tensor, imaginary: Tensor) -> Tensor:
    return join(*torch.broadcast_tensors(real, imaginary))


@decomposes(aten.polar.default)
def polar(length: Tensor, angle: Tensor) -> Tensor:
    return join(length * angle.cos(), length * angle.sin())


@decomposes(aten.real, prims.real)
def real(x: Tensor) -> Tensor:
    return split(x)[0] if x.is_complex() else x


@decomposes(aten.imag, prims.imag)
def imaginary(x: Tensor) -> Tensor:
    return split(x)[1]


@decomposes(aten._conj, aten.conj_physical, aten._conj_physical, prims.conj, prims.conj_physical)
def conjugate(x: Tensor) -> Tensor:
    return join(x.real, -x.imag) if x.is_complex() else x


@decomposes(aten._neg_view)
def negated(x: Tensor) -> Tensor:
    return -x


@decomposes(aten.view_as_real)
def as_pairs(x: Tensor) -> Tensor:
    known = CURRENT.get().pairs.get(x.value)
    return torch.stack(split(x), -1) if known is None else known.snapshot()


@decomposes(aten.view_as_complex)
def from_pairs(x: Tensor) -> Tensor:
    joined = join(x.select(-1, 0), x.select(-1, 1))
    CURRENT.get().pairs[joined.value] = x.snapshot()
    return joined


_SIMPLE_POWERS: dict[complex, Callable[[Tensor], Tensor]] = {
    -2: lambda z: (z * z).reciprocal(),
    -1: torch.reciprocal,
    -0.5: torch.rsqrt,
    0: torch.ones_like,
    3: lambda z: z * z * z,
}
"""The powers that eager PyTorch computes without a logarithm, which matters at zero and infinity.

`torch._refs.pow` already does so for the exponents 0.5, 1 and 2.
"""


@decomposes(aten.pow.Tensor_Scalar)
def power(x: Tensor, exponent: Any) -> Tensor:
    simple = _SIMPLE_POWERS.get(exponent) if isinstance(exponent, int | float | complex) else None
    if simple and (dtype := torch.result_type(x, exponent)).is_complex:
        return simple(x.to(dtype))
    return torch._refs.pow(x, exponent)
