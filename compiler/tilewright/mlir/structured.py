"""A view of linalg operations by their indexing maps and bodies, whatever their names."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilewright.mlir import arith, attributes, ir, linalg, ops, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.memo import query, remembered

Axes = tuple[Any, ...]
"""The loop that indexes each axis of an operand, or None for a unit axis with no loop."""

Terms = list[dict[int, int]]
"""An indexing map as sums: for each axis of an operand, the coefficient of each loop."""


@dataclass(frozen=True)
class Operand:
    value: ir.Value
    axes: Axes

    @property
    def loops(self) -> list[int]:
        return [loop for loop in self.axes if loop is not None]

    @property
    def moving(self) -> list[int]:
        """The loops that index an axis whose size may differ from 1, outermost first."""
        if not self.axes:
            return []
        sizes = zip(self.axes, self.value.type.shape, strict=True)
        return [loop for loop, size in sizes if loop is not None and size != 1]

    def covers(self, other: "Operand") -> bool:
        """Tells whether every loop that `other` moves along moves this operand too."""
        return set(self.moving) >= set(other.moving)

    def size(self, loop: int) -> Index:
        return tensors.size(self.value, self.axes.index(loop))

    def static_size(self, loop: int) -> int | None:
        return tensors.static_shape(self.value)[self.axes.index(loop)]


@dataclass(frozen=True)
class Structured:
    """A linalg operation with one result, in which each operand axis follows at most one loop."""

    op: ir.Operation
    inputs: list[Operand]
    init: Operand
    loop_count: int

    @cached_property
    def body(self) -> ir.Block:
        return ops.body(self.op)

    @property
    def yielded(self) -> ir.Value:
        return ops.terminator(self.body).operands[0]

    @cached_property
    def is_elementwise(self) -> bool:
        """Whether the operation writes each result element once, without reading `init`."""
        old = list(self.body.arguments)[len(self.inputs) :]
        return len(self.init.loops) == self.loop_count and not any(map(ops.users, old))

    @property
    def reduced(self) -> list[int]:
        """The reduction loops, in the order in which they first appear in the inputs."""
        held = dict.fromkeys(loop for each in self.inputs for loop in each.loops)
        return [loop for loop in held if loop not in self.init.axes]

    def holder(self, loop: int) -> Operand:
        return next(each for each in [self.init, *self.inputs] if loop in each.axes)

    def source(self, scalar: ir.Value) -> Operand | None:
        """Returns the input whose block argument `scalar` is, or None for any other value."""
        arguments = list(self.body.arguments)[: len(self.inputs)]
        return self.inputs[arguments.index(scalar)] if scalar in arguments else None

    def only_op(self, *names: str) -> ir.Operation | None:
        """Returns the body's only operation besides constants, if it has one of `names`."""
        work = [op for op in ops.operations(self.body)[:-1] if op.name != "arith.constant"]
        last = ops.producer(self.yielded, *names)
        return last if last is not None and work == [last] else None

    def moved_input(self, *through: str) -> int | None:
        """Returns the position of the input that the body yields, as is or via one of `through`."""
        conversion = ops.producer(self.yielded, *through) if through else None
        element = self.yielded if conversion is None else conversion.operands[0]
        inputs = list(self.body.arguments)[: len(self.inputs)]
        return inputs.index(element) if element in inputs else None

    def input_axes(self, position: int, result_axes: Axes) -> Axes:
        """Returns an input's axes if this elementwise op's result were indexed by `result_axes`."""
        renamed = dict(zip(self.init.axes, result_axes, strict=True))
        return tuple(None if loop is None else renamed[loop] for loop in self.inputs[position].axes)


@query
def as_structured(op: ir.Operation | None) -> Structured | None:
    if op is None or not op.name.startswith("linalg.") or len(op.results) != 1:
        return None
    maps = linalg.get_indexing_maps(op)
    if maps is None:
        return None
    operands = []
    for value, attribute in zip(op.operands, maps, strict=True):
        axes = _axes(attribute, value.type)
        if axes is None:
            return None
        operands.append(Operand(value, axes))
    return Structured(op, operands[:-1], operands[-1], maps[0].value.n_dims)


def as_elementwise(op: ir.Operation | None) -> Structured | None:
    structured = as_structured(op)
    return structured if structured and structured.is_elementwise else None


@query
def as_copy(op: ir.Operation | None) -> tuple[ir.Value, Terms] | None:
    """Matches a pure copy. Returns the source, and its index in terms of the result's axes."""
    if op is None or len(op.operands) != 2 or len(op.results) != 1:
        return None
    if not op.name.startswith("linalg.") or (maps := linalg.get_indexing_maps(op)) is None:
        return None
    source, body = op.operands[0], ops.body(op)
    if ops.terminator(body).operands[0] != body.arguments[0] or not is_tensor(source):
        return None
    read, written = (terms_of(each.value) for each in maps)
    if read is None or written is None or any(list(each.values()) != [1] for each in written):
        return None
    axes = {loop: axis for axis, (loop,) in enumerate(written)}
    followed = [loop for each in read for loop in each]
    if len(axes) != maps[0].value.n_dims or len(set(followed)) != len(followed):
        return None
    return source, [{axes[loop]: step for loop, step in each.items()} for each in read]


