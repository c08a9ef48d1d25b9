"""Finishes a tile: applies the group's elementwise ops to its sums and stores the results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.kernels import vectors
from tilewright.kernels.blocks import Span
from tilewright.kernels.executable import Bindings
from tilewright.kernels.group import Group
from tilewright.kernels.matrix import Matrix, Row, Run, runs
from tilewright.mlir import arith, attributes, emit, ir, ops, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.structured import Axes, Structured, as_elementwise


def fetch_results(
    group: Group, bindings: Bindings, batch: Index, rows: Span, columns: Span
) -> None:
    """Brings in the lines that a tile will write, while its sums are still being computed."""
    for buffer in bindings.results:
        result = Matrix.of(buffer, group.result_layout(), batch, bindings.sizes)
        if result.columns.is_contiguous(result.line):
            for row in emit.loop(rows.start, rows.end):
                for column in emit.loop(columns.start, columns.end, result.line):
                    result.row(row).prefetch(Run(column, 1))


def finish_tile(
    group: Group,
    bindings: Bindings,
    batch: Index,
    sums: Matrix,
    rows: Span,
    columns: Span,
    lanes: int,
) -> None:
    """The loops stay rolled, so an epilogue's code does not grow with the tile."""
    layout = group.result_layout()
    results = [Matrix.of(buffer, layout, batch, bindings.sizes) for buffer in bindings.results]
    axes = tuple(range(len(group.shape)))
    for row in emit.loop(0, rows.length):
        for run in runs(columns.start, columns.length, lanes, results[0].is_ragged(lanes)):
            total = sums.row(row).load(Run(run.start - columns.start, lanes))
            point = _Point(group, bindings, batch, rows.start + row, run, total)
            for value, result in zip(group.results, results, strict=True):
                result.row(point.row).store(run, _widen_bool(point.evaluate(value, axes)))


@dataclass
class _Point:
    """One vector of the result. It computes any tensor of the group there, on demand."""

    group: Group
    bindings: Bindings
    batch: Index
    row: Index
    run: Run
    total: ir.Value

    def __post_init__(self) -> None:
        self._known: dict[tuple[ir.Value, Axes], ir.Value] = {}

    def evaluate(self, value: ir.Value, axes: Axes = ()) -> ir.Value:
        """`axes` says which axis of the result each axis of `value` follows."""
        if axes:
            shape = tensors.static_shape(value)
            axes = tuple(
                None if size == 1 else axis for axis, size in zip(axes, shape, strict=True)
            )
        if (value, axes) not in self._known:
            self._known[value, axes] = self._compute(value, axes)
        return self._known[value, axes]

    def _compute(self, value: ir.Value, axes: Axes) -> ir.Value:
        producer = ops.producer(value)
        if value == self.group.product.sums.value:
            return self.total
        if elementwise := as_elementwise(producer):
            return self._vectorize(elementwise, axes)
        if producer is not None:
            return self._constant(producer)
        if value in self.bindings.scalars:
            return vectors.splat(self.bindings.scalars[value], self.run.width)
        loaded = self._row_of(self.bindings.tensors[value], axes).load(self.run)
        element = tensors.element_type(value)
        if tensors.element_type(loaded) == element:
            return loaded
        return arith.trunci(vectors.vector_of(self.run.width, element), loaded)

    def _vectorize(self, op: Structured, axes: Axes) -> ir.Value:
        local = {
            argument: self.evaluate(operand.value, op.input_axes(position, axes))
            for position, (operand, argument) in enumerate(
                zip(op.inputs, op.body.arguments, strict=False)
            )
        }

        def operand(value: ir.Value) -> ir.Value:
            return local[value] if value in local else self.evaluate(value)

        for inner in ops.operations(op.body)[:-1]:
            if inner.name == "linalg.index":
                axis = axes[op.init.axes.index(attributes.get(inner, "dim"))]
                results = [self._row_of(None, (axis,)).addresses(self.run)]
            elif inner.name == "arith.constant":
                results = [self._constant(inner)]
            else:
                results = self._on_vectors(inner, [operand(each) for each in inner.operands])
            local.update(zip(inner.results, results, strict=True))
        return operand(op.yielded)

    def _on_vectors(self, op: ir.Operation, operands: Sequence[ir.Value]) -> list[ir.Value]:
        types = [vectors.vector_of(self.run.width, result.type) for result in op.results]
        settings: Mapping[str, ir.Attribute] = {name: op.attributes[name] for name in op.attributes}
        return list(
            ir.Operation.create(op.name, types, operands, settings, loc=op.location).results
        )

    def _constant(self, op: ir.Operation) -> ir.Value:
        value = op.attributes["value"]
        if isinstance(value, ir.DenseElementsAttr):
            value = value.get_splat_value()
        return vectors.splat(arith.ConstantOp(value.type, value).result, self.run.width)

    def _row_of(self, buffer: ir.Value | None, axes: Axes) -> Row:
        layout = self.group.result_layout(axes)
        return Matrix.of(buffer, layout, self.batch, self.bindings.sizes).row(self.row)


def _widen_bool(value: ir.Value) -> ir.Value:
    """In memory, an i1 takes a byte."""
    if tensors.element_type(value) != ir.IntegerType.get_signless(1):
        return value
    return arith.extui(
        vectors.vector_of(value.type.shape[0], ir.IntegerType.get_signless(8)), value
    )
