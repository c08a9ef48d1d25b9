"""Resizing by nearest, linear and antialiased filters, and sampling at given points."""

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch._decomp.decompositions import _grid_sampler_2d, upsample_compute_output_size
from torch.fx.experimental.symbolic_shapes import optimization_hint, statically_known_true

from tilewright.frontend.decompositions.registry import (
    OURS,
    aten,
    decomposes,
    positions,
    take_along,
    widened,
)
from tilewright.frontend.recording import primitives
from tilewright.frontend.recording.primitives import Shape
from tilewright.frontend.recording.traced import CURRENT

_NEAREST, _BICUBIC, _ZEROS, _REFLECTION = 1, 2, 0, 2
# Eager PyTorch uses its channels-last kernel if the result's height plus width is at most this.
_SHORT_SIDES = 128


def _image(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        raise NotImplementedError("eager PyTorch rounds integer images its own way; convert them")
    return widened(x)


def _scale(size: Any, count: Any, factor: float | None, align_corners: bool) -> Any:
    """Returns the distance, in input elements, between two neighbours in the result."""
    if align_corners:
        return (size - 1) * torch.sym_min(count - 1, 1) / torch.sym_max(count - 1, 1)
    return 1 / factor if factor else size / count


def _resized(x: Tensor, shape: Shape | None, factors: Sequence[Any]) -> list[tuple[int, Any, Any]]:
    """Lists (axis, new size, scale factor) for each spatial axis, from any overload's arguments."""
    if len(factors) == 1 and isinstance(factors[0], list):
        factors = factors[0]
    shape = shape or upsample_compute_output_size(x.shape, None, factors)
    return list(itertools.zip_longest(range(2, x.dim()), shape, factors))


def _nearest(offset: float, x: Tensor, shape: Shape | None, *factors: Any) -> Tensor:
    """Resizes by nearest neighbour. `offset` is 0.5 for the mode `nearest-exact`, and else 0."""
    # Eager PyTorch's channels-last kernel ignores the factor where a size stays or doubles.
    axes, indices = _resized(x, shape, factors), []
    for axis, count, factor in axes:
        size, outputs = x.shape[axis], positions(count, axis - 2, len(axes))
        scale = _scale(size, count, factor, align_corners=False)
        index = ((outputs.float() + offset) * scale).long()
        if not offset and factor and factor % 1:
            ignores_factor = _takes_channels_last_kernel(x, [count for _, count, _ in axes])
            for ratio in (1, 2):
                is_whole = outputs.new_full([], count - ratio * size) == 0
                index = torch.where(ignores_factor & is_whole, outputs // ratio, index)
        indices.append(index)
    return aten._unsafe_index(x, [None, None, *indices])


def _takes_channels_last_kernel(x: Tensor, sizes: Shape) -> Tensor | bool:
    if x.dim() > 3 and CURRENT.get().reads_channels_last and optimization_hint(x.shape[1]) > 3:
        return True
    return x.dim() == 4 and primitives.full([], sum(sizes), torch.int64) <= _SHORT_SIDES


for _rank in (1, 2, 3):
    OURS[getattr(aten, f"upsample_nearest{_rank}d")] = partial(_nearest, 0)
    OURS[getattr(aten, f"_upsample_nearest_exact{_rank}d")] = partial(_nearest, 0.5)


@decomposes(aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d)
def linear(x: Tensor, shape: Shape | None, align_corners: bool, *factors: Any) -> Tensor:
    # PyTorch's decomposition subtracts neighbours, which turns an infinity into NaN.
    result = _image(x)
    for axis, count, factor in reversed(_resized(x, shape, factors)):
        size, outputs = x.shape[axis], positions(count, axis, x.dim()).to(result.dtype)
        scale = _scale(size, count, factor, align_corners)
        source = outputs * scale if align_corners else ((outputs + 0.5) * scale - 0.5).clamp(min=0)
        is_kept = outputs.new_full([], size - count) == 0
        source = torch.where(is_kept, outputs, source)
        first = source.long().clamp(max=size - 1)
        share, wanted = (source - first).clamp(0, 1), [*result.shape]
        wanted[axis] = count
        a, b = (take_along(result, axis, i.expand(wanted)) for i in (first, first + ~is_kept))
        result = a * (1 - share) + b * share
    return result.to(x.dtype)


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(distance: Tensor) -> Tensor:
    """Evaluates Keys's cubic filter with a = -0.5, as Pillow does."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((distance - 5) * distance + 8) * distance * -0.5 + 2
    return torch.where(distance < 1, near, far.masked_fill(distance >= 2, 0))


def _taps(radius: int, scale: Any) -> Any:
    """Returns a bound on the inputs under one filter, with one spare for rounding at its ends."""
    return torch.sym_int(2 * radius * torch.sym_max(scale, 1.0)) + 2


def _antialiased(
    weigh: Callable[[Tensor], Tensor],
    radius: int,
    x: Tensor,
    shape: Shape,
    align_corners: bool,
    *factors: float | None,
) -> Tensor:
    result = _image(x)
    axes = list(itertools.zip_longest((2, 3), shape, factors))
    # The horizontal pass has to gather, so it runs while the image has fewer rows.
    grows = statically_known_true(shape[0] > x.shape[2])
    for axis, count, factor in reversed(axes) if grows else axes:
        size = x.shape[axis]
        scale = _scale(size, count, factor, align_corners)
        if factor and factor % 1 and size == count:  # eager PyTorch leaves such an axis alone
            continue
        stretch = result.new_full([], scale).clamp(min=1)
        centres = (primitives.iota(count).to(result.dtype) + 0.5) * scale
        first = (centres - radius * stretch + 0.5).int().clamp(min=0)
        end = (centres + radius * stretch + 0.5).int().clamp(max=size)
        index = first + primitives.iota(_taps(radius, scale)).int().unsqueeze(1)
        weights = weigh(((index - centres + 0.5) / stretch).abs()).masked_fill(index >= end, 0)
        index, weights, is_past = (
            each.view(*index.shape, *[1] * (3 - axis))
            for each in (index, weights / weights.sum(0), index >= end)
        )
        picks = [0, 1, index, 4] if axis == 2 else [0, 1, 2, index]
        taps = primitives.gather(
            result, picks, [*result.shape[:axis], *index.shape[:2], *result.shape[axis + 1 :]]
        )
        result = (taps * weights).masked_fill(is_past, 0).sum(axis)
    return result.to(x.dtype)


OURS[aten._upsample_bilinear2d_aa.default] = partial(_antialiased, _triangle, 1)
OURS[aten._upsample_bicubic2d_aa.default] = partial(_antialiased, _cubic, 2)


def _source_coordinate(point: Tensor, size: Any, padding: int, align_corners: bool) -> Tensor:
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    point = (point + 1) / 2 * span + low
    if padding == _REFLECTION:
        folded = (point - low).abs() % point.new_full([], 2 * span).clamp(min=1)
        point = torch.minimum(folded, 2 * span - folded) + low
    return point if padding == _ZEROS else point.clamp(0, size - 1)


@decomposes(aten.grid_sampler_2d, aten.grid_sampler_3d)
def sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    # Coordinates and weights are computed once for each point, and shared by its channels.
    if mode == _BICUBIC:
        result = _grid_sampler_2d(x, grid, mode, padding, align_corners, _expand_grid=False)
        return result.to(x.dtype)
    shape, sizes = [*x.shape[:2], *grid.shape[1:-1]], x.shape[2:]
    neighbours = []
    for point, size in zip(reversed(widened(grid).unsqueeze(1).unbind(-1)), sizes, strict=True):
        point = _source_coordinate(point, size, padding, align_corners)
        below = point.floor()
        linear = [(below, below + 1 - point), (below + 1, point - below)]
        samples = [(point.round(), 1)] if mode == _NEAREST else linear
        neighbours.append([(at.int(), weight, (at >= 0) & (at < size)) for at, weight in samples])
    total: Any = None
    for corner in itertools.product(*neighbours):
        indices, weights, are_inside = zip(*corner, strict=True)
        values = primitives.gather(widened(x), [0, 1, *indices], shape)
        is_inside = reduce(operator.and_, are_inside)
        term = torch.where(is_inside, values * reduce(operator.mul, weights), 0)
        total = term if total is None else total + term
    return total.to(x.dtype)
