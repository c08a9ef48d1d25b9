"""Views and copies that move elements by their position alone."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp.decompositions import _reflection_pad
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilewright.frontend.decompositions.registry import aten, axis_of, decomposes, positions, prims
from tilewright.frontend.recording import primitives
from tilewright.frontend.recording.primitives import Shape
from tilewright.frontend.recording.symbols import Size, static


def smaller(a: Size, b: Size) -> Size:
    if statically_known_true(a <= b):
        return a
    return b if statically_known_true(b <= a) else torch.sym_min(a, b)


def larger(a: Size, b: Size) -> Size:
    if statically_known_true(a >= b):
        return a
    return b if statically_known_true(b >= a) else torch.sym_max(a, b)


def _replaced(values: Sequence[Any], axis: int, value: Any) -> list[Any]:
    return [*values[:axis], value, *values[axis + 1 :]]


@decomposes(
    *(aten.alias, aten.clone, aten.contiguous, aten.detach, aten.lift_fresh, aten.lift_fresh_copy),
    *(prims.clone, prims.view_of, prims.device_put),
)
def same(x: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
    return x


@decomposes(aten.sym_size.int)
def size(x: Tensor, dim: int) -> Size:
    return x.shape[dim]


@decomposes(aten.view.default, aten.reshape, aten._unsafe_view, aten._reshape_alias, prims.reshape)
def reshape(x: Tensor, shape: Shape, _strides: Any = None) -> Tensor:
    given = math.prod(size for size in shape if static(size) != -1)
    return primitives.reshape(x, [x.numel() // given if static(n) == -1 else n for n in shape])


@decomposes(aten.flatten.using_ints)
def flatten(x: Tensor, first: int = 0, last: int = -1) -> Tensor:
    first, end = axis_of(x, first), axis_of(x, last) + 1
    return x.view(*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:])


@decomposes(prims.collapse_view, prims.collapse)
def collapse(x: Tensor, first: int, last: int) -> Tensor:
    return x.flatten(first, last)


@decomposes(prims.split_dim)
def split_dim(x: Tensor, axis: int, outer: Size) -> Tensor:
    return x.view(*x.shape[:axis], outer, x.shape[axis] // outer, *x.shape[axis + 1 :])


@decomposes(aten.unsqueeze)
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    axis = dim % (x.dim() + 1)
    return primitives.reshape(x, [*x.shape[:axis], 1, *x.shape[axis:]])


@decomposes(aten.squeeze, prims.squeeze)
def squeeze(x: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
    # The result's rank depends on whether a dynamic size is 1, so the comparison leaves a guard.
    listed = range(x.dim()) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = [axis_of(x, dim) for dim in listed]
    return primitives.reshape(x, [n for i, n in enumerate(x.shape) if i not in axes or n != 1])


@decomposes(aten.expand)
def expand(x: Tensor, shape: Shape, *, implicit: bool = False) -> Tensor:
    new = len(shape) - x.dim()
    shape = [x.shape[axis - new] if static(n) == -1 else n for axis, n in enumerate(shape)]
    return primitives.broadcast(x, shape, range(new, len(shape)))


decomposes(prims.broadcast_in_dim)(primitives.broadcast)


@decomposes(aten.permute, prims.transpose)
def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    return primitives.permute(x, [axis_of(x, dim) for dim in dims])


def _from_start(index: Size, size: Size) -> Size:
    if statically_known_true(index >= 0):
        return index
    if statically_known_true(index < 0):
        return index + size
    return torch.sym_ite(index < 0, index + size, index)


def _slice(x: Tensor, dim: int, start: Any, end: Any, step: Size) -> tuple[Shape, Shape, Shape]:
    axis, size = axis_of(x, dim), x.shape[dim]
    start = larger(_from_start(0 if start is None else start, size), 0)
    is_open = end is None or statically_known_true(end >= torch.iinfo(torch.int64).max)
    end = size if is_open else smaller(_from_start(end, size), size)
    length = (larger(end - start, 0) + step - 1) // step
    return (
        _replaced([0] * x.dim(), axis, smaller(start, size)),
        _replaced(x.shape, axis, length),
        _replaced([1] * x.dim(), axis, step),
    )


@decomposes(aten.slice.Tensor)
def slice_(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Size = 1) -> Tensor:
    return primitives.extract(x, *_slice(x, dim, start, end, step))


@decomposes(aten.slice_scatter)
def slice_scatter(
    x: Tensor, part: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Size = 1
) -> Tensor:
    offsets, shape, steps = _slice(x, dim, start, end, step)
    return primitives.insert(x, part.to(x.dtype).expand(shape), offsets, steps)


def _offsets(x: Tensor, dim: int, start: Size) -> Shape:
    return _replaced([0] * x.dim(), axis_of(x, dim), _from_start(start, x.shape[dim]))


@decomposes(aten.narrow.default)
def narrow(x: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    shape = _replaced(x.shape, axis_of(x, dim), length)
    return primitives.extract(x, _offsets(x, dim, start), shape, [1] * x.dim())


@decomposes(aten.select.int)
def select(x: Tensor, dim: int, index: Size) -> Tensor:
    return x.narrow(dim, index, 1).squeeze(dim)


@decomposes(aten.select_scatter)
def select_scatter(x: Tensor, part: Tensor, dim: int, index: Size) -> Tensor:
    part = part.to(x.dtype).unsqueeze(dim).expand(_replaced(x.shape, axis_of(x, dim), 1))
    return primitives.insert(x, part, _offsets(x, dim, index), [1] * x.dim())


@decomposes(aten.split_with_sizes)
def split_with_sizes(x: Tensor, lengths: Shape, dim: int = 0) -> list[Tensor]:
    torch._check(sum(lengths) == x.shape[dim])
    return [x.narrow(dim, sum(lengths[:at]), length) for at, length in enumerate(lengths)]


decomposes(prims.cat)(primitives.concatenate)


@decomposes(aten.constant_pad_nd)
def pad(x: Tensor, widths: Shape, value: Any = 0) -> Tensor:
    """Pads with a constant. A negative width crops instead."""
    if not any(static(width) != 0 for width in widths):
        return x
    padded = [*widths, *[0] * (2 * x.dim() - len(widths))]
    before, after = padded[-2::-2], padded[::-2]
    shape = [a + n + b for a, n, b in zip(before, x.shape, after, strict=True)]
    for axis in range(x.dim()):
        if not statically_known_true(smaller(before[axis], after[axis]) >= 0):
            end = larger(x.shape[axis] + smaller(after[axis], 0), 0)
            x = aten.slice(x, axis, larger(-before[axis], 0), end)
    offsets = [larger(width, 0) for width in before]
    return primitives.insert(primitives.full(shape, value, x.dtype), x, offsets, [1] * x.dim())


@decomposes(
    aten.reflection_pad1d.default, aten.reflection_pad2d.default, aten.reflection_pad3d.default
)
def reflect(x: Tensor, widths: Shape) -> Tensor:
    """Pads by concatenating mirrored edges. PyTorch's decomposition would gather every element."""
    if not all(statically_known_true(width >= 0) for width in widths):
        return _reflection_pad(x, tuple(widths))
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        edges = x.narrow(-axis, 1, before), x.narrow(-axis, x.shape[-axis] - 1 - after, after)
        x = torch.cat([edges[0].flip(-axis), x, edges[1].flip(-axis)], -axis)
    return x


