"""Linalg operations seen by their structure, whatever their name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.mlir import arith, ir, linalg, ops, tensors
from tilewright.mlir.emit import Index

Axes = tuple[int | None, ...]
"""The loop that indexes each axis of an operand. None is an axis of size 1 that no loop moves."""


@dataclass(frozen=True)
class Operand:
    value: ir.Value
    axes: Axes

    @property
    def loops(self) -> list[int]:
        return [loop for loop in self.axes if loop is not None]

    def size(self, loop: int) -> Index:
        return tensors.size(self.value, self.axes.index(loop))

    def static_size(self, loop: int) -> int | None:
        return tensors.static_shape(self.value)[self.axes.index(loop)]


@dataclass(frozen=True)
class Structured:
    """A linalg operation with one tensor result, each of whose axes follows at most one loop."""

    op: ir.Operation
    inputs: list[Operand]
    init: Operand
    loop_count: int

    @property
    def body(self) -> ir.Block:
        return ops.body(self.op)

    @property
    def yielded(self) -> ir.Value:
        return ops.terminator(self.body).operands[0]

    @property
    def is_elementwise(self) -> bool:
        """Whether it writes each element of its result once, without reading the old one."""
        old = list(self.body.arguments)[len(self.inputs) :]
        return len(self.init.loops) == self.loop_count and not any(map(ops.users, old))

    def moved_input(self, *through: str) -> int | None:
        """The input whose elements the body yields, as they are or after one of `through`."""
        conversion = ops.producer(self.yielded, *through) if through else None
        element = self.yielded if conversion is None else conversion.operands[0]
        inputs = list(self.body.arguments)[: len(self.inputs)]
        return inputs.index(element) if element in inputs else None

    def input_axes(self, position: int, result_axes: Axes) -> Axes:
        """How an input is indexed when the result of this elementwise op is by `result_axes`."""
        renamed = dict(zip(self.init.axes, result_axes, strict=True))
        return tuple(None if loop is None else renamed[loop] for loop in self.inputs[position].axes)


def as_structured(op: ir.Operation | None) -> Structured | None:
    if op is None or not op.name.startswith("linalg.") or len(op.results) != 1:
        return None
    maps = linalg.get_indexing_maps(op)
    if maps is None:
        return None
    operands = []
    for value, attribute in zip(op.operands, maps, strict=True):
        axes = _axes(attribute.value, value)
        if axes is None:
            return None
        operands.append(Operand(value, axes))
    return Structured(op, operands[:-1], operands[-1], maps[0].value.n_dims)


def as_elementwise(op: ir.Operation | None) -> Structured | None:
    structured = as_structured(op)
    return structured if structured and structured.is_elementwise else None


def _axes(indexing: ir.AffineMap, value: ir.Value) -> Axes | None:
    axes: list[int | None] = []
    for axis, expression in enumerate(indexing.results):
        if isinstance(expression, ir.AffineDimExpr) and expression.position not in axes:
            axes.append(expression.position)
        elif isinstance(expression, ir.AffineConstantExpr) and value.type.shape[axis] == 1:
            axes.append(None)
        else:
            return None
    return tuple(axes)


def generic(inputs: Sequence[Operand], init: Operand, compute: Callable[..., ir.Value]) -> ir.Value:
    """Builds a `linalg.generic`. Loops that `init` lacks are reductions, and come last."""
    operands = [*inputs, init]
    loops = list(dict.fromkeys(loop for operand in [init, *inputs] for loop in operand.loops))

    def expression(loop: int | None) -> ir.AffineExpr:
        if loop is None:
            return ir.AffineConstantExpr.get(0)
        return ir.AffineDimExpr.get(loops.index(loop))

    indexed = [(each.value, list(map(expression, each.axes))) for each in operands]
    return windowed(indexed, len(loops), compute)


def windowed(
    operands: Sequence[tuple[ir.Value, Sequence[ir.AffineExpr]]],
    loop_count: int,
    compute: Callable[..., ir.Value],
) -> ir.Value:
    """Builds a `linalg.generic` with any indexing. The last operand is the result's."""
    *inputs, init = (value for value, _ in operands)
    kinds = linalg.IteratorType
    op = linalg.GenericOp(
        [init.type],
        inputs,
        [init],
        [ir.AffineMap.get(loop_count, 0, list(indexing)) for _, indexing in operands],
        [
            kinds.parallel if ir.AffineDimExpr.get(loop) in operands[-1][1] else kinds.reduction
            for loop in range(loop_count)
        ],
    )
    block = op.regions[0].blocks.append(*map(tensors.element_type, [*inputs, init]))
    with ir.InsertionPoint(block):
        linalg.YieldOp([compute(*block.arguments)])
    return op.results[0]


def convert_float(value: ir.Value, element: ir.Type) -> ir.Value:
    """Widens or rounds a scalar or a vector."""
    source = tensors.element_type(value)
    if source == element:
        return value
    result = element
    if isinstance(value.type, ir.VectorType):
        result = ir.VectorType.get(value.type.shape, element)
    return (arith.extf if source.width < element.width else arith.truncf)(result, value)
