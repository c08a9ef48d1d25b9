"""Reading and writing at indices that come from data. Each index is checked, then clamped."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.frontend.decompositions.registry import (
    OURS,
    aten,
    axis_of,
    decomposes,
    positions,
    take_along,
    widened,
)
from tilewright.frontend.recording import primitives
from tilewright.frontend.recording.primitives import Shape
from tilewright.frontend.recording.symbols import Size, static
from tilewright.frontend.recording.traced import CURRENT
from tilewright.mlir import ir

Indices = Sequence[Tensor | None]

_COMBINERS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}


def checked(index: Tensor, size: Size, wraps: bool = False) -> Tensor:
    """Returns range-checked int64 indices. With `wraps`, negative ones count from the end."""
    known = CURRENT.get().checked
    key = ir.InsertionPoint.current.block, index.value, index.dtype, str(size), wraps
    if key not in known:
        index = _wrapped(index, size) if wraps else index.long()
        extent = "its dimension" if static(size) is None else f"a dimension of size {size}"
        primitives.check_range(index, size, f"an index is out of range for {extent}")
        known[key] = index.snapshot()
    return known[key].snapshot()


def _wrapped(index: Tensor, size: Size) -> Tensor:
    return torch.where(index < 0, index.long() + size, index.long())


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _resolve(x: Tensor, indices: Indices, trusted: bool) -> tuple[list[int | Tensor], Shape]:
    """Applies NumPy's indexing rules. Returns the `picks` and `shape` for `primitives.gather`."""
    given: list[Tensor | None] = []
    for index in indices:
        if index is not None and _is_mask(index):
            primitives.require_equal(index.shape, x.shape[len(given) : len(given) + index.dim()])
            given += index.nonzero().unbind(1)
        else:
            given.append(index)
    used = {axis: index for axis, index in enumerate(given) if index is not None}
    common = torch._refs._broadcast_shapes(*(index.shape for index in used.values()))
    free = [axis for axis in range(x.dim()) if axis not in used]
    at = min(used) if max(used) - min(used) < len(used) else 0
    sizes = [x.shape[axis] for axis in free]
    picks: dict[int, int | Tensor] = {a: i + len(common) * (i >= at) for i, a in enumerate(free)}
    for axis, index in used.items():
        size, index = x.shape[axis], index.expand(common)
        index = _wrapped(index, size) if trusted else checked(index, size, wraps=True)
        picks[axis] = index.view([*common, *[1] * (len(free) - at)])
    return [picks[axis] for axis in range(x.dim())], [*sizes[:at], *common, *sizes[at:]]


def _index(trusted: bool, x: Tensor, indices: Indices) -> Tensor:
    return primitives.gather(x, *_resolve(x, indices, trusted))


OURS[aten.index.Tensor] = partial(_index, False)
OURS[aten._unsafe_index.Tensor] = partial(_index, True)


def write(
    x: Tensor, picks: Sequence[int | Tensor], values: Tensor, combiner: str | None = None
) -> Tensor:
    """Scatters `values` to where `primitives.gather` would read. Of duplicates, the last wins."""
    # Trailing axes that are written whole make up the rows.
    indices = [pick for pick in picks if isinstance(pick, Tensor)]
    indexed = x.dim()
    while (
        isinstance(picks[axis := indexed - 1 - x.dim()], int)
        and static(x.shape[axis] - values.shape[axis]) == 0
        and all(static(index.shape[axis]) == 1 for index in indices)
    ):
        indexed -= 1
    outer = values.shape[: values.dim() - (x.dim() - indexed)]
    row: Any = 0
    for pick, size in zip(picks[:indexed], x.shape, strict=False):
        if isinstance(pick, int):
            torch._check(outer[pick] <= size)
            is_first = static(outer[pick]) == 1
            pick = 0 if is_first else positions(outer[pick], pick, values.dim())
        row = row * size + pick if isinstance(row, Tensor) else pick
    rows = row.expand([*outer, *[1] * (x.dim() - indexed)])
    if combiner is None:
        table = x.view(math.prod(x.shape[:indexed]), *x.shape[indexed:])
        rows, values = rows.view(outer or [1]), values.to(x.dtype)
        values = values if outer else values.unsqueeze(0)
        return primitives.scatter(table, rows, values, None).view(x.shape)
    rows, length = rows.flatten(), math.prod(x.shape[indexed:])
    wide = x.int() if x.dtype == torch.bool else widened(x)
    matrix = wide.view(math.prod(x.shape[:indexed]), length)
    updates = values.to(x.dtype).to(wide.dtype).view(math.prod(outer), length)
    return primitives.scatter(matrix, rows, updates, combiner).view(x.shape).to(x.dtype)


