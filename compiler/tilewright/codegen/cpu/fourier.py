"""The kernel for Fourier transforms. It takes a line in each lane, and keeps them in the scratch.

    for each vector of lines:
        compute the source into the scratch, and transpose it if it runs along the lines
        for each factor of the length: do its butterflies in place, with their twiddle factors
        store the result, transposed again if need be

The stages decimate in frequency. The last writes to a second area, in the frequencies' order.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from tilewright.codegen.common import partition, vectors
from tilewright.codegen.common.bindings import Bindings, allocate_scratch
from tilewright.codegen.common.matrix import Run, runs
from tilewright.codegen.common.points import Point
from tilewright.codegen.cpu.butterflies import Complex, butterfly
from tilewright.codegen.cpu.nests import NestEmitter
from tilewright.loops.accesses import is_interleaved, lane_stride
from tilewright.loops.coordinates import Coordinate, Loop, subscript_of
from tilewright.loops.expressions import Load, Node, everything, postorder
from tilewright.loops.nests import Level
from tilewright.mlir import emit, ir, ops, tensors, vector
from tilewright.mlir.emit import Index, IndexLike
from tilewright.mlir.extents import ONE, Extent, product, shape_of
from tilewright.patterns.fourier import Fourier, as_fourier, radices
from tilewright.patterns.views import Strides
from tilewright.targets import Cpu

_LINES, _ALONG = ("lines",), ("along",)
# An element of a transform takes about as long as elementwise work on this many.
_COST = 8
# The lanes of the narrowest vectors that `vectors.transpose` takes.
_LEAST_LANES = 4


@dataclass(frozen=True)
class _Area:
    """A part of the scratch with a vector of complex numbers for each index along a line."""

    scratch: ir.Value
    base: Index
    width: int
    period: int
    """The indices between gaps, which put a butterfly's operands in different cache sets."""

    def at(self, index: IndexLike) -> Index:
        """Returns the offset, in vectors, of the complex number at this index."""
        return (Index(index) + Index(index) // self.period) * 2

    def load(self, at: Index) -> Complex:
        of = vectors.vector_of(self.width, self.scratch.type.element_type)
        return Complex(
            *(vector.load(of, self.scratch, self._address(at + part)) for part in (0, 1))
        )

    def store(self, at: Index, number: Complex) -> None:
        for part, values in enumerate(number.parts):
            vector.store(values, self.scratch, self._address(at + part))

    def transpose(self, length: int) -> None:
        """Transposes each square block of lanes and indices, in place."""
        of = vectors.vector_of(self.width, self.scratch.type.element_type)
        for first in emit.loop(0, length, self.width):
            for part in emit.loop(0, 2):
                start = self.at(first) + part
                rows = [self._address(start + 2 * row) for row in range(self.width)]
                columns = vectors.transpose([vector.load(of, self.scratch, each) for each in rows])
                for values, address in zip(columns, rows, strict=True):
                    vector.store(values, self.scratch, address)

    def _address(self, at: Index) -> list[ir.Value]:
        return [(self.base + at * self.width).value]


@dataclass(frozen=True)
class FourierKernel:
    op: Fourier
    width: int

    @staticmethod
    def read(function: ir.Operation, cpu: Cpu, _position: int) -> FourierKernel:
        (op,) = filter(None, map(as_fourier, ops.statements(function)))
        width = cpu.vectors.lanes * 4 // tensors.byte_width(tensors.element_type(op.source))
        return FourierKernel(op, max(_LEAST_LANES, width))

    @property
    def workload(self) -> list[Extent]:
        _, *outer, lines, _ = shape_of(self.op.source)
        return [product(outer), lines]

    def count_workgroups(self, workload: Sequence[Index], workers: Index) -> list[Index]:
        return partition.count_lines(workload, self.width, Index(self.op.length * _COST), workers)

    def describe(self) -> list[str]:
        stages = " x ".join(map(str, radices(self.op.length)))
        return [f"{product(self.workload)} lines of {stages}, {self.width} at a time"]

    def emit(self, bindings: Bindings) -> None:
        length, width, shape = self.op.length, self.width, shape_of(self.op.source)[1:]
        origin = Point(bindings, dict(zip(self._axes, shape, strict=True)))
        stride = length // radices(length)[0]
        size = 2 * width * (length + 2 * width)
        scratch, base = allocate_scratch(2 * size, tensors.element_type(self.op.source))
        first = _Area(scratch, base, width, stride if stride % width == 0 else length + width)
        second = _Area(scratch, base + size, width, length + width)
        sizes = [origin.length(self._outer), origin.length(_LINES)]
        is_ragged = shape[-2].factor % width != 0
        for outer, lines in partition.current_lines(sizes, width):
            point = origin.at(self._outer, outer)
            for start in emit.loop(lines.start, lines.end, width):
                run = Run(start, width, (lines.end - start).min(width) if is_ragged else None)
                self._fill(point, run, first)
                self._transform(point, first, second)
                self._drain(point, run, second)

    @property
    def _outer(self) -> Loop:
        return tuple(range(self.op.source.type.rank - 3))

    @property
    def _axes(self) -> tuple[Hashable, ...]:
        return *self._outer, *_LINES, *_ALONG

    def _fill(self, point: Point, run: Run, area: _Area) -> None:
        index = subscript_of(self._axes)
        parts = [point.reader.element(self.op.source, (Coordinate.at(x), *index)) for x in (0, 1)]
        level, is_along = Level(steps=tuple(postorder(parts))), self._is_along(point, parts)
        types = [vectors.vector_of(self.width, each.type) for each in parts]
        if is_along and run.valid:
            # Stale bits in the unused lanes could be subnormal numbers, which are slow.
            zero = vectors.zeros(self.width, parts[0].type)
            for at in emit.loop(0, emit.select(run.valid < self.width, self._padded, 0)):
                area.store(area.at(at), Complex(zero, zero))
        for here, at in self._visit(point, run, area, is_along):
            values = NestEmitter(self.width).specialized(
                here, level, lambda x: [*map(x.spread, x.values(parts))], types
            )
            area.store(at, Complex(*values))
        if is_along:
            area.transpose(self.op.length)

    def _drain(self, point: Point, run: Run, area: _Area) -> None:
        result, is_along = self.op.op.result, not self.op.is_transposed
        axes = self._axes if is_along else (*self._outer, *_ALONG, *_LINES)
        buffer, strides = point.bindings.buffer(result), Strides.dense(shape_of(result))
        if is_along:
            area.transpose(self.op.length)
        for here, at in self._visit(point, run, area, is_along):
            assert here.run is not None
            for part, values in enumerate(area.load(at).parts):
                here.row(buffer, strides, (Coordinate.at(part), *subscript_of(axes))).store(
                    here.run, values
                )

    @property
    def _padded(self) -> int:
        return math.ceil(self.op.length / self.width) * self.width

    def _visit(
        self, point: Point, run: Run, area: _Area, is_along: bool
    ) -> Iterator[tuple[Point, Index]]:
        """Loops over the vectors of some lines, each with its offset in an area.

        Vectors that run along a line form square blocks, which have a row for each line.
        """
        length = self.op.length
        if not is_along:
            for index in emit.loop(0, length):
                yield point.at(_ALONG, index).at(_LINES, run), area.at(index)
            return
        for lane in emit.loop(0, run.valid or self.width):
            for part in runs(Index(0), Index(length), self.width, length % self.width != 0):
                here = point.at(_LINES, run.start + lane).at(_ALONG, part)
                yield here, area.at(part.start) + lane * 2

    def _is_along(self, point: Point, parts: Sequence[Node]) -> bool:
        """Tells whether vectors along a line need fewer gathers than vectors across the lines."""
        addresses = [each.address for each in everything(parts) if isinstance(each, Load)]

        def gathers(loop: Loop) -> int:
            strides = (lane_stride(each, loop, point.sizes) for each in addresses)
            return sum(each not in (0, 1) and not is_interleaved(each) for each in strides)

        return gathers(_ALONG) < gathers(_LINES) or point.extent(_LINES) == ONE

    def _transform(self, point: Point, area: _Area, target: _Area) -> None:
        length = self.op.length
        *factors, last = radices(length)
        span = length
        for radix in factors:
            stride = span // radix
            # Only the first stage reaches across the gaps.
            step = area.at(stride) if span == length else Index(2 * stride)
            for index in emit.loop(0, stride):
                twiddles = [
                    self._root(point, index * (k * length // span)) for k in range(1, radix)
                ]
                for block in emit.loop(0, length, span):
                    first = area.at(block) + index * 2
                    operands = [first + step * k for k in range(radix)]
                    head, *rest = butterfly(list(map(area.load, operands)))
                    results = [head, *map(Complex.__mul__, rest, twiddles)]
                    for at, each in zip(operands, results, strict=True):
                        area.store(at, each)
            span = stride
        for block, frequency in _blocks(factors, length, Index(0), Index(0), 1):
            first = area.at(block)
            for k, each in enumerate(butterfly([area.load(first + 2 * k) for k in range(last)])):
                target.store((frequency + k * length // last) * 2, each)

    def _root(self, point: Point, power: Index) -> Complex:
        here, index = point.at(_ALONG, power), Coordinate.of(_ALONG[0])
        parts = (here.evaluate(self.op.roots, (index, Coordinate.at(part))) for part in (0, 1))
        return Complex(*(vectors.splat(each, self.width) for each in parts))


def _blocks(
    factors: Sequence[int], span: int, start: Index, frequency: Index, step: int
) -> Iterator[tuple[Index, Index]]:
    """Loops over the blocks that the stages leave, each with its first index and frequency."""
    if not factors:
        yield start, frequency
        return
    radix, *rest = factors
    for digit in emit.loop(0, radix):
        first, lowest = start + digit * (span // radix), frequency + digit * step
        yield from _blocks(rest, span // radix, first, lowest, step * radix)