def terms_of(indexing: ir.AffineMap) -> Terms | None:
    """Converts an indexing map to `Terms`. Returns None unless it is linear in the loops."""

    def terms(expression: ir.AffineExpr) -> dict[int, int]:
        match expression:
            case ir.AffineDimExpr():
                return {expression.position: 1}
            case ir.AffineConstantExpr() if expression.value == 0:
                return {}
            case ir.AffineMulExpr() if isinstance(expression.rhs, ir.AffineConstantExpr):
                return {k: n * expression.rhs.value for k, n in terms(expression.lhs).items()}
            case ir.AffineAddExpr() if not terms(expression.lhs).keys() & terms(expression.rhs):
                return terms(expression.lhs) | terms(expression.rhs)
        raise ValueError(expression)

    try:
        return [terms(each) for each in indexing.results]
    except ValueError:
        return None


def is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def splat_of(value: ir.Value) -> ir.Value | None:
    """Returns the scalar that fills the whole tensor, or None if it is not known to be a splat."""
    op = as_elementwise(ops.producer(value))
    if op is None:
        return None
    if source := op.source(op.yielded):
        return splat_of(source.value) if is_tensor(source.value) else source.value
    return None if ops.is_inside(op.yielded, op.op) else op.yielded


def is_splat(value: ir.Value) -> bool:
    return splat_of(value) is not None


def is_blank(value: ir.Value) -> bool:
    """Tells whether the tensor holds no data of its own: it is a `tensor.empty` or a splat."""
    return is_splat(value) or ops.producer(value, "tensor.empty") is not None


def number_of(scalar: ir.Value | None) -> float | None:
    """Returns the value of a scalar `arith.constant`, or None for anything else."""
    constant = None if scalar is None else ops.producer(scalar, "arith.constant")
    if constant is None or is_tensor(constant.result):
        return None
    return attributes.get(constant, "value")


@remembered
def _axes(indexing: ir.AffineMapAttr, of: ir.Type) -> Axes | None:
    axes: list[int | None] = []
    for axis, expression in enumerate(indexing.value.results):
        if isinstance(expression, ir.AffineDimExpr) and expression.position not in axes:
            axes.append(expression.position)
        elif isinstance(expression, ir.AffineConstantExpr) and of.shape[axis] == 1:
            axes.append(None)
        else:
            return None
    return tuple(axes)


def rebuild(
    op: ir.Operation, inputs: Sequence[Operand | ir.Value | None], init: Operand
) -> ir.Value:
    """Builds a `linalg.generic` with the body of `op` and new operands.

    Each of `inputs` replaces an input of `op`: by a tensor, by a scalar, or by None if it is
    unread.
    """
    operands = [each for each in inputs if isinstance(each, Operand)]
    loops, body = _loops(operands, init), ops.body(op)

    def compute(*elements: ir.Value) -> ir.Value:
        remaining = iter(elements)
        given = [next(remaining) if isinstance(x, Operand) else x for x in [*inputs, init]]
        mapping = dict(zip(body.arguments, given, strict=False))
        *work, end = ops.operations(body)
        for inner in work:
            if inner.name == "linalg.index":
                loop = attributes.get(inner, "dim")
                index = (
                    linalg.IndexOp(loops.index(loop)).result if loop in loops else Index(0).value
                )
                mapping[inner.result] = index
            else:
                ops.clone(inner, mapping)
        return mapping.get(end.operands[0], end.operands[0])

    return generic(operands, init, compute)


def _loops(inputs: Sequence[Operand], init: Operand) -> list[Hashable]:
    return list(dict.fromkeys(loop for operand in [init, *inputs] for loop in operand.loops))


def generic(inputs: Sequence[Operand], init: Operand, compute: Callable[..., ir.Value]) -> ir.Value:
    """Builds a `linalg.generic`. Loops that `init` lacks are reductions, and come last."""
    operands, loops = [*inputs, init], _loops(inputs, init)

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
    """Builds a `linalg.generic` with arbitrary affine indexing. The last operand is `init`."""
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


def converted(
    value: ir.Value,
    element: ir.Type,
    convert: Callable[[ir.Value, ir.Type], ir.Value] | None = None,
) -> ir.Value:
    """Converts each element of a tensor. By default it widens or rounds floats."""
    axes, convert = tuple(range(value.type.rank)), convert or convert_float
    result = Operand(tensors.empty(tensors.shape(value), element), axes)
    return generic([Operand(value, axes)], result, lambda x, _: convert(x, element))


def convert_float(value: ir.Value, element: ir.Type) -> ir.Value:
    """Converts a float scalar or vector to another float type."""
    source = tensors.element_type(value)
    if source == element:
        return value
    result = element
    if isinstance(value.type, ir.VectorType):
        result = ir.VectorType.get(value.type.shape, element)
    return (arith.extf if source.width < element.width else arith.truncf)(result, value)
