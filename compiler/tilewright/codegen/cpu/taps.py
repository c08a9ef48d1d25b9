"""Reads a convolution's windows where they lie, through a small table of addresses.

For a few neighbouring positions of the window, the table has the address of each tap's channels.
A tap in the padding gets the address of one row of the padding's value. So no loop over the
channels tests a bound, and the image is never copied.

In an image of planes, a tap is a row of the window. One that ends in the padding is patched: the
table points to a padded copy of it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tilewright.codegen.common import vectors
from tilewright.codegen.common.blocks import Span
from tilewright.codegen.common.layouts import Layout
from tilewright.codegen.common.matrix import total
from tilewright.codegen.common.pointers import Pointer
from tilewright.codegen.common.points import Point
from tilewright.mlir import arith, emit, ir, tensors
from tilewright.mlir.emit import Index, IndexLike
from tilewright.mlir.extents import ONE, Extent, product, shape_of
from tilewright.mlir.scalars import integer
from tilewright.patterns.views import Strides, View, offset, view_of
from tilewright.schedule.padded_images import PaddedImage
from tilewright.schedule.runs import run_length
from tilewright.targets.table import LINE_OF_F32

POSITIONS = 8
"""The number of window positions in a table. Their addresses fill a cache line for each tap."""


@dataclass(frozen=True)
class Windows:
    """A tensor of windows, and the parts that its axes play."""

    view: View
    shape: list[Extent]
    batch: Sequence[int]
    positions: Sequence[int]
    taps: Sequence[int]
    run: int
    """The number of elements that are contiguous at each tap."""
    run_axis: int | None = None

    @staticmethod
    def of(
        value: ir.Value, batch: Sequence[int], positions: Sequence[int], rest: Sequence[int]
    ) -> Windows:
        """Reads a tensor of windows. The last of `rest` is the run if it can be, else a tap."""
        view, shape = view_of(value), shape_of(value)
        if (run := run_length(view, rest)) > 1:
            return Windows(view, shape, batch, positions, rest[:-1], run, rest[-1])
        return Windows(view, shape, batch, positions, rest, 1)

    def as_pixels(self, image: PaddedImage) -> Windows:
        """Returns windows of a single tap, one for each position of the padded image."""
        sides = {axis: Extent(padded) for axis, (_, padded) in image.sides.items()}
        return replace(self, shape=[sides.get(*each) for each in enumerate(self.shape)], taps=())

    def cuts(self, bound: Strides) -> bool:
        """Tells whether a bound of the image can fall inside a tap's contiguous run."""
        return self.run_axis is not None and not bound.axes[self.run_axis].is_constant

    @property
    def tap_count(self) -> int:
        return product(self.shape[axis] for axis in self.taps).factor

    @property
    def scratch(self) -> int:
        """The f32 elements that a table needs, with its row of padding and its patches."""
        has_patches = any(self.cuts(bound) for bound, _ in self.view.bounds)
        elements = self.padded_run + has_patches * self.tap_count * POSITIONS * self.run
        return self.tap_count * LINE_OF_F32 + elements

    @property
    def padded_run(self) -> int:
        return math.ceil(self.run / LINE_OF_F32) * LINE_OF_F32


