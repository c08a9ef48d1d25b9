"""Fourier transforms of any length, from a primitive that transforms many short lines at once.

A long line is seen as a matrix, whose columns and then rows are transformed, with twiddle factors
between the two. A real line is transformed as a complex one of half the length.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor
from torch._refs import fft as references
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilewright.frontend.decompositions.registry import OURS, aten, decomposes, positions, prims
from tilewright.frontend.recording import primitives
from tilewright.frontend.recording.symbols import static
from tilewright.frontend.recording.traced import join, split
from tilewright.mlir.locations import kept_exact
from tilewright.patterns.fourier import LARGEST_PRIME, LONGEST

# The primitive puts one line in each vector lane, so it needs about this many lines.
_LINES = 8
# From this length on, a line can be reshaped into a matrix with `_LINES` rows and columns.
_DIVISIBLE = 128

# The C++ implementations of these operators need static sizes, so we use the Python references.
OURS.update({getattr(aten, f"fft_{x}").default: getattr(references, x) for x in references.__all__})


def _roots(exponents: np.ndarray, order: int) -> np.ndarray:
    """Returns `exp(-2j * pi * exponents / order)`, with exact values at multiples of pi/2."""
    roots = np.exp(-2j * np.pi / order * (exponents % order))
    return np.where(4 * exponents % order == 0, roots.round(), roots)


def _table(values: np.ndarray, dtype: torch.dtype, name: str) -> Tensor:
    with torch.utils._python_dispatch._disable_current_modes():
        stored = torch.from_numpy(np.ascontiguousarray(values)).to(dtype)
    return primitives.constant(stored, f"fft.{name}")


def _lines(x: Tensor, is_transposed: bool) -> Tensor:
    """Transforms the last axis. With `is_transposed`, the result's last two axes are swapped."""
    length, dtype = x.shape[-1], x.dtype.to_real()
    roots = _roots(np.arange(length), length)
    with kept_exact():
        table = _table(np.stack([roots.real, roots.imag], 1), dtype, "roots")
        return join(*primitives.fourier(torch.stack(split(x)), table, is_transposed))