@decomposes(prims.rev)
def reverse(x: Tensor, axes: Sequence[int]) -> Tensor:
    picks = [
        size - 1 - positions(size, axis, x.dim()) if axis in axes else axis
        for axis, size in enumerate(x.shape)
    ]
    return primitives.gather(x, picks, x.shape, is_in_range=True)


@decomposes(aten.roll)
def roll(x: Tensor, shifts: Shape, dims: Sequence[int] = ()) -> Tensor:
    # Unlike PyTorch's decomposition, this allows a dynamic size of 0.
    if not dims or not x.dim():
        return roll(x.flatten(), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        kept = smaller(-shift % larger(size, 1), size)
        moved = torch.cat([x.narrow(dim, kept, size - kept), x.narrow(dim, 0, kept)], dim)
        x = moved.view(x.shape)
    return x


def _above_diagonal(x: Tensor) -> Tensor:
    """Returns each element's column minus its row. It uses no reshape, which would block fusion."""
    rows, columns = (
        primitives.broadcast(primitives.iota(x.shape[axis]), x.shape, [x.dim() + axis])
        for axis in (-2, -1)
    )
    return columns - rows


@decomposes(aten.tril.default)
def tril(x: Tensor, diagonal: Size = 0) -> Tensor:
    return x.masked_fill(_above_diagonal(x) > diagonal, 0)


@decomposes(aten.triu.default)
def triu(x: Tensor, diagonal: Size = 0) -> Tensor:
    return x.masked_fill(_above_diagonal(x) < diagonal, 0)


@decomposes(aten.repeat)
def repeat(x: Tensor, counts: Shape) -> Tensor:
    sizes = [*[1] * (len(counts) - x.dim()), *x.shape]
    pairs = list(zip(counts, sizes, strict=True))
    shape = [each for pair in pairs for each in pair]
    tiled = primitives.broadcast(x.view(sizes), shape, range(1, len(shape), 2))
    return primitives.reshape(tiled, [count * size for count, size in pairs])


@decomposes(aten.unfold)
def unfold(x: Tensor, dim: int, length: Size, step: Size) -> Tensor:
    if not x.dim():
        return x.expand(length)
    axis, rank = axis_of(x, dim), x.dim() + 1
    torch._check(length <= x.shape[axis])
    shape = [*_replaced(x.shape, axis, (x.shape[axis] - length) // step + 1), length]
    index = positions(shape[axis], axis, rank) * step + positions(length, rank - 1, rank)
    return primitives.gather(x, _replaced(range(x.dim()), axis, index), shape, is_in_range=True)


@decomposes(aten.diagonal.default)
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    x = x.movedim((dim1, dim2), (-2, -1))
    row, column = max(-offset, 0), max(offset, 0)
    index = primitives.iota(larger(smaller(x.shape[-2] - row, x.shape[-1] - column), 0))
    picks = [*range(x.dim() - 2), index + row, index + column]
    return primitives.gather(x, picks, [*x.shape[:-2], *index.shape], is_in_range=True)


@decomposes(aten.diagonal_scatter)
def diagonal_scatter(
    x: Tensor, part: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    result = x.clone()
    result.diagonal(offset, dim1, dim2).copy_(part)
    return result


@decomposes(aten.as_strided, prims.as_strided)
def as_strided(x: Tensor, shape: Shape, strides: Shape, offset: Any = None) -> Tensor:
    index = last = 0 if offset is None else offset
    torch._check(last >= 0)
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        index, last = index + positions(size, axis, len(shape)) * stride, last + (size - 1) * stride
    if 0 not in map(static, shape):
        torch._check(last < x.numel(), lambda: "it reaches outside its input")
    return primitives.gather(x.flatten(), [primitives.full([], 0, torch.int64) + index], shape)


@decomposes(aten.as_strided_scatter)
def as_strided_scatter(x: Tensor, part: Tensor, *view: Any) -> Tensor:
    result = x.clone()
    result.as_strided(*view).copy_(part)
    return result


@decomposes(aten.resize)
def resize(x: Tensor, shape: Shape, **_: Any) -> Tensor:
    return pad(x.flatten(), [0, math.prod(shape) - x.numel()]).view(shape)
