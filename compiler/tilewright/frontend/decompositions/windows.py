"""Convolution and pooling, in any number of dimensions."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilewright.frontend.decompositions.convolving import (
    TransposedAxis,
    convolve,
    pad,
    transposed_convolution,
)
from tilewright.frontend.decompositions.registry import OURS, aten, decomposes, positions, widened
from tilewright.frontend.decompositions.shapes import smaller
from tilewright.frontend.recording import primitives
from tilewright.frontend.recording.primitives import Shape
from tilewright.frontend.recording.symbols import Size, static

Window = tuple[Tensor, Tensor, Size, int]
"""The windows along one axis: their starts, their ends, the most taps in one, and the dilation."""


def _each(values: Any, count: int) -> list[Any]:
    values = list(values) if isinstance(values, Sequence) else [values]
    return values * count if len(values) == 1 else values


@decomposes(aten.convolution, aten._convolution)
def convolution(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    steps: Any,
    padding: Any,
    dilations: Any,
    transposed: bool,
    extra: Any,
    groups: int,
    *_backend: bool,
) -> Tensor:
    dtype, count = x.dtype, x.dim() - 2
    steps, padding, dilations, extra = (_each(v, count) for v in (steps, padding, dilations, extra))
    if transposed:
        axes = map(TransposedAxis, x.shape[2:], filters.shape[2:], steps, padding, dilations, extra)
        return transposed_convolution(widened(x), filters, bias, groups, list(axes)).to(dtype)
    sums = convolve(
        pad(widened(x), padding, padding), filters.unflatten(0, (groups, -1)), steps, dilations
    )
    return (sums if bias is None else sums + bias.view(-1, *[1] * count)).to(dtype)


def _pool(
    x: Tensor,
    combiner: str,
    count: int,
    taps: Any,
    steps: Any,
    padding: Any,
    dilations: Any,
    ceil: bool,
) -> tuple[Tensor, list[Window]]:
    """Pools the last `count` axes. Also returns the windows, which may reach past the padding."""
    taps, padding, dilations = (_each(each, count) for each in (taps, padding, dilations))
    steps = _each(steps, count) or taps
    windows, after, used = [], [], []
    for size, k, step, edge, dilation in zip(
        x.shape[-count:], taps, steps, padding, dilations, strict=True
    ):
        reach = (k - 1) * dilation + 1
        slides = (size + 2 * edge - reach + (step - 1) * ceil) // step + 1
        if ceil:  # no window starts in the padding at the end
            slides = smaller(slides, (size + edge - 1) // step + 1)
        torch._check(slides > 0)
        starts = primitives.iota(slides) * step - edge
        windows.append((starts, (starts + reach).clamp(max=size + edge), k, dilation))
        if ceil and statically_known_true(reach > size + edge):  # the other taps are all padding
            k = (size + edge - 1) // dilation + 1
            reach = (k - 1) * dilation + 1
        used.append(k)
        after.append((slides - 1) * step + reach - size - edge if ceil else edge)
    padded = pad(widened(x), padding, after, primitives.identity(combiner, x.dtype))
    return primitives.reduce_window(padded, used, steps, dilations, combiner), windows


def _outer_product(vectors: Sequence[Tensor]) -> Any:
    last = len(vectors) - 1
    return math.prod(each.view(-1, *[1] * (last - axis)) for axis, each in enumerate(vectors))


def _average_pool(
    count: int,
    x: Tensor,
    taps: Any,
    steps: Any = (),
    padding: Any = 0,
    ceil: bool = False,
    count_padding: bool = True,
    divisor: Any = None,
) -> Tensor:
    sums, windows = _pool(x, "add", count, taps, steps, padding, 1, ceil)
    is_whole = not ceil and (count_padding or not any(map(bool, _each(padding, count))))
    if divisor is None and is_whole:
        divisor = math.prod(_each(taps, count))
    if divisor is None:
        lengths = [
            ends - starts if count_padding else ends.clamp(max=size) - starts.clamp(min=0)
            for size, (starts, ends, _, _) in zip(x.shape[-count:], windows, strict=True)
        ]
        divisor = _outer_product(lengths)
    return torch.div(sums, divisor, rounding_mode=None if x.is_floating_point() else "trunc").to(x)


def _contents(x: Tensor, windows: Sequence[Window]) -> tuple[Tensor, Tensor, Tensor]:
    """Gathers `[..., *windows, *taps]`. Returns values, in-bounds flags and flat image indices."""
    count = len(windows)
    picks: list[int | Tensor] = list(range(x.dim() - count))
    inside: Any = True
    flat_index: Any = 0
    for axis, (size, window) in enumerate(zip(x.shape[-count:], windows, strict=True)):
        starts, ends = (each.view(-1, *[1] * (2 * count - 1 - axis)) for each in window[:2])
        index = starts + positions(window[2], count + axis, 2 * count) * window[3]
        inside = (index >= 0) & (index < ends) & (index < size) & inside
        flat_index = flat_index * size + index
        picks.append(index)
    return primitives.gather(x, picks, [*x.shape[:-count], *flat_index.shape]), inside, flat_index


def _largest(x: Tensor, windows: Sequence[Window]) -> tuple[Tensor, Tensor]:
    """Returns each window's maximum, and the index of its first occurrence or of the last NaN."""
    values, inside, flat_index = _contents(x, windows)
    taps = list(range(-len(windows), 0))
    best = values.masked_fill(~inside, primitives.identity("maximum", x.dtype)).amax(taps, True)
    first = torch.where(inside & (values == best), flat_index, x.numel()).amin(taps)
    last_nan = torch.where(inside & (values != values), flat_index, -1).amax(taps)
    return best.squeeze(taps), torch.where(last_nan < 0, first, last_nan)