def _by_stages(x: Tensor, axis: int = -1) -> Tensor:
    """Transforms an axis whose length has only small prime factors."""
    axis, length = axis % x.dim(), x.shape[axis]
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    if length == 1:
        return x
    if length <= LONGEST and not statically_known_true(after < _LINES):
        return _lines(x.view(before, length, after).mT, True).view(x.shape)
    if axis != x.dim() - 1:
        return _by_stages(x.movedim(axis, -1)).movedim(-1, axis)
    height = max(
        each for each in sympy.divisors(length) if each <= min(LONGEST, math.isqrt(length))
    )
    is_few = statically_known_true(before < _LINES) and length >= _DIVISIBLE and height > 1
    if length <= LONGEST and not is_few:
        # Merging the outer axes fills the vectors, but keeps the producer of x from being fused.
        is_full = x.dim() > 1 and not statically_known_true(x.shape[-2] < _LINES * _LINES)
        return _lines(x if is_full else x.view(before, length), False).view(x.shape)
    columns = _lines(x.unflatten(-1, (height, -1)).mT, True)
    twiddles = _roots(np.arange(height)[:, None] * np.arange(length // height), length)
    rows = columns * _table(twiddles, x.dtype, "twiddles")
    return (_lines(rows, True) if rows.shape[-1] <= LONGEST else _by_stages(rows).mT).flatten(-2)


def _by_convolution(x: Tensor) -> Tensor:
    """Transforms the last axis by Bluestein's method: a chirp convolution of power-of-two size."""
    length, dtype = x.shape[-1], x.dtype.to_complex()
    size, chirp = 1 << (2 * length - 2).bit_length(), _roots(np.arange(length) ** 2, 2 * length)
    kernel = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    factors = _table(chirp, dtype, "chirp")
    spectrum = _by_stages(aten.constant_pad_nd(x * factors, [0, size - length]))
    product = spectrum * _table(np.fft.fft(kernel) / size, dtype, "kernel")
    return _by_stages(product.conj())[..., :length].conj() * factors


def _length(x: Tensor, axis: int) -> int:
    if (length := static(x.shape[axis])) is None:
        raise NotImplementedError("the length of a transform must be static")
    return length


def _transform(x: Tensor, axis: int, is_forward: bool = True) -> Tensor:
    """Transforms one axis, unnormalized. The inverse swaps the two parts before and after."""
    x = x.to(x.dtype.to_complex())
    if not is_forward:
        return join(*split(_transform(join(*split(x)[::-1]), axis))[::-1])
    if max(sympy.primefactors(_length(x, axis)), default=1) <= LARGEST_PRIME:
        return _by_stages(x, axis)
    return _by_convolution(x.movedim(axis, -1)).movedim(-1, axis)


def _untangled(z: Tensor, mirrored: Tensor, factors: np.ndarray) -> Tensor:
    """Converts between the transform of a real line and that of its pairs as complex numbers."""
    conjugate = mirrored.conj()
    return z + conjugate + (z - conjugate) * _table(factors, z.dtype, "halves")


def _of_real(x: Tensor) -> Tensor:
    """Transforms the last axis of a real tensor, and leaves out the negative frequencies."""
    if (length := _length(x, -1)) % 2:
        return _transform(x, -1)[..., : length // 2 + 1]
    z = _transform(join(x[..., ::2] * 0.5, x[..., 1::2] * 0.5), -1)
    wrapped, mirrored = torch.cat([z, z[..., :1]], -1), torch.cat([z[..., :1], z.flip(-1)], -1)
    return _untangled(wrapped, mirrored, -1j * _roots(np.arange(length // 2 + 1), length))


def _to_real(half: Tensor, length: int) -> Tensor:
    """Inverts `_of_real`, unnormalized. The zero and Nyquist frequencies are taken as real."""
    frequencies = positions(length // 2 + 1, 0, 1)
    is_real = (frequencies == 0) | (2 * frequencies == length)
    half = join(half.real, half.imag.masked_fill(is_real, 0))
    if length % 2:
        return _transform(torch.cat([half, half[..., 1:].flip(-1).conj()], -1), -1, False).real
    factors = 1j * _roots(-np.arange(length // 2), length)
    z = _transform(_untangled(half[..., :-1], half[..., 1:].flip(-1), factors), -1, False)
    return torch.stack(split(z), -1).flatten(-2)


@decomposes(prims.fft_c2c)
def complex_to_complex(x: Tensor, *, dim: Sequence[int], forward: bool) -> Tensor:
    for axis in dim:
        x = _transform(x, axis, forward)
    return x


@decomposes(prims.fft_r2c)
def real_to_complex(x: Tensor, *, dim: Sequence[int], onesided: bool) -> Tensor:
    axis = dim[-1]
    last = _of_real(x.movedim(axis, -1)).movedim(-1, axis) if onesided else _transform(x, axis)
    return complex_to_complex(last, dim=dim[:-1], forward=True)


@decomposes(prims.fft_c2r)
def complex_to_real(x: Tensor, *, dim: Sequence[int], last_dim_size: int) -> Tensor:
    given = complex_to_complex(x, dim=dim[:-1], forward=False).movedim(dim[-1], -1)
    length = int(last_dim_size)
    half = aten.constant_pad_nd(given, [0, length // 2 + 1 - given.shape[-1]])
    return _to_real(half, length).movedim(-1, dim[-1])


def _normalized(x: Tensor, lengths: Sequence[Any], normalization: int) -> Tensor:
    """Applies ATen's normalization: 0 is none, 1 divides by sqrt(length), and 2 by the length."""
    return x * int(math.prod(lengths)) ** (-normalization / 2) if normalization else x


@decomposes(aten._fft_c2c.default)
def _c2c(x: Tensor, dim: Sequence[int], normalization: int, forward: bool) -> Tensor:
    result = complex_to_complex(x, dim=dim, forward=forward)
    return _normalized(result, [x.shape[axis] for axis in dim], normalization)


@decomposes(aten._fft_r2c.default)
def _r2c(x: Tensor, dim: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    result = real_to_complex(x, dim=dim, onesided=onesided)
    return _normalized(result, [x.shape[axis] for axis in dim], normalization)


@decomposes(aten._fft_c2r.default)
def _c2r(x: Tensor, dim: Sequence[int], normalization: int, last_dim_size: int) -> Tensor:
    result = complex_to_real(x, dim=dim, last_dim_size=last_dim_size)
    return _normalized(result, [result.shape[axis] for axis in dim], normalization)
