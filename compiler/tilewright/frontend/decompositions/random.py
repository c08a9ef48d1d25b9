"""Random tensors, with PyTorch's distributions but not its stream.

PyTorch's own decompositions bring dropout and the other continuous distributions down to these.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.frontend.decompositions.registry import aten, computing_type, decomposes, prims
from tilewright.frontend.recording import primitives
from tilewright.frontend.recording.generator import random_bits
from tilewright.frontend.recording.primitives import Shape
from tilewright.frontend.recording.symbols import Size, static

_WORD = 32


def _bits(shape: Shape, generator: Any = None) -> Tensor:
    if generator is not None:
        raise NotImplementedError("a program has its own generator, which `program.seed` sets")
    return random_bits(shape)


def _digits(dtype: torch.dtype) -> int:
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def _fraction(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns uniform floats in [0, 1), from as many of the low bits as the type holds exactly."""
    digits = _digits(dtype)
    whole = (bits.int() if digits < _WORD else bits) & (1 << digits) - 1
    return whole.to(computing_type(dtype)) * 2.0**-digits


@decomposes(aten.rand)
def rand(shape: Shape, *, dtype: Any = None, generator: Any = None, **_placement: Any) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    if dtype.is_complex:
        return torch.view_as_complex(rand([*shape, 2], dtype=dtype.to_real(), generator=generator))
    return _fraction(_bits(shape, generator), dtype).to(dtype)


@decomposes(aten.randn)
def randn(shape: Shape, *, dtype: Any = None, generator: Any = None, **_placement: Any) -> Tensor:
    """Draws normal values by the Box-Muller transform."""
    dtype = dtype or torch.get_default_dtype()
    if dtype.is_complex:
        parts = randn([*shape, 2], dtype=dtype.to_real(), generator=generator)
        return torch.view_as_complex(parts * math.sqrt(0.5))
    bits, wide = _bits(shape, generator), computing_type(dtype)
    others = bits >> _WORD if _digits(wide) < _WORD else _bits(shape)
    radius = (-2 * (1 - _fraction(bits, wide)).log()).sqrt()
    return (radius * (math.tau * _fraction(others, wide)).cos()).to(dtype)


@decomposes(prims.normal)
def normal(shape: Shape, *, mean: Any, std: Any, **options: Any) -> Tensor:
    return randn(shape, **options) * std + mean


@decomposes(aten.normal_functional)
def normal_like(x: Tensor, mean: Any = 0, std: Any = 1, *, generator: Any = None) -> Tensor:
    return normal(x.shape, mean=mean, std=std, dtype=x.dtype, generator=generator)


@decomposes(aten.uniform)
def uniform(x: Tensor, low: Any = 0, high: Any = 1, *, generator: Any = None) -> Tensor:
    # Rounding may reach `high`, which the range excludes. Such values become `low`.
    values = rand(x.shape, dtype=x.dtype, generator=generator) * (high - low) + low
    return values if x.is_complex() else values.masked_fill(values >= high, low)


@decomposes(aten.exponential)
def exponential(x: Tensor, rate: Any = 1, *, generator: Any = None) -> Tensor:
    # Sampling divides by these values, so they are never 0 and are most precise near it.
    fraction = _fraction(_bits(x.shape, generator), torch.float64)
    values = (-(-fraction).log1p() / rate).to(x.dtype)
    return values.clamp(min=torch.finfo(x.dtype).tiny)


def _integers(shape: Shape, low: Size, high: Size, dtype: Any, generator: Any) -> Tensor:
    torch._check(low < high)
    rest = primitives.pointwise("remainder", _bits(shape, generator).view(torch.uint64), high - low)
    return (rest.view(torch.int64) + low).to(dtype)


@decomposes(aten.randint)
def randint(*given: Any, dtype: Any = None, generator: Any = None, **_placement: Any) -> Tensor:
    low = given[0] if len(given) == 3 else 0
    high, shape = given[-2:]
    return _integers(shape, low, high, dtype or torch.int64, generator)


@decomposes(aten.random)
def random(x: Tensor, *bounds: Any, generator: Any = None) -> Tensor:
    # The default upper bound is the end of the range in which the type holds every integer.
    low, high = (0, *bounds)[-2:] if bounds else (0, None)
    if high is None and x.is_floating_point():
        high = (1 << _digits(x.dtype)) + 1
    elif high is None:
        high = 2 if x.dtype == torch.bool else torch.iinfo(x.dtype).max + 1
    if static(high - low) == 1 << 64:
        return _bits(x.shape, generator).to(x.dtype)
    return _integers(x.shape, low, high, x.dtype, generator)


def _like(draw: Any, x: Tensor, *bounds: Any, dtype: Any = None, **options: Any) -> Tensor:
    bounds = tuple(each.item() if isinstance(each, Tensor) else each for each in bounds)
    return draw(*bounds, x.shape, dtype=dtype or x.dtype, **options)


for _draw in (rand, randn, randint):
    decomposes(getattr(aten, f"{_draw.__name__}_like"))(partial(_like, _draw))


@decomposes(aten.randperm)
def randperm(count: Size, *, dtype: Any = None, generator: Any = None, **_placement: Any) -> Tensor:
    return _bits([count], generator).argsort().to(dtype or torch.int64)


@decomposes(aten.bernoulli)
def bernoulli(x: Tensor, p: Any = None, *, generator: Any = None) -> Tensor:
    p = x if p is None else p
    if isinstance(p, Tensor):
        primitives.check((p >= 0) & (p <= 1), "a probability is not between 0 and 1")
    dtype = torch.float64 if getattr(p, "dtype", None) == torch.float64 else torch.float32
    return (rand(x.shape, dtype=dtype, generator=generator) < p).to(x.dtype)


@decomposes(aten.multinomial)
def multinomial(
    weights: Tensor, count: Size, replacement: bool = False, *, generator: Any = None
) -> Tensor:
    weights = weights.double()
    problem = "the weights must be finite, none negative, and not all of a row zero"
    primitives.check(weights.isfinite() & (weights >= 0) & (weights.sum(-1, True) > 0), problem)
    if not replacement and static(count) != 1:
        # The order in which events at these rates first occur is a draw without replacement.
        return (weights / exponential(weights, generator=generator)).topk(count).indices
    totals = weights.cumsum(-1)
    fractions = rand([*weights.shape[:-1], count], dtype=torch.float64, generator=generator)
    return torch.searchsorted(totals, (1 - fractions) * totals[..., -1:])
