"""A matrix in a buffer, and vector loads and stores that suit its strides."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tilewright.kernels import vectors
from tilewright.kernels.layouts import Dimension, Layout, Symbol
from tilewright.mlir import arith, emit, ir, memref, tensors, vector
from tilewright.mlir.emit import Index, IndexLike
from tilewright.mlir.structured import convert_float
from tilewright.targets.table import CACHE_LINE

L1, L2 = 3, 2
"""The caches that a prefetch can aim at, as LLVM counts locality."""


@dataclass(frozen=True)
class Run:
    """`width` neighbouring indices from `start + skip`, of which only `valid` may be touched."""

    start: Index
    width: int
    valid: Index | None = None
    """None is all of them."""
    skip: int = 0
    """A part of the start that is known now, and so can be a displacement in the instruction."""

    def mask(self) -> ir.Value:
        return vectors.first_lanes(
            Index(self.width) if self.valid is None else self.valid, self.width
        )


def runs(start: Index, length: Index, width: int, ragged: bool) -> Iterator[Run]:
    """Loops over whole runs; then, if the length may be `ragged`, over one that is masked."""
    rest = length % width if ragged else Index(0)
    whole = length - rest
    for offset in emit.loop(0, whole, width):
        yield Run(start + offset, width)
    for _ in emit.loop(0, rest, width):
        yield Run(start + whole, width, rest)


@dataclass(frozen=True)
class Matrix:
    buffer: ir.Value
    """A memref of rank 1."""
    base: Index
    rows: Dimension
    columns: Dimension
    sizes: Mapping[Symbol, Index]

    @staticmethod
    def of(buffer: ir.Value, layout: Layout, batch: Index, sizes: Mapping[Symbol, Index]) -> Matrix:
        base = _offset(layout.batch, batch, 0, sizes)
        return Matrix(buffer, base, layout.rows, layout.columns, sizes)

    @property
    def element(self) -> ir.Type:
        return self.buffer.type.element_type

    @property
    def line(self) -> int:
        """Elements in a cache line."""
        return CACHE_LINE // tensors.byte_width(self.element)

    @property
    def transposed(self) -> Matrix:
        return replace(self, rows=self.columns, columns=self.rows)

    def is_ragged(self, width: int) -> bool:
        """Whether the last run of columns may be short, with no padding behind it."""
        return not self.columns.is_tiled and self.columns.extent.factor % width != 0

    def row(self, index: IndexLike, skip: int = 0) -> Row:
        return Row(self, self.base + _offset(self.rows, Index(index), skip, self.sizes))


@dataclass(frozen=True)
class Row:
    """A row whose address is already computed."""

    matrix: Matrix
    base: Index

    def address(self, column: IndexLike, skip: int = 0) -> Index:
        return self.base + _offset(self.matrix.columns, Index(column), skip, self.matrix.sizes)

    def addresses(self, run: Run) -> ir.Value:
        """A vector with the address of each lane."""
        matrix = self.matrix

        def splat(index: Index) -> ir.Value:
            return vectors.splat(index.value, run.width)

        steps = vector.step(vectors.vector_of(run.width, ir.IndexType.get()))
        rest, total = arith.addi(splat(run.start + run.skip), steps), splat(self.base)
        for position, (size, stride) in reversed(list(enumerate(matrix.columns.axes))):
            coordinate = rest
            if position:
                divisor = splat(size.evaluate(matrix.sizes))
                coordinate, rest = arith.remui(rest, divisor), arith.divui(rest, divisor)
            total = arith.addi(total, arith.muli(coordinate, splat(stride.evaluate(matrix.sizes))))
        return total

    def scalar(self, column: IndexLike, skip: int = 0) -> ir.Value:
        return memref.load(self.matrix.buffer, [self.address(column, skip).value])

    def load(self, run: Run) -> ir.Value:
        """Lanes that are not valid hold zero."""
        buffer, columns = self.matrix.buffer, self.matrix.columns
        result = vectors.vector_of(run.width, self.matrix.element)
        zeros = vectors.zeros(run.width, self.matrix.element)
        if columns.is_constant:
            repeated = vectors.splat(self.scalar(0), run.width)
            return repeated if run.valid is None else arith.select(run.mask(), repeated, zeros)
        if not columns.is_contiguous(run.width):
            origin = [Index(0).value]
            return vector.gather(result, buffer, origin, self.addresses(run), run.mask(), zeros)
        address = [self.address(run.start, run.skip).value]
        if run.valid is None:
            return vector.load(result, buffer, address)
        return vector.maskedload(result, buffer, address, run.mask(), zeros)

    def load_f32(self, run: Run) -> ir.Value:
        return convert_float(self.load(run), ir.F32Type.get())

    def prefetch(self, run: Run, lines: int = 0, level: int = L1) -> None:
        """Asks for what lies `lines` cache lines past the run, which may lie outside the buffer."""
        address = self.address(run.start, run.skip) + lines * self.matrix.line
        memref.prefetch(self.matrix.buffer, [address.value], False, level, True)

    def store(self, run: Run, value: ir.Value) -> None:
        buffer, columns = self.matrix.buffer, self.matrix.columns
        if not columns.is_contiguous(run.width):
            vector.scatter(None, buffer, [Index(0).value], self.addresses(run), run.mask(), value)
            return
        address = [self.address(run.start, run.skip).value]
        if run.valid is None:
            vector.store(value, buffer, address)
        else:
            vector.maskedstore(buffer, address, run.mask(), value)


def _offset(dimension: Dimension, index: Index, skip: int, sizes: Mapping[Symbol, Index]) -> Index:
    """The offset of `index + skip`. With a skip, `index` must start a tile if there are tiles."""
    if skip and (dimension.is_tiled or len(dimension.axes) == 1):
        return _offset(dimension, index, 0, sizes) + _offset(dimension, Index(skip), 0, sizes)
    index, total = index + skip, Index(0)
    for position, (size, stride) in reversed(list(enumerate(dimension.axes))):
        coordinate = index
        if position:
            divisor = size.evaluate(sizes)
            coordinate, index = index % divisor, index // divisor
        total += coordinate * stride.evaluate(sizes)
    return total
