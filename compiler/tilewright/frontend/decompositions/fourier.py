"""Fourier transforms as contractions, so that they run on the kernels of matmuls.

A length is factored into radices, by Cooley and Tukey's method. Each stage multiplies by the small
matrix of one radix, and then by twiddle factors. The stages leave the frequencies out of order,
and one gather sorts them.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor
from torch._refs import fft as references

from tilewright.frontend.decompositions.registry import OURS, aten, decomposes, prims
from tilewright.frontend.recording import primitives
from tilewright.frontend.recording.symbols import static
from tilewright.frontend.recording.traced import join, split
from tilewright.mlir.locations import kept_exact

# A stage's arithmetic grows with its radix, and each further stage is a pass over memory.
_RADIX = 32
# A larger prime factor takes Bluestein's method.
_LARGEST_PRIME = 256
_VECTOR = 16

# Their C++ needs static sizes.
OURS.update({getattr(aten, f"fft_{x}").default: getattr(references, x) for x in references.__all__})


def _radices(length: int) -> list[int]:
    """The last is the width of the matmul before it, so whole vectors are best."""
    even = _even_radices(length)
    aligned = [*_even_radices(length // _VECTOR), _VECTOR] if length % _VECTOR == 0 else even
    return aligned if len(aligned) == len(even) else even


def _even_radices(length: int) -> list[int]:
    """The fewest that stay within the limit, and about equal."""
    primes = sorted(sympy.factorint(length, multiple=True), reverse=True)
    for count in range(1, len(primes) + 1):
        radices = [1] * count
        for prime in primes:
            radices[radices.index(min(radices))] *= prime
        if all(each <= _RADIX or each in primes for each in radices):
            return radices
    return [1]


def _roots(exponents: np.ndarray, order: int) -> np.ndarray:
    """Powers of the first root of unity in the forward direction, whose zeros are exact."""
    roots = np.exp(-2j * np.pi / order * (exponents % order))
    return np.where(4 * exponents % order == 0, roots.round(), roots)


def _table(values: np.ndarray, dtype: torch.dtype, name: str) -> Tensor:
    with torch.utils._python_dispatch._disable_current_modes():
        stored = torch.from_numpy(np.ascontiguousarray(values)).to(dtype)
    return primitives.constant(stored, f"fft.{name}")


def _as_real(factors: np.ndarray) -> np.ndarray:
    """Each becomes the 2x2 matrix that multiplies by it, on two new first axes."""
    return np.array([[factors.real, -factors.imag], [factors.imag, factors.real]])


def _stage(x: Tensor, radix: int, kept: int) -> Tensor:
    """From [groups, parts, length] to [groups * kept, 2, length / radix]."""
    groups, parts, length = x.shape
    rest, frequencies = length // radix, np.arange(kept)[:, None]
    matrix = _as_real(_roots(frequencies * np.arange(radix), radix))[:, :parts]
    matrix = matrix.transpose(2, 0, 1, 3).reshape(2 * kept, parts * radix)
    table, columns = _table(matrix, x.dtype, "matrix"), x.reshape(groups, parts * radix, rest)
    with kept_exact():
        if rest == 1:
            sums = primitives.contract(columns.squeeze(2), table, "gj,kj->gk", x.dtype)
        else:
            sums = primitives.contract(table, columns, "kj,gjn->gkn", x.dtype)
    sums = sums.view(groups, kept, 2, rest)
    if rest > 1:
        twiddles = _as_real(_roots(frequencies * np.arange(rest), length)).transpose(1, 2, 0, 3)
        first, second = (_table(each, x.dtype, "twiddles") for each in twiddles)
        sums = sums[:, :, :1] * first + sums[:, :, 1:] * second
    return sums.reshape(groups * kept, 2, rest)


def _by_stages(x: Tensor, count: int) -> Tensor:
    """The first `count` frequencies along the last axis.

    A real signal's frequency -k is the conjugate of k, so its first stage keeps only a half.
    """
    *batch, length = x.shape
    spacing, frequencies, rows = 1, np.zeros(1, np.int64), math.prod(batch)
    stacked = torch.stack(split(x), -2) if x.is_complex() else x
    stacked = stacked.reshape(rows, 1 + x.is_complex(), length)
    for radix in _radices(length):
        kept = radix if stacked.shape[1] == 2 else radix // 2 + 1
        frequencies = (frequencies[:, None] + spacing * np.arange(kept)).flatten()
        stacked, spacing = _stage(stacked, radix, kept), spacing * radix
    places, wanted = np.full(length, -1), np.arange(count)
    places[frequencies] = np.arange(len(frequencies))
    is_mirrored = places[wanted] < 0
    order = (2 * places[np.where(is_mirrored, -wanted, wanted), None] + [0, 1]).flatten()
    pairs = stacked.view(rows, 2 * len(frequencies))
    if not np.array_equal(order, np.arange(pairs.shape[1])):
        pairs = primitives.gather(
            pairs, [0, _table(order, torch.int64, "order")], [rows, 2 * count]
        )
    if is_mirrored.any():
        signs = np.where(is_mirrored[:, None], [1, -1], 1).flatten()
        pairs = pairs * _table(signs, pairs.dtype, "signs")
    return torch.view_as_complex(pairs.view(*batch, count, 2))


def _by_convolution(x: Tensor, count: int) -> Tensor:
    """Bluestein's method: a convolution with a chirp, by transforms of a power of two."""
    length, dtype = x.shape[-1], x.dtype.to_complex()
    size, chirp = 1 << (2 * length - 2).bit_length(), _roots(np.arange(length) ** 2, 2 * length)
    kernel = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    factors = _table(chirp, dtype, "chirp")
    spectrum = _by_stages(aten.constant_pad_nd(x * factors, [0, size - length]), size)
    product = spectrum * _table(np.fft.fft(kernel) / size, dtype, "kernel")
    return _by_stages(product.conj(), count).conj() * factors[:count]