class TapTable:
    def __init__(self, windows: Windows, point: Point, scratch: Pointer) -> None:
        """Lays the table out in the scratch, and writes its row of padding."""
        self.windows, self._sizes = windows, point.bindings.size
        view = windows.view
        self._element = tensors.element_type(view.base)
        self._image = Pointer.to(point.bindings.buffer(view.base))
        self._entries = scratch.as_type(integer(64))
        self._padding = self._entries.plus(windows.tap_count * POSITIONS).as_type(self._element)
        if view.bounds:
            values = vectors.splat(point.evaluate(view.padding), LINE_OF_F32)
            for at in emit.loop(0, windows.run, LINE_OF_F32):
                self._padding.plus(at).store(values)

    def fill(self, batch: Index, positions: Span) -> None:
        """Writes the taps' addresses for up to `POSITIONS` positions, and repeats the last one."""
        windows, view = self.windows, self.windows.view
        steps = vectors.steps(POSITIONS)
        rest = arith.minsi(arith.addi(_splat(positions.start), steps), _splat(positions.end - 1))
        digits = {}
        for axis in reversed(windows.positions):
            digits[axis], size = rest, windows.shape[axis].evaluate(self._sizes)
            if axis != windows.positions[0]:
                rest = vectors.divide(rest, size)
                digits[axis] = arith.subi(digits[axis], arith.muli(rest, _splat(size)))

        def first(strides: Strides) -> ir.Value:
            across = Layout.strided(strides, [windows.batch, [], []]).batch
            start = total(strides.offsets, self._sizes) + offset(across, batch, self._sizes)
            terms = (arith.muli(x, _splat(self._stride(strides, at))) for at, x in digits.items())
            return reduce(arith.addi, terms, _splat(start))

        offsets = arith.extsi(vectors.like(steps, integer(64)), first(view.address))
        corners = [first(bound) for bound, _ in view.bounds]
        self._fill_taps(self._image.addresses(offsets), corners, Index(0), [])
        if any(windows.cuts(bound) for bound, _ in view.bounds):
            self._patch(corners, positions.length)

    def tap(
        self, number: IndexLike, position: IndexLike, element: ir.Type | None = None
    ) -> Pointer:
        address = self._entries.plus(Index(number) * POSITIONS + position).load()
        return Pointer.at(address, element or self._element)

    def _fill_taps(
        self, addresses: ir.Value, corners: list[ir.Value], number: Index, taps: list[Index]
    ) -> None:
        windows, view = self.windows, self.windows.view
        if len(taps) < len(windows.taps):
            size = windows.shape[windows.taps[len(taps)]].factor
            for tap in emit.loop(0, size):
                self._fill_taps(addresses, corners, number * size + tap, [*taps, tap])
            return

        def moved(strides: Strides) -> Index:
            terms = zip(taps, windows.taps, strict=True)
            return sum((tap * self._stride(strides, axis) for tap, axis in terms), Index(0))

        distance = moved(view.address) * tensors.byte_width(self._element)
        addresses = arith.addi(addresses, _splat(distance, 64))
        inside = [
            self._is_within(corner, moved(strides), limit)
            for corner, (strides, limit) in zip(corners, view.bounds, strict=True)
            if not windows.cuts(strides)
        ]
        if inside:
            padding = vectors.splat(self._padding.address, POSITIONS)
            addresses = arith.select(reduce(arith.andi, inside), addresses, padding)
        self._entries.plus(number * POSITIONS).store(addresses)

    def _patch(self, corners: list[ir.Value], count: Index) -> None:
        windows, patches = self.windows, self._padding.plus(self.windows.padded_run)

        def is_inside(step: int) -> ir.Value:
            """Tests for each position whether this element of its run lies inside the image."""
            tests = [
                self._is_within(corner, self._stride(bound, windows.run_axis or 0) * step, limit)
                for corner, (bound, limit) in zip(corners, windows.view.bounds, strict=True)
                if windows.cuts(bound)
            ]
            return reduce(arith.andi, tests)

        def at(mask: ir.Value, position: Index) -> ir.Value:
            here = arith.cmpi(arith.CmpIPredicate.eq, vectors.steps(POSITIONS), _splat(position))
            return vectors.any_lane(arith.andi(mask, here))

        is_whole = arith.andi(is_inside(0), is_inside(windows.run - 1))
        is_cut = arith.xori(is_whole, vectors.constant(1, is_whole))
        for position in emit.loop(0, emit.select(vectors.any_lane(is_cut), count, 0)):
            for _ in emit.when(at(is_cut, position)):
                inside = [at(is_inside(step), position) for step in range(windows.run)]
                for tap in emit.loop(0, windows.tap_count):
                    source, entry = self.tap(tap, position), tap * POSITIONS + position
                    patch = patches.plus(entry * windows.run)
                    for step, holds in enumerate(inside):
                        chosen = arith.select(
                            holds, source.plus(step).address, self._padding.address
                        )
                        patch.plus(step).store(Pointer.at(chosen, self._element).load())
                    self._entries.plus(entry).store(patch.address)

    def _is_within(self, corners: ir.Value, step: Index, limit: Extent) -> ir.Value:
        moved = arith.addi(corners, _splat(step))
        return arith.cmpi(arith.CmpIPredicate.ult, moved, _splat(limit.evaluate(self._sizes)))

    def _stride(self, strides: Strides, axis: int) -> Index:
        return (strides.axes[axis].stride or ONE).evaluate(self._sizes)


@dataclass(frozen=True)
class TapRow:
    """One position's window, where each tap is a single element."""

    table: TapTable
    position: int

    def scalar(self, tap: IndexLike, skip: int = 0) -> ir.Value:
        return self.table.tap(Index(tap) + skip, self.position).load()


def _splat(index: Index, bits: int = 32) -> ir.Value:
    return vectors.splat(arith.index_cast(integer(bits), index.value), POSITIONS)
