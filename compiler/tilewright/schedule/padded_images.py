"""A convolution of stride 1, as a matmul whose rows are the positions of its padded image.

Numbered row by row, each tap then lies a fixed number of positions after the window's corner. So a
matrix unit, which needs rows at even distances, can read every tap from one copy of the image. The
positions whose windows run over the edge are multiplied too, and their results are dropped.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from tilewright.mlir import emit
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import ZERO, Extent
from tilewright.patterns.views import View


@dataclass(frozen=True)
class PaddedImage:
    sides: dict[int, tuple[int, int]]
    """The size and the padded size of each axis of the positions, except the outermost."""
    taps: tuple[tuple[int, int], ...]
    """The size of each axis of the window, and the positions from one of its taps to the next."""

    @staticmethod
    def of(view: View, positions: Sequence[int], taps: Sequence[int]) -> PaddedImage | None:
        """Reads a tensor of windows. Returns None if the convolution is strided or dynamic."""
        sizes = [each.extent.static for each in view.address.axes]
        positions = [axis for axis in positions if sizes[axis] != 1]
        slides = [
            next(filter(None, (_slide(view, x, tap) for x in positions)), None) for tap in taps
        ]
        if not taps or None in slides or not all(sizes[axis] for axis in (*positions[1:], *taps)):
            return None
        steps = [
            (sizes[tap] or 1, *slide) for tap, slide in zip(taps, slides, strict=True) if slide
        ]

        def side(axis: int) -> tuple[int, int]:
            added = sum((count - 1) * dilation for count, along, dilation in steps if along == axis)
            return sizes[axis] or 1, (sizes[axis] or 1) + added

        def distance(axis: int) -> int:
            return math.prod(side(each)[1] for each in positions[positions.index(axis) + 1 :])

        apart = tuple((count, dilation * distance(along)) for count, along, dilation in steps)
        return PaddedImage({axis: side(axis) for axis in positions[1:]}, apart)

    @property
    def reach(self) -> int:
        """The number of positions from a window's first tap to its last."""
        return sum((count - 1) * distance for count, distance in self.taps)

    @property
    def growth(self) -> float:
        """The number of positions that are multiplied for each one that is kept."""
        return math.prod(padded / size for size, padded in self.sides.values())

    def positions(self, rows: Index) -> Index:
        """Counts the positions, padding included, up to the last of the result's `rows`."""
        last, _ = _renumbered(rows.max(1) - 1, list(self.sides.values()))
        return (last + 1) * rows.min(1)

    def row_at(self, position: Index) -> tuple[Index, emit.Condition]:
        """Returns the result's row for a position, and whether it has one or is padding."""
        return _renumbered(position, [each[::-1] for each in self.sides.values()])


def _slide(view: View, position: int, tap: int) -> tuple[int, int] | None:
    """Returns the position's axis and the dilation, if the tap's axis slides along that axis."""
    maps = [view.address, *(bound for bound, _ in view.bounds)]
    pairs = [(each.axes[position].stride, each.axes[tap].stride) for each in maps]
    step, to_tap = pairs[0]
    if step is None or to_tap is None or ZERO in (step, to_tap) or to_tap.factor % step.factor:
        return None
    dilation = to_tap.factor // step.factor
    is_alike = all(a is not None and b == a * Extent(dilation) for a, b in pairs)
    return (position, dilation) if is_alike and dilation > 0 else None


def _renumbered(number: Index, sides: Sequence[tuple[int, ...]]) -> tuple[Index, emit.Condition]:
    """Renumbers an index from old axis sizes to new ones, and tests that it lies within the new."""
    result, stride, tests = Index(0), 1, list[emit.Condition]()
    for size, new_size in reversed(sides):
        result += number % size * stride
        tests += [number % size < new_size] if new_size < size else []
        number, stride = number // size, stride * new_size
    return result + number * stride, reduce(emit.both, tests, True)
