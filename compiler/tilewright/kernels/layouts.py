"""Where the elements of a tensor lie, in terms of sizes that may be known only at run time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from tilewright.mlir import ir, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.structured import Axes

Symbol = tuple[int, int]
"""A dynamic size: the position of an argument, and one of its axes."""


@dataclass(frozen=True)
class Extent:
    """A number times some symbols. Equal extents are equal for every call."""

    factor: int
    symbols: tuple[Symbol, ...] = ()

    @property
    def static(self) -> int | None:
        return None if self.symbols else self.factor

    def __mul__(self, other: Extent) -> Extent:
        factor = self.factor * other.factor
        return Extent(factor, tuple(sorted(self.symbols + other.symbols)) if factor else ())

    def evaluate(self, sizes: Mapping[Symbol, Index]) -> Index:
        return reduce(Index.__mul__, (sizes[each] for each in self.symbols), Index(self.factor))


ZERO, ONE = Extent(0), Extent(1)


def product(extents: Iterable[Extent]) -> Extent:
    return reduce(Extent.__mul__, extents, ONE)


def shape_of(argument: ir.BlockArgument) -> list[Extent]:
    return [
        Extent(1, ((argument.arg_number, axis),)) if size is None else Extent(size)
        for axis, size in enumerate(tensors.static_shape(argument))
    ]


@dataclass(frozen=True)
class Dimension:
    """One index that runs over several axes in row-major order."""

    axes: tuple[tuple[Extent, Extent], ...]
    """Each axis's size and stride, outermost first."""
    is_tiled: bool = False
    """Whether the inner axis is a padded tile, at whose start every block begins."""

    @staticmethod
    def over(axes: Iterable[tuple[Extent, Extent]]) -> Dimension:
        """Merges neighbouring axes that one stride can cover."""
        merged: list[tuple[Extent, Extent]] = []
        for size, stride in axes:
            if merged and merged[-1][1] == size * stride:
                size *= merged.pop()[0]
            merged.append((size, stride))
        return Dimension(tuple(merged) or ((ONE, ZERO),))

    @property
    def extent(self) -> Extent:
        return product(size for size, _ in self.axes)

    @property
    def is_constant(self) -> bool:
        """Whether every index gives the same element."""
        return all(stride == ZERO for _, stride in self.axes)

    def is_contiguous(self, run: int) -> bool:
        """Whether `run` indices from a multiple of `run` are neighbours in memory."""
        size, stride = self.axes[-1]
        return stride == ONE and (len(self.axes) == 1 or size.factor % run == 0)


@dataclass(frozen=True)
class Layout:
    """A tensor seen as a batch of matrices."""

    batch: Dimension
    rows: Dimension
    columns: Dimension

    @staticmethod
    def strided(
        shape: Sequence[Extent], strides: Sequence[Extent], groups: Sequence[list[int]]
    ) -> Layout:
        """`groups` lists the axes of the batch, if there is one, of the rows and of the columns."""
        padded = [[], *groups][-3:]
        return Layout(*(Dimension.over((shape[i], strides[i]) for i in group) for group in padded))

    @staticmethod
    def panels(count: Extent, depth: Extent, width: int, batch: Extent = ONE) -> Layout:
        """[batch, count, depth, width] in memory, with count and width making up the rows."""
        panel = depth * Extent(width)
        return Layout(
            Dimension.over([(batch, count * panel)]),
            Dimension(((count, panel), (Extent(width), ONE)), is_tiled=True),
            Dimension.over([(depth, Extent(width))]),
        )


def row_major_strides(shape: Sequence[Extent], axes: Axes | None = None) -> list[Extent]:
    """The stride of each axis of `shape` in a dense tensor that has only the given `axes`."""
    strides, stride = [ZERO] * len(shape), ONE
    for axis in reversed(range(len(shape)) if axes is None else axes):
        if axis is not None:
            strides[axis], stride = stride, stride * shape[axis]
    return strides
