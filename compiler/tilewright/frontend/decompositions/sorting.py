"""Sorting and searching. Values become integer keys in PyTorch's order, where NaN is largest."""

import math
from typing import Any

import torch
from torch import Tensor

from tilewright.frontend.decompositions.registry import aten, axis_of, decomposes, take_along
from tilewright.frontend.recording import primitives
from tilewright.frontend.recording.symbols import Size

Picked = tuple[Tensor, Tensor]
"""Selected values and their indices."""


def _keys(x: Tensor) -> Tensor:
    """Maps values to integers that sort in the same order: int32 if that suffices, else int64."""
    dtype = torch.int32 if x.element_size() <= 4 and x.dtype != torch.uint32 else torch.int64
    largest = torch.iinfo(dtype).max
    if not x.is_floating_point():
        return x.long() ^ ~largest if x.dtype == torch.uint64 else x.to(dtype)
    bits = (x.float() if dtype == torch.int32 else x).view(dtype)
    magnitude = bits & largest
    return torch.where(bits < 0, -magnitude, magnitude).masked_fill(x.isnan(), largest)


def _rows(x: Tensor) -> Tensor:
    return x.view(math.prod(x.shape[:-1]), x.shape[-1])


@decomposes(aten.sort.default, aten.sort.stable)
def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Picked:
    return topk(x, x.shape[dim] if x.dim() else 1, dim, descending)


@decomposes(aten.topk)
def topk(x: Tensor, k: Size, dim: int = -1, largest: bool = True, _sorted: bool = True) -> Picked:
    if not x.dim():
        return x, torch.zeros_like(x, dtype=torch.int64)
    torch._check(k <= x.shape[dim])
    keys = _keys(x).movedim(dim, -1)
    order = primitives.argsort(_rows(~keys if largest else keys), k)
    order = order.view(*keys.shape[:-1], k).movedim(-1, dim)
    return take_along(x, axis_of(x, dim), order), order


def _at_rank(x: Tensor, dim: int, keepdim: bool, choose: Any) -> Picked:
    """Sorts along `dim`, and picks the position that `choose` computes from the sorted values."""
    if not x.dim():
        return sort(x)
    torch._check(x.shape[dim] > 0)
    values, order = sort(x.movedim(dim, -1))
    rank = (order.new_zeros([*order.shape[:-1], 1]) + choose(values)).long()
    value, index = (
        take_along(each, x.dim() - 1, rank).movedim(-1, dim) for each in (values, order)
    )
    return (value, index) if keepdim else (value.squeeze(dim), index.squeeze(dim))


@decomposes(aten.kthvalue.default)
def kthvalue(x: Tensor, k: Size, dim: int = -1, keepdim: bool = False) -> Picked:
    torch._check(k <= (x.shape[dim] if x.dim() else 1))
    return _at_rank(x, dim, keepdim, lambda _: k - 1)


def _numbers(values: Tensor) -> Tensor:
    return (values == values).sum(-1, keepdim=True)


@decomposes(aten.median.dim)
def median(x: Tensor, dim: int, keepdim: bool = False) -> Picked:
    # A row that has a NaN gives its first NaN, which is sorted right after the numbers.

    def middle(values: Tensor) -> Tensor:
        count = _numbers(values)
        return torch.where(count < values.shape[-1], count, (count - 1) // 2)

    return _at_rank(x, dim, keepdim, middle)


@decomposes(aten.nanmedian.dim)
def nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> Picked:
    def middle(values: Tensor) -> Tensor:
        count = _numbers(values)
        return (count.masked_fill(count == 0, values.shape[-1]) - 1) // 2

    return _at_rank(x, dim, keepdim, middle)


@decomposes(aten.median.default)
def median_of_all(x: Tensor) -> Tensor:
    return median(x.flatten(), 0)[0]


@decomposes(aten.nanmedian.default)
def nanmedian_of_all(x: Tensor) -> Tensor:
    return nanmedian(x.flatten(), 0)[0]


@decomposes(aten.mode.default)
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Picked:
    """Returns the smallest of the most frequent values, and the index of its last occurrence."""

    def end_of_longest_run(values: Tensor) -> Tensor:
        run = primitives.iota(values.shape[-1]) - searchsorted(values, values)
        return run.masked_fill(values != values, 0).argmax(-1, keepdim=True)

    return _at_rank(x, dim, keepdim, end_of_longest_run)


@decomposes(aten.searchsorted)
def searchsorted(
    boundaries: Tensor,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    dtype = torch.result_type(boundaries, x)
    x = x.to(dtype) if isinstance(x, Tensor) else primitives.full([], x, dtype)
    if sorter is not None:
        boundaries = boundaries.gather(-1, sorter)
    keys = _rows(_keys(boundaries.to(dtype)))
    queries = _keys(x).view(1, x.numel()) if boundaries.dim() == 1 else _rows(_keys(x))
    right = right or side == "right"
    counts = primitives.count_less(keys, queries + right)
    is_last = (queries == torch.iinfo(queries.dtype).max) & (right or x.is_floating_point())
    counts = counts.masked_fill(is_last, keys.shape[1]).view(x.shape)
    return counts.int() if out_int32 else counts


@decomposes(aten.bucketize)
def bucketize(x: Any, boundaries: Tensor, **options: Any) -> Tensor:
    return searchsorted(boundaries, x, **options)


@decomposes(aten.isin.Tensor_Tensor)
def isin(
    x: Tensor, members: Tensor, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    ordered = members.flatten().sort().values
    return ((searchsorted(ordered, x) < searchsorted(ordered, x, right=True)) & (x == x)) ^ invert
