"""Sums, extremes and running totals."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilewright.frontend.decompositions.registry import (
    OURS,
    aten,
    axis_of,
    decomposes,
    doubled,
    is_integral,
    positions,
    prims,
    take_along,
    widened,
)
from tilewright.frontend.recording import primitives

# Eager PyTorch sums pairwise. A running sum in f32 is as accurate up to about this many terms.
_SHORT_SUM = 4096


def _reduce(combiner: str, x: Tensor, axes: Sequence[int] | None, **_: Any) -> Tensor:
    axes = [] if not x.dim() else range(x.dim()) if axes is None else axes
    count = math.prod(x.shape[axis] for axis in axes)
    wide = x.int() if x.dtype == torch.bool else widened(x)
    if combiner in ("maximum", "minimum"):
        torch._check(count > 0)
    is_long = combiner == "add" and not statically_known_true(count <= _SHORT_SUM)
    needs_f64 = is_long and not is_integral(x.dtype)
    total = torch.promote_types(wide.dtype, torch.float64) if needs_f64 else None
    return primitives.reduce(wide, axes, combiner, dtype=total).to(x.dtype)


for _operator, _combiner in [
    (prims.sum, "add"),
    (prims.prod, "mul"),
    (prims.amax, "maximum"),
    (prims.amin, "minimum"),
    (prims.xor_sum, "bitwise_xor"),
]:
    OURS[_operator] = partial(_reduce, _combiner)


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Computes the mean and the sum of squared deviations, in two passes. The axes are kept.

    The first pass finds a rough mean, and the second measures from that, since the mean may dwarf
    the spread. If all values are equal, the mean is exactly that value, as in eager PyTorch.
    """
    axes = [axis_of(x, each) for each in axes]
    if not axes:
        return x, x - x
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    count = math.prod(x.shape[axis] for axis in axes)
    rough = primitives.reduce(x, axes, "add").view(kept) / count
    deviations = x - rough
    excess, squares = (y.sum(axes, keepdim=True) for y in (deviations, deviations * deviations))
    error, largest = excess / count, torch.finfo(x.dtype).max
    return rough + error, (squares - (excess * error).clamp(max=largest)).clamp(min=0)


@decomposes(aten.var_mean.correction)
def variance_and_mean(
    x: Tensor, dims: Sequence[int] | None = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    spread = x.var(dims, correction=correction, keepdim=keepdim)
    mean, _ = moments(widened(x), (dims or range(x.dim())) if x.dim() else [])
    return spread, mean.view(spread.shape).to(x.dtype)


@decomposes(prims.var)
def variance(x: Tensor, axes: Sequence[int], correction: Any = 1, **_: Any) -> Tensor:
    if x.is_complex():
        return variance(x.real, axes, correction) + variance(x.imag, axes, correction)
    axes = list(axes) if x.dim() else []
    count = math.prod(x.shape[axis] for axis in axes)
    freedom = x.new_full([], count) - (1 if correction is None else correction)
    return moments(x, axes)[1].squeeze(axes) / freedom.clamp(min=0)


def _is_match(x: Tensor, extreme: Tensor) -> Tensor:
    """Marks the elements that equal the extreme. A NaN matches, since it makes the extreme NaN."""
    return (x == extreme) | (x != x)


def _extreme(pick: Any, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Returns an axis's extreme and its first index. The value is read there, so -0.0 is kept."""
    if not x.dim():
        return x, torch.zeros_like(x, dtype=torch.int64)
    x, axis, size = primitives.computed_once(x), axis_of(x, dim), x.shape[dim]
    indices = positions(size, axis, x.dim()).int()
    index = torch.where(_is_match(x, pick(x, axis, True)), indices, size).amin(axis, True).long()
    value = take_along(x, axis, index)
    return (value, index) if keepdim else (value.squeeze(axis), index.squeeze(axis))


def _index_of_extreme(
    pick: Any, x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Tensor:
    if dim is None:
        return _extreme(pick, x.flatten(), 0)[1].view([1] * x.dim() * keepdim)
    return _extreme(pick, x, dim, keepdim)[1]


def _scan(combiner: str, x: Tensor, dim: int, widen: Callable[[Tensor], Tensor]) -> Tensor:
    """Scans along `dim`, with the running totals in the type that `widen` converts to."""
    if not x.dim():
        return x
    wide = x.int() if x.dtype == torch.bool else widen(x)
    return primitives.scan(wide, axis_of(x, dim), combiner).to(x.dtype)


def _accumulate(combiner: str, x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    x = x.to(dtype or (torch.int64 if is_integral(x.dtype) else x.dtype))
    return _scan(combiner, x, dim, doubled)


def _running_extreme(combiner: str, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Computes `cummax` or `cummin`. Among equal values, the index is that of the last."""
    if not x.dim():
        return x, torch.zeros_like(x, dtype=torch.int64)
    x, axis = primitives.computed_once(x), axis_of(x, dim)
    indices = positions(x.shape[axis], axis, x.dim())
    is_new = _is_match(x, _scan(combiner, x, axis, widened))
    index = _scan("maximum", torch.where(is_new, indices, 0), axis, widened)
    return take_along(x, axis, index), index


OURS.update(
    {
        aten.max.default: torch.amax,
        aten.min.default: torch.amin,
        aten.max.dim: partial(_extreme, torch.amax),
        aten.min.dim: partial(_extreme, torch.amin),
        aten.argmax: partial(_index_of_extreme, torch.amax),
        aten.argmin: partial(_index_of_extreme, torch.amin),
        aten.cumsum.default: partial(_accumulate, "add"),
        aten.cumprod.default: partial(_accumulate, "mul"),
        aten.logcumsumexp.default: partial(_accumulate, "logaddexp"),
        aten.cummax.default: partial(_running_extreme, "maximum"),
        aten.cummin.default: partial(_running_extreme, "minimum"),
    }
)


@decomposes(aten.cdist, aten._cdist_forward)
def distances(a: Tensor, b: Tensor, p: float = 2, _mode: Any = None) -> Tensor:
    differences = a.unsqueeze(-2) - b.unsqueeze(-3)
    if statically_known_true(a.shape[-1] == 0):
        return differences.sum(-1)
    return torch.linalg.vector_norm(differences, p, -1)


@decomposes(aten.pdist, aten._pdist_forward)
def pairwise_distances(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1)
    return distances(x, x, p)[first, second]