@decomposes(aten.index_put, aten._unsafe_index_put, aten._index_put_impl)
def index_put(
    x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, _unsafe: bool = False
) -> Tensor:
    mask = indices[-1]
    is_one_mask = _is_mask(mask) and all(index is None for index in indices[:-1])
    if mask is not None and is_one_mask and static(values.numel()) == 1:
        first = len(indices) - 1
        primitives.require_equal(mask.shape, x.shape[first : first + mask.dim()])
        chosen = primitives.broadcast(mask.bool(), x.shape, range(first, first + mask.dim()))
        value = values.view([]).to(x.dtype)
        return torch.where(chosen, x + value if accumulate else value, x)
    picks, shape = _resolve(x, indices, trusted=False)
    values = values.view(values.shape[max(values.dim() - len(shape), 0) :])
    return write(x, picks, values.expand(shape), "add" if accumulate else None)


def _along(x: Tensor, dim: int, index: Tensor, is_vector: bool = False) -> list[int | Tensor]:
    """Returns the `picks` that index axis `dim` by `index`, and keep the other axes."""
    axis = axis_of(x, dim)
    index = checked(index, x.shape[axis])
    index = _spread(x, dim, index) if is_vector else index
    return [index if each == axis else each for each in range(x.dim())]


def _spread(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Reshapes a vector of indices to lie along `dim`, to broadcast over x's other axes."""
    return index.view([index.numel() if a == axis_of(x, dim) else 1 for a in range(x.dim())])


@decomposes(aten.gather.default)
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if static(index.numel()) == 0:
        return x.new_zeros(index.shape)
    x = torch.atleast_1d(x)
    indices = checked(torch.atleast_1d(index), x.shape[dim])
    return take_along(x, axis_of(x, dim), indices).view(index.shape)


@decomposes(aten.index_select.default)
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    source, axis = torch.atleast_1d(x), axis_of(x, dim)
    shape = [*source.shape[:axis], index.numel(), *source.shape[axis + 1 :]]
    result = primitives.gather(source, _along(source, dim, index, is_vector=True), shape)
    return result if x.dim() else result.view([])


@decomposes(aten.embedding)
def embedding(table: Tensor, index: Tensor, *_for_training: Any) -> Tensor:
    rows = checked(index, table.shape[0]).unsqueeze(-1)
    return primitives.gather(table, [rows, index.dim()], [*index.shape, table.shape[1]])


@decomposes(aten.one_hot)
def one_hot(index: Tensor, classes: Size = -1) -> Tensor:
    classes = index.max().item() + 1 if static(classes) == -1 else classes
    return (checked(index, classes).unsqueeze(-1) == primitives.iota(classes)).long()


@decomposes(aten.take)
def take(x: Tensor, index: Tensor) -> Tensor:
    return aten.index(x.flatten(), [index])


@decomposes(aten.put)
def put(x: Tensor, index: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put([index.flatten()], values.flatten(), accumulate).view(x.shape)


def _combine(
    x: Tensor, picks: list[int | Tensor], values: Tensor, kind: str | None, include_self: bool
) -> Tensor:
    if kind is None:
        return write(x, picks, values)
    combiner = _COMBINERS[kind]
    if not include_self:
        x = write(x, picks, torch.full_like(values, primitives.identity(combiner, x.dtype)))
    result = write(x, picks, values, combiner)
    if kind != "mean":
        return result
    start = torch.full_like(x, int(include_self), dtype=torch.int64)
    counts = write(start, picks, torch.ones_like(values), "add").clamp(min=1)
    return torch.div(result, counts, rounding_mode=None if x.is_floating_point() else "floor").to(x)


@decomposes(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Any, kind: str | None, *, include_self: bool = True
) -> Tensor:
    if static(index.numel()) == 0:
        return x
    target, index = torch.atleast_1d(x, index)
    if isinstance(source, Tensor):
        values = primitives.extract(
            torch.atleast_1d(source), [0] * index.dim(), index.shape, [1] * index.dim()
        )
    else:
        values = torch.full_like(index, source, dtype=x.dtype)
    return _combine(target, _along(target, dim, index), values, kind, include_self).view(x.shape)


@decomposes(aten.scatter)
def scatter(
    x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str | None = None
) -> Tensor:
    kinds = {None: None, "add": "sum", "multiply": "prod"}
    return scatter_reduce(x, dim, index, source, kinds[reduce])


@decomposes(aten.scatter_add.default)
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter_reduce(x, dim, index, source, "sum")


@decomposes(aten.index_reduce)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, kind: Any, *, include_self: bool = True
) -> Tensor:
    target, source = torch.atleast_1d(x, source)
    picks = _along(target, dim, index, is_vector=True)
    return _combine(target, picks, source, kind, include_self).view(x.shape)


@decomposes(aten.index_copy.default)
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return index_reduce(x, dim, index, source, None)


@decomposes(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    size = x.shape[dim] if x.dim() else 1
    is_chosen = x.new_zeros(size, dtype=torch.bool).index_put([index], x.new_ones([]).bool())
    return x.masked_fill(_spread(x, dim, is_chosen), value)


@decomposes(aten.index_add.default)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    return index_reduce(x, dim, index, source if alpha == 1 else source * alpha, "sum")
