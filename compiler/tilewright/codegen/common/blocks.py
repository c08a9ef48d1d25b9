"""The parts of matrices that the loop nest hands to its inner levels."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.codegen.common.matrix import Matrix, Row
from tilewright.mlir.emit import Index
from tilewright.weights.integer_formats import IntegerFormat


@dataclass(frozen=True)
class Span:
    start: Index
    length: Index

    @property
    def end(self) -> Index:
        return self.start + self.length

    def part(self, offset: Index, length: Index) -> Span:
        return Span(self.start + offset, length)

    def within(self, inner: Span) -> Span:
        return self.part(inner.start, inner.length)


@dataclass(frozen=True)
class Block:
    """A rectangular part of an operand: some of its rows, and a range of K."""

    matrix: Matrix
    rows: Span
    depth: Span
    quantized: tuple[IntegerFormat, Matrix] | None = None
    """The format and the scales, if the matrix holds words of quantized values."""

    def part(self, offset: Index, length: Index) -> Block:
        return replace(self, rows=self.rows.part(offset, length))

    def within(self, rows: Span) -> Block:
        return self.part(rows.start, rows.length)

    def readers(self, offset: Index, count: int) -> list[Row]:
        """Returns `count` rows from `offset`, a multiple of it. The last repeats past the end."""
        first = self.rows.start + offset
        if not self.matrix.transposed.is_ragged(count):
            return [self.matrix.row(first, skip) for skip in range(count)]
        return [self.matrix.row((first + skip).min(self.rows.end - 1)) for skip in range(count)]