def _max_pool(
    count: int,
    x: Tensor,
    taps: Any,
    steps: Any = (),
    padding: Any = 0,
    dilations: Any = 1,
    ceil: bool = False,
) -> tuple[Tensor, Tensor]:
    values, windows = _pool(x, "maximum", count, taps, steps, padding, dilations, ceil)
    return values.to(x.dtype), _largest(x, windows)[1]


def _adaptive_windows(x: Tensor, counts: Shape) -> list[Window]:
    windows = []
    for size, count in zip(x.shape[-len(counts) :], counts, strict=True):
        torch._check(size > 0)
        edges = primitives.iota(count) * size
        starts, ends = (
            primitives.pointwise("div", e, count) for e in (edges, edges + size + count - 1)
        )
        is_even = static(count) == 0 or static(size % count) == 0
        windows.append((starts, ends, size // (count or 1) + (0 if is_even else 2), 1))
    return windows


@decomposes(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(x: Tensor, counts: Shape) -> tuple[Tensor, Tensor]:
    return _largest(x, _adaptive_windows(x, counts))


@decomposes(
    *(aten.adaptive_avg_pool2d, aten._adaptive_avg_pool2d),
    *(aten.adaptive_avg_pool3d, aten._adaptive_avg_pool3d),
)
def adaptive_average_pool(x: Tensor, counts: Shape) -> Tensor:
    taps = list(range(-len(counts), 0))
    if all(static(count) == 1 for count in counts):
        return x.mean(taps, keepdim=True)
    sizes = x.shape[-len(counts) :]
    if all(static(n) and static(k) and n % k == 0 for n, k in zip(sizes, counts, strict=True)):
        return _average_pool(len(counts), x, [n // k for n, k in zip(sizes, counts, strict=True)])
    windows = _adaptive_windows(x, counts)
    values, inside, _ = _contents(widened(x), windows)
    areas = _outer_product([ends - starts for starts, ends, _, _ in windows])
    return (values.masked_fill(~inside, 0).sum(taps) / areas).to(x.dtype)


for _count in (1, 2, 3):
    _max = partial(_max_pool, _count)
    OURS[getattr(aten, f"max_pool{_count}d_with_indices")] = _max
    OURS[getattr(aten, f"max_pool{_count}d")] = lambda *args, pool=_max: pool(*args)[0]
    OURS[getattr(aten, f"avg_pool{_count}d")] = partial(_average_pool, _count)
