"""Reads a dispatch function as the problem that its kernel must solve."""

from dataclasses import dataclass

from tilewright.dispatch.epilogue import scalar_inputs
from tilewright.kernels.layouts import (
    Extent,
    Layout,
    Symbol,
    product,
    row_major_strides,
    shape_of,
)
from tilewright.mlir import ir, ops, tensors
from tilewright.mlir.structured import Axes, as_elementwise
from tilewright.tiling.product import TiledOperand, TiledProduct, read_product, scheduled_ops


@dataclass(frozen=True)
class Group:
    """An operand's rows are its share of M or N, and its columns are K."""

    function: ir.Operation
    product: TiledProduct
    lhs: Layout
    rhs: Layout
    shape: list[Extent]
    """Of the sums, and so of every result."""

    @property
    def arguments(self) -> list[ir.BlockArgument]:
        return list(ops.body(self.function).arguments)

    @property
    def results(self) -> list[ir.Value]:
        return list(ops.terminator(ops.body(self.function)).operands)

    @property
    def epilogue(self) -> list[ir.Operation]:
        own = self.product.operations
        body = ops.operations(ops.body(self.function))
        return [op for op in body if op not in own and as_elementwise(op)]

    @property
    def tensor_arguments(self) -> list[ir.BlockArgument]:
        return [each for each in self.arguments if isinstance(each.type, ir.ShapedType)]

    @property
    def scalar_arguments(self) -> list[ir.BlockArgument]:
        """Those that the epilogue reads. The others only size the function's own tensors."""
        read = {value for op in self.epilogue for value in scalar_inputs(op)}
        return [each for each in self.arguments if each in read]

    @property
    def symbols(self) -> list[Symbol]:
        operands = (self.product.lhs.value, self.product.rhs.value)
        return sorted({s for each in operands for size in shape_of(each) for s in size.symbols})

    @property
    def sizes(self) -> tuple[Extent, Extent, Extent]:
        """Batch, M and N."""
        result = self.result_layout()
        return result.batch.extent, result.rows.extent, result.columns.extent

    @property
    def depth(self) -> Extent:
        return self.lhs.columns.extent

    def result_layout(self, axes: Axes | None = None) -> Layout:
        """Of a result, or of a dense tensor that has only the given axes of the result."""
        strides = row_major_strides(self.shape, axes)
        return Layout.strided(self.shape, strides, self.product.sums.groups)


def read_group(function: ir.Operation) -> Group:
    (mmt4d,) = scheduled_ops(function)
    tiled = read_product(mmt4d)
    # A dynamic axis of the result has the size of an axis of an operand that is not packed.
    shape = [Extent(size or 0) for size in tensors.static_shape(tiled.sums.value)]
    *batch, rows, columns = tiled.sums.groups
    for operand, free in ((tiled.rhs, columns), (tiled.lhs, rows)):
        if operand.source is not None:
            sizes = shape_of(operand.value)
            for own, axes in zip(operand.source.groups, [*batch, free], strict=False):
                for source_axis, axis in zip(own, axes, strict=True):
                    shape[axis] = sizes[source_axis]
    return Group(function, tiled, _layout(tiled.lhs), _layout(tiled.rhs), shape)


def _layout(operand: TiledOperand) -> Layout:
    shape = shape_of(operand.value)
    if operand.source is not None:
        return Layout.strided(shape, row_major_strides(shape), operand.source.groups)
    *batch, count, depth, width, _ = shape
    return Layout.panels(count, depth, width.factor, product(batch))
