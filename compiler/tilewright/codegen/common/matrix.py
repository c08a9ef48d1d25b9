"""A matrix in a buffer, and vector loads and stores that suit its strides."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tilewright.codegen.common import vectors
from tilewright.codegen.common.layouts import Layout
from tilewright.mlir import arith, emit, ir, memref, tensors, vector
from tilewright.mlir.emit import Index, IndexLike
from tilewright.mlir.extents import ONE, Extent, Sizes, value_of
from tilewright.patterns.views import Dimension, offset
from tilewright.targets.table import CACHE_LINE

L1, L2 = 3, 2
"""The caches that a prefetch can aim at, as LLVM counts locality."""


@dataclass(frozen=True)
class Run:
    """The indices of one vector: `width` neighbours from `start + skip`."""

    start: Index
    width: int
    valid: Index | None = None
    """The number of lanes that exist, or None if all do. The others are masked."""
    skip: int = 0
    """The constant part of the start, which can be a displacement in the instruction."""
    guard: ir.Value | None = None
    """A mask that rules out more lanes."""

    @property
    def is_masked(self) -> bool:
        return self.valid is not None or self.guard is not None

    def mask(self) -> ir.Value:
        if self.guard is not None and self.valid is None:
            return self.guard
        count = Index(self.width) if self.valid is None else self.valid
        first = vectors.first_lanes(count, self.width)
        return first if self.guard is None else arith.andi(first, self.guard)

    def where(self, mask: ir.Value) -> Run:
        return replace(self, guard=mask if self.guard is None else arith.andi(self.guard, mask))


def runs(start: Index, length: Index, width: int, ragged: bool) -> Iterator[Run]:
    """Loops over whole vectors, and then over one masked vector if the length may be `ragged`."""
    rest = length % width if ragged else Index(0)
    whole = length - rest
    for at in emit.loop(0, whole, width):
        yield Run(start + at, width)
    for _ in emit.loop(0, rest, width):
        yield Run(start + whole, width, rest)


@dataclass(frozen=True)
class Matrix:
    buffer: ir.Value
    """A memref of rank 1."""
    base: Index
    rows: Dimension
    columns: Dimension
    sizes: Sizes = value_of
    """The function that gives the value of a dynamic size."""

    @staticmethod
    def of(buffer: ir.Value, layout: Layout, batch: Index, sizes: Sizes) -> Matrix:
        base = total(layout.offsets, sizes) + offset(layout.batch, batch, sizes)
        return Matrix(buffer, base, layout.rows, layout.columns, sizes)

    @staticmethod
    def dense(buffer: ir.Value, base: Index, rows: int, columns: int) -> Matrix:
        down, across = (Extent(rows), Extent(columns)), (Extent(columns), ONE)
        return Matrix(buffer, base, Dimension((down,)), Dimension((across,)))

    @property
    def element(self) -> ir.Type:
        return self.buffer.type.element_type

    @property
    def line(self) -> int:
        """The number of elements in a cache line."""
        return CACHE_LINE // tensors.byte_width(self.element)

    @property
    def transposed(self) -> Matrix:
        return replace(self, rows=self.columns, columns=self.rows)

    def is_ragged(self, width: int) -> bool:
        """Tells whether the last run may be short. Tiles are padded, and `factor` is a divisor."""
        return not self.columns.is_tiled and self.columns.extent.factor % width != 0

    def row(self, index: IndexLike, skip: int = 0) -> Row:
        base = self.base + offset(self.rows, Index(index), self.sizes, skip)
        return Row(self.buffer, base, self.columns, self.sizes)

    def corner(self, row: IndexLike, column: IndexLike) -> Matrix:
        """Returns the submatrix that starts at this row and column."""
        return replace(self, base=self.row(row).address(column))


@dataclass(frozen=True)
class Row:
    """A row whose address is already computed."""

    buffer: ir.Value
    base: Index
    columns: Dimension
    sizes: Sizes
    scattered: ir.Value | None = None
    """The i32 offsets of the lanes, in a gather or a scatter whose indices come from data."""

    @property
    def is_constant(self) -> bool:
        """Whether all the columns are one element, as in a broadcast."""
        return self.columns.is_constant and self.scattered is None

    def is_contiguous(self, width: int) -> bool:
        return self.columns.is_contiguous(width) and self.scattered is None

    def address(self, column: IndexLike, skip: int = 0) -> Index:
        return self.base + offset(self.columns, Index(column), self.sizes, skip)

    def addresses(self, run: Run) -> ir.Value:
        """Returns a vector of i32 with the address of each lane."""
        base, offsets = self.apart(run)
        return arith.addi(vectors.splat(vectors.as_words(base.value), run.width), offsets)

    def scalar(self, column: IndexLike, skip: int = 0) -> ir.Value:
        return memref.load(self.buffer, [self.address(column, skip).value])

    def load(self, run: Run) -> ir.Value:
        """Loads a vector, by a gather if need be. Masked lanes hold zero."""
        element = self.buffer.type.element_type
        result, zeros = vectors.vector_of(run.width, element), vectors.zeros(run.width, element)
        if self.is_constant:
            repeated = vectors.splat(self.scalar(0), run.width)
            return arith.select(run.mask(), repeated, zeros) if run.is_masked else repeated
        if not self.is_contiguous(run.width):
            base, offsets = self.apart(run)
            return vector.gather(result, self.buffer, [base.value], offsets, run.mask(), zeros)
        address = [self.address(run.start, run.skip).value]
        if run.is_masked:
            return vector.maskedload(result, self.buffer, address, run.mask(), zeros)
        return vector.load(result, self.buffer, address)

    def load_f32(self, run: Run) -> ir.Value:
        return vectors.to_f32(self.load(run))

    def prefetch(self, run: Run, lines: int = 0, level: int = L1) -> None:
        """Prefetches `lines` cache lines past the run, which may lie outside the buffer."""
        line = CACHE_LINE // tensors.byte_width(self.buffer.type.element_type)
        address = self.address(run.start, run.skip) + lines * line
        memref.prefetch(self.buffer, [address.value], False, level, True)

    def prefetch_whole(self, run: Run, level: int = L1) -> None:
        """Prefetches as many cache lines as a contiguous run fills."""
        size = run.width * tensors.byte_width(self.buffer.type.element_type)
        for line in range(-(-size // CACHE_LINE)):
            self.prefetch(run, line, level)

    def claim(self, run: Run) -> None:
        """Prefetches for a store, which also takes the line from other cores that have read it."""
        address = self.address(run.start, run.skip)
        memref.prefetch(self.buffer, [address.value], True, L1, True)

    def store(self, run: Run, value: ir.Value) -> None:
        if not self.is_contiguous(run.width):
            base, offsets = self.apart(run)
            vector.scatter(None, self.buffer, [base.value], offsets, run.mask(), value)
            return
        address = [self.address(run.start, run.skip).value]
        if run.is_masked:
            vector.maskedstore(self.buffer, address, run.mask(), value)
        else:
            vector.store(value, self.buffer, address)

    def apart(self, run: Run) -> tuple[Index, ir.Value]:
        """Splits a run's addresses into a base and lane offsets, which are fixed if strided."""
        if self.columns.stride is None:
            return self.base, self._offsets(run)
        return self.address(run.start, run.skip), self._offsets(Run(Index(0), run.width))

    def _offsets(self, run: Run) -> ir.Value:
        first = vectors.splat(vectors.as_words((run.start + run.skip).value), run.width)
        indices = arith.addi(first, vectors.steps(run.width))
        own = _lane_offsets(self.columns, indices, self.sizes)
        return own if self.scattered is None else arith.addi(own, self.scattered)


def total(extents: Iterable[Extent], sizes: Sizes) -> Index:
    return sum((each.evaluate(sizes) for each in extents), Index(0))


def _lane_offsets(dimension: Dimension, indices: ir.Value, sizes: Sizes) -> ir.Value:
    """Computes `offset` for each lane of a vector of i32 indices."""

    def splat(extent: Extent) -> ir.Value:
        return vectors.splat(vectors.as_words(extent.evaluate(sizes).value), indices.type.shape[0])

    rest, result = indices, splat(Extent(0))
    for position, (size, stride) in reversed(list(enumerate(dimension.axes))):
        coordinate = rest
        if position:
            rest = vectors.divide(coordinate, size.evaluate(sizes))
            coordinate = arith.subi(coordinate, arith.muli(rest, splat(size)))
        result = arith.addi(result, arith.muli(coordinate, splat(stride)))
    return result
