"""A matrix whose rows are computed as they are read, such as keys from a paged cache in int8."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.codegen.common import vectors
from tilewright.codegen.common.layouts import Layout
from tilewright.codegen.common.matrix import L1, Matrix, Row, Run
from tilewright.codegen.common.points import Point
from tilewright.loops.coordinates import Loop, subscript_of
from tilewright.mlir import arith, ir, tensors
from tilewright.mlir.emit import Index, IndexLike
from tilewright.mlir.extents import ONE
from tilewright.mlir.structured import Operand
from tilewright.patterns.views import Dimension, argument_of, view_of
from tilewright.targets.table import CACHE_LINE


def matrix_of(point: Point, operand: Operand, rows: Loop, columns: Loop) -> Matrix:
    """Presents an operand as a matrix, which is read in place if in memory, else computed."""
    view, bindings = view_of(operand.value), point.bindings
    if not argument_of(view.base):
        return ComputedMatrix.at(point, operand, rows, columns)
    buffer = bindings.buffer(view.base)
    start = point.row(buffer, view.address, subscript_of(operand.axes)).base
    axes = [[operand.axes.index(each) for each in loop] for loop in (rows, columns)]
    layout = Layout.strided(view.address, axes)
    return Matrix(buffer, start, layout.rows, layout.columns, bindings.size)


@dataclass(frozen=True, kw_only=True)
class ComputedMatrix(Matrix):
    """A matrix without a buffer. Its rows are computed along the features, as vectors of f32."""

    point: Point
    operand: Operand
    keys: Loop
    features: Loop

    @staticmethod
    def at(point: Point, operand: Operand, keys: Loop, features: Loop) -> ComputedMatrix:
        """Presents the operand at the point as a matrix with a row for each key."""
        width = point.extent(features)
        rows, columns = Dimension(((point.extent(keys), width),)), Dimension(((width, ONE),))
        layout = None, Index(0), rows, columns, point.bindings.size
        return ComputedMatrix(*layout, point=point, operand=operand, keys=keys, features=features)

    @property
    def element(self) -> ir.Type:
        return ir.F32Type.get()

    def row(self, index: IndexLike, skip: int = 0) -> Row:
        """Returns a key's row. Past the end, where only a prefetch goes, the last row repeats."""
        assert self.columns.stride == ONE
        key = (Index(index) + skip).min(self.point.length(self.keys) - 1)
        point, sources = self.point.at(self.keys, key).hoisted(self.operand, self.features)
        layout = None, Index(0), self.columns, self.sizes
        return _ComputedRow(*layout, point=point, matrix=self, sources=sources)


@dataclass(frozen=True, kw_only=True)
class _ComputedRow(Row):
    point: Point
    matrix: ComputedMatrix
    sources: list[Row]
    """The rows in memory from which this one is computed."""

    def load(self, run: Run) -> ir.Value:
        whole = replace(run, start=run.start + run.skip, skip=0)
        values = self.point.at(self.matrix.features, whole).vector(self.matrix.operand)
        values = vectors.to_f32(values)
        if run.is_masked:
            return arith.select(run.mask(), values, vectors.constant(0, values))
        return values

    def prefetch(self, run: Run, lines: int = 0, level: int = L1) -> None:
        """Prefetches this row's sources only, since the address of a later row is not known."""
        start = (run.start + run.skip).static or 0
        for row in self.sources if not lines else []:
            if start * tensors.byte_width(row.buffer.type.element_type) % CACHE_LINE == 0:
                row.prefetch(run, level=level)
