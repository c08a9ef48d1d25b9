"""The operands of a contraction, as threads fetch them: quads of the accumulators' type."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Protocol

from tilewright.analysis.contraction import TiledOperand
from tilewright.codegen.common import vectors
from tilewright.codegen.common.bindings import Bindings
from tilewright.codegen.common.points import Point
from tilewright.codegen.gpu.quads import Quad, either, transposed, zero_quad
from tilewright.loops.coordinates import Loop, subscript_of
from tilewright.mlir import arith, ir, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import ONE, Extent, shape_of
from tilewright.mlir.scalars import Scalar, integer
from tilewright.mlir.structured import Operand
from tilewright.patterns.views import view_of
from tilewright.targets.gpus import QUAD
from tilewright.weights.integer_formats import GROUP, IntegerFormat

Arrival = Callable[[], ir.Value]
"""Widens what was loaded. Other work can go before it, while the load is under way."""


class Source(Protocol):
    """An operand whose rows are M or N. Past the last row it reads garbage, and past K zeros."""

    @property
    def along_k(self) -> bool:
        """Whether a quad has four steps of K, and not four rows."""

    def fetch(self, row: Index, k: Index, is_inside: bool) -> Arrival:
        """Starts to load a quad. `is_inside` promises that it lies before the end of K."""


@dataclass(frozen=True)
class Elements:
    """A source for any tensor that a point can compute: a view, a window, or packed panels."""

    point: Point
    operand: Operand
    rows: Loop
    depth: Loop
    along_k: bool
    is_unsigned: bool = False

    @staticmethod
    def of(point: Point, operand: Operand, rows: Loop, depth: Loop) -> Elements:
        """Makes a source whose quads run along the axis that is contiguous in memory."""
        address = view_of(operand.value).address

        def is_dense(loop: Loop) -> bool:
            return bool(loop) and address.axes[operand.axes.index(loop[-1])].axes[-1][1] == ONE

        return Elements(point, operand, rows, depth, is_dense(depth) or not is_dense(rows))

    def fetch(self, row: Index, k: Index, is_inside: bool) -> Arrival:
        quad = self.quad(row, k)
        loaded = self.load(quad)

        def arrive() -> ir.Value:
            values = self._widened(loaded)
            if is_inside:
                return values
            if self.along_k:
                return quad.filled(values, 0)
            return either(k < self.point.length(self.depth), values, vectors.constant(0, values))

        return arrive

    @property
    def element(self) -> ir.Type:
        stored = tensors.element_type(self.operand.value)
        return ir.IntegerType.get_unsigned(stored.width) if self.is_unsigned else stored

    @property
    def step(self) -> int:
        return QUAD

    def steps(self, row: Index, k: Index, is_inside: bool) -> list[ir.Value]:
        """Loads a quad of rows for each of the `step` steps from `k`."""
        positions = [(row + at, k) if self.along_k else (row, k + at) for at in range(QUAD)]
        arrivals = [self.fetch(*each, is_inside) for each in positions]
        quads = [arrive() for arrive in arrivals]
        return transposed(quads) if self.along_k else quads

    def quad(self, row: Index, k: Index) -> Quad:
        positions = (self.rows, row), (self.depth, k)
        (fixed, index), (loop, start) = positions if self.along_k else reversed(positions)
        return Quad(self.point.at(fixed, index.min(self.point.length(fixed) - 1)), loop, start)

    def load(self, quad: Quad) -> ir.Value:
        return quad.gather(
            lambda x: x.evaluate(self.operand.value, subscript_of(self.operand.axes))
        )

    def _widened(self, loaded: ir.Value) -> ir.Value:
        if not isinstance(self.element, ir.IntegerType):
            return vectors.to_f32(loaded)
        extend = arith.extui if self.is_unsigned else arith.extsi
        return extend(vectors.like(loaded, integer(32)), loaded)


@dataclass(frozen=True)
class QuantizedSource:
    """A source of quantized weights, decoded to f32, so the other operand is not rounded."""

    words: Elements
    scales: Elements
    int_format: IntegerFormat
    depth: int
    along_k: bool = False

    @property
    def step(self) -> int:
        return self.int_format.per_word

    def fetch(self, row: Index, k: Index, is_inside: bool) -> Arrival:
        words, scales = self._load(row, k)

        def arrive() -> ir.Value:
            values = self._decoded(words, vectors.to_f32(scales), k % self.step)
            return either(is_inside or k < self.depth, values, zero_quad())

        return arrive

    def steps(self, row: Index, k: Index, is_inside: bool) -> list[ir.Value]:
        """Decodes a quad for each step of the word that starts at `k`. Padding decodes to zero."""
        return self.fetch_word(row, k, is_inside=True)()

    def fetch_word(self, row: Index, k: Index, is_inside: bool) -> Callable[[], list[ir.Value]]:
        """Starts to load what `steps` returns, for a word that may lie past the padding too."""
        words, scales = self._load(row, k)

        def arrive() -> list[ir.Value]:
            own = either(is_inside or k < self.depth, vectors.to_f32(scales), zero_quad())
            return [self._decoded(words, own, Index(at)) for at in range(self.step)]

        return arrive

    def _load(self, row: Index, k: Index) -> list[ir.Value]:
        parts = (self.words, self.step), (self.scales, GROUP)
        return [each.load(each.quad(row, k // steps)) for each, steps in parts]

    def _decoded(self, words: ir.Value, scales: ir.Value, position: Index) -> ir.Value:
        shift = Scalar.of_index(position * self.int_format.bits).to(integer(32)).value
        shifted = arith.shrui(words, vectors.splat(shift, QUAD))
        integers = arith.andi(shifted, vectors.constant(2 * self.int_format.zero - 1, words))
        signed = arith.subi(integers, vectors.constant(self.int_format.zero, words))
        return arith.mulf(arith.sitofp(scales.type, signed), scales)


def source_of(
    operand: TiledOperand, bindings: Bindings, batch: Index
) -> Elements | QuantizedSource:
    def elements(tensor: ir.Value, *groups: list[int]) -> Elements:
        sizes: dict[Hashable, Extent] = dict(enumerate(shape_of(tensor)))
        outer, rows, depth = map(tuple, [[], *groups][-3:])
        point = Point(bindings, sizes).at(outer, batch)
        return Elements.of(point, Operand(tensor, tuple(sizes)), rows, depth)

    def panels(tensor: ir.Value, first: int) -> Elements:
        """Reads a tensor `[batch, panel, K, row]`, whose panels are the axis `first`."""
        made = elements(tensor, list(range(first)), [first, first + 2], [first + 1])
        return replace(made, along_k=False)

    if quantized := operand.quantized:
        depth = operand.tiles.type.shape[-3]
        return QuantizedSource(
            panels(quantized.words, 1), panels(quantized.scales, 1), quantized.int_format, depth
        )
    if operand.source is not None:
        is_unsigned = operand.rounding is not None
        return replace(elements(operand.value, *operand.source.groups), is_unsigned=is_unsigned)
    *outer, panel, depth, row, step = range(operand.tiles.type.rank)
    if operand.tiles.type.shape[step] > 1:  # bytes, whose rows lie in runs along K
        return elements(operand.tiles, outer, [panel, row], [depth, step])
    return panels(operand.tiles, panel)
