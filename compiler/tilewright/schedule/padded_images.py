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
    """For each axis of the positions but the outermost: its size, and that with the padding."""
    taps: tuple[tuple[int, int], ...]
    """For each axis of the window: its size, and the positions from one tap to the next."""

    @staticmethod
    def of(view: View, positions: Sequence[int], taps: Sequence[int]) -> PaddedImage | None:
        """Given the axes of a tensor of windows. None if it has a stride, or dynamic sides."""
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
        """From a window's first tap to its last."""
        return sum((count - 1) * distance for count, distance in self.taps)

    @property
    def growth(self) -> float:
        """The positions that are multiplied for each one that is kept."""
        return math.prod(padded / size for size, padded in self.sides.values())

    def positions(self, rows: Index) -> Index:
        """Up to that of the last of so many rows."""
        last, _ = _renumbered(rows.max(1) - 1, list(self.sides.values()))
        return (last + 1) * rows.min(1)

    def row_at(self, position: Index) -> tuple[Index, emit.Condition]:
        """The row of the result, and whether the position has one."""
        return _renumbered(position, [each[::-1] for each in self.sides.values()])


def _slide(view: View, position: int, tap: int) -> tuple[int, int] | None:
    """The position's axis and the dilation, if a step to the next tap is whole steps along that."""
    maps = [view.address, *(bound for bound, _ in view.bounds)]
    pairs = [(each.axes[position].stride, each.axes[tap].stride) for each in maps]
    step, to_tap = pairs[0]
    if step is None or to_tap is None or ZERO in (step, to_tap) or to_tap.factor % step.factor:
        return None
    dilation = to_tap.factor // step.factor
    is_alike = all(a is not None and b == a * Extent(dilation) for a, b in pairs)
    return (position, dilation) if is_alike and dilation > 0 else None


def _renumbered(number: Index, sides: Sequence[tuple[int, ...]]) -> tuple[Index, emit.Condition]:
    """From axes of the first sizes to those of the second, and whether it lies within those."""
    result, stride, tests = Index(0), 1, list[emit.Condition]()
    for size, new_size in reversed(sides):
        result += number % size * stride
        tests += [number % size < new_size] if new_size < size else []
        number, stride = number // size, stride * new_size
    return result + number * stride, reduce(emit.both, tests, True)
