"""Making complex tensors, and taking them apart. The primitives do all the rest on their parts."""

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
