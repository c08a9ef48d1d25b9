"""Operators whose result has a size that depends on the data, and their relatives."""

from typing import Any

import torch
from torch import Tensor

from tilewright.frontend.decompositions.indexing import checked
from tilewright.frontend.decompositions.registry import aten, decomposes, doubled
from tilewright.frontend.recording import primitives
from tilewright.frontend.recording.symbols import Size, static


def _size(count: Tensor) -> Size:
    size = count.item()
    torch._check(size >= 0)
    return size


def _owners(counts: Tensor, total: Size) -> Tensor:
    """Repeats each index `i` of `counts` `counts[i]` times, in a vector of length `total`."""
    return torch.searchsorted(counts.cumsum(0), primitives.iota(total), right=True)


def _coordinates(x: Tensor, count: Size) -> tuple[Tensor, Tensor]:
    """Returns the coordinates and the flat indices of the first `count` nonzero elements."""
    rest = flat = _owners((x != 0).flatten(), count)
    columns = [flat.new_zeros(count, 0)]
    for size in reversed(x.shape):
        columns.insert(0, primitives.pointwise("remainder", rest, size).unsqueeze(1))
        rest = primitives.pointwise("div", rest, size)
    return torch.cat(columns, 1), flat


@decomposes(aten.nonzero)
def nonzero(x: Tensor) -> Tensor:
    return _coordinates(x, 0 if static(x.numel()) == 0 else _size((x != 0).sum()))[0]


@decomposes(aten.nonzero_static)
def nonzero_static(x: Tensor, *, size: Size, fill_value: int = -1) -> Tensor:
    coordinates, flat = _coordinates(x, size)
    return coordinates.masked_fill((flat >= x.numel()).unsqueeze(1), fill_value)


@decomposes(aten.masked_select)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


@decomposes(aten.masked_scatter)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    primitives.check(mask.sum() <= source.numel(), "the mask takes more values than there are")
    taken = mask.flatten().cumsum(0).view(x.shape) - 1
    padded = aten.constant_pad_nd(source.flatten(), [0, 1])
    return torch.where(mask, primitives.gather(padded, [taken], x.shape), x)


@decomposes(aten.repeat_interleave.Tensor)
def repeat_interleave(counts: Tensor, *, output_size: Size | None = None) -> Tensor:
    primitives.check(counts >= 0, "a number of repeats is negative")
    if output_size is None:
        output_size = _size(counts.sum())
    else:
        primitives.check(counts.sum() == output_size, "the repeats do not add up to output_size")
    return _owners(counts, output_size).to(counts.dtype)


@decomposes(aten.bincount)
def bincount(x: Tensor, weights: Tensor | None = None, minlength: Size = 0) -> Tensor:
    last = aten.constant_pad_nd(x.long(), [0, 1], minlength - 1).max()
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype != torch.float32 or static(x.numel()) == 0:
        weights = weights.long() if static(x.numel()) == 0 else weights.double()
    totals = weights.new_zeros(_size(last + 1))
    return totals.index_put([checked(x, totals.shape[0])], weights, accumulate=True)


@decomposes(aten.histc)
def histc(x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Tensor:
    x, edges = x.flatten(), x.new_full([], low)
    low, high = (x.min(), x.max()) if low == high else (edges, x.new_full([], high))
    primitives.check(low.isfinite() & high.isfinite(), "the range of a histogram is not finite")
    low, high = torch.where(low == high, low - 1, low), torch.where(low == high, high + 1, high)
    index = ((x - low) * bins / (high - low)).long().clamp(0, bins - 1)
    inside = ((x >= low) & (x <= high)).long()
    return index.new_zeros(bins).index_put([index], inside, accumulate=True).to(x.dtype)


@decomposes(aten.histogram.bins_tensor)
def histogram(
    x: Tensor, edges: Tensor, *, weight: Tensor | None = None, density: bool = False
) -> tuple[Tensor, Tensor]:
    x, bins = x.flatten(), edges.shape[0] - 1
    index = (torch.searchsorted(edges, x, right=True) - 1).clamp(0, bins - 1)
    amounts = torch.ones_like(x) if weight is None else weight.flatten()
    amounts = doubled(amounts.where((x >= edges[0]) & (x <= edges[-1]), 0))
    totals = amounts.new_zeros(bins).index_put([index], amounts, accumulate=True)
    return (totals / totals.sum() / edges.diff() if density else totals).to(x.dtype), edges


@decomposes(aten.histogram.bin_ct)
def even_histogram(x: Tensor, bins: int = 100, *, range: Any = None, **options: Any) -> Any:
    if range is None and static(x.numel()) == 0:
        range = (0, 1)
    low, high = x.aminmax() if range is None else (x.new_full([], each) for each in range)
    primitives.check(low.isfinite() & high.isfinite(), "the range of a histogram is not finite")
    margin = (low == high) * 0.5
    edges = torch.linspace(low - margin, high + margin, bins + 1, dtype=x.dtype)
    return histogram(x, edges, **options)


def _runs(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Finds runs of equal rows. Returns their starts, the run of each row, and their lengths."""
    differs = rows != rows.roll(1, 0)
    is_new = differs.view(rows.shape[0], -1).any(1) | (primitives.iota(rows.shape[0]) == 0)
    starts = is_new.nonzero().squeeze(1)
    ends = aten.constant_pad_nd(starts, [0, 1], rows.shape[0]).narrow(0, 1, starts.shape[0])
    return starts, is_new.cumsum(0) - 1, ends - starts


def _unique(
    x: Tensor, dim: int | None, is_sorted: bool, inverse: bool, counts: bool
) -> tuple[Tensor, Tensor, Tensor]:
    rows = x.flatten() if dim is None else x.movedim(dim, 0)
    order = primitives.iota(rows.shape[0])
    if static(rows.shape[0]) == 0:
        return x if dim is not None else rows, order.view(x.shape if dim is None else [0]), order
    if is_sorted:  # sorts lexicographically, by stable sorts from the last column to the first
        for column in reversed(rows.view(rows.shape[0], -1).unbind(1)):
            order = aten._unsafe_index(order, [aten._unsafe_index(column, [order]).argsort()])
    rows = aten._unsafe_index(rows, [order])
    starts, run, lengths = _runs(rows)
    values, owner = aten._unsafe_index(rows, [starts]), run.index_put([order], run)
    if dim is not None:
        return values.movedim(0, dim), owner, lengths
    nothing = order.new_zeros(0)
    owner = owner.view(x.shape) if inverse or counts else nothing
    return values, owner, lengths if counts else nothing


@decomposes(aten._unique2)
def unique(x: Tensor, _sorted: bool = True, inverse: bool = False, counts: bool = False) -> Any:
    return _unique(x, None, True, inverse, counts)


@decomposes(aten.unique_dim)
def unique_dim(x: Tensor, dim: int, *_options: bool) -> Any:
    return _unique(x, dim, True, True, True)


@decomposes(aten.unique_consecutive)
def unique_consecutive(
    x: Tensor, inverse: bool = False, counts: bool = False, dim: Any = None
) -> Any:
    return _unique(x, dim, False, inverse, counts)