def _transform(x: Tensor, axis: int, is_forward: bool = True, is_half: bool = False) -> Tensor:
    """Not normalized. `is_half` leaves out the negative frequencies."""
    if not is_forward:
        return _transform(x.conj(), axis).conj()
    if (length := static(x.shape[axis])) is None:
        raise NotImplementedError("the length of a transform must be static")
    method = _by_stages if max(_radices(length)) <= _LARGEST_PRIME else _by_convolution
    return method(x.movedim(axis, -1), length // 2 + 1 if is_half else length).movedim(-1, axis)


@decomposes(prims.fft_c2c)
def complex_to_complex(x: Tensor, *, dim: Sequence[int], forward: bool) -> Tensor:
    for axis in dim:
        x = _transform(x, axis, forward)
    return x


@decomposes(prims.fft_r2c)
def real_to_complex(x: Tensor, *, dim: Sequence[int], onesided: bool) -> Tensor:
    return complex_to_complex(_transform(x, dim[-1], is_half=onesided), dim=dim[:-1], forward=True)


@decomposes(prims.fft_c2r)
def complex_to_real(x: Tensor, *, dim: Sequence[int], last_dim_size: int) -> Tensor:
    """A frequency and its conjugate add up to twice the real part of one."""
    given = complex_to_complex(x, dim=dim[:-1], forward=False).movedim(dim[-1], -1)
    length = int(last_dim_size)
    counts = np.where(2 * np.arange(length // 2 + 1) % length, 2, 1)
    half = aten.constant_pad_nd(given, [0, len(counts) - given.shape[-1]])
    weights = _table(counts, x.dtype.to_real(), "counts")
    weighted = join(half.real * weights, half.imag * weights)
    whole = aten.constant_pad_nd(weighted, [0, length - len(counts)])
    return _transform(whole, -1, is_forward=False).real.movedim(-1, dim[-1])


def _normalized(x: Tensor, lengths: Sequence[Any], normalization: int) -> Tensor:
    """ATen's codes are 0 for nothing, 1 for the root of the length, and 2 for the length."""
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
