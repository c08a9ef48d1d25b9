"""Translates the body of a linalg operation into the expression for one element of its result.

A short reduction is unrolled. Whether a product is fused with the addition that uses it is decided
here, from the IR alone, and never left to LLVM. So a value has the same bits wherever it is
recomputed: in a softmax, the largest element minus its row's maximum is exactly zero.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from tilewright.analysis.fusions import Combiner, combiner_of, loop_extent
from tilewright.loops.building import Attributes, Builder
from tilewright.loops.coordinates import (
    Coordinate,
    RaggedAxis,
    ReducedAxis,
    axes_of,
    estimate,
    extent_of,
)
from tilewright.loops.expressions import FENCE, Apply, Given, Node, Rare, Reduction
from tilewright.mlir import attributes, ir, ops, tags
from tilewright.mlir.extents import ONE, Extent, product
from tilewright.mlir.memo import query
from tilewright.mlir.scalars import integer, may_use_reciprocal
from tilewright.mlir.structured import Structured, as_elementwise, as_structured
from tilewright.patterns.segments import rows_of
from tilewright_runtime.backends.limits import MAX_ELEMENTS

SHORT = 16
"""The longest axis that may be unrolled. A vector along such an axis would be mostly empty, or
would need a horizontal sum right after it was loaded."""

MOST_NODES = 1200
"""Unrolling stops short of this many nodes, beyond which LLVM takes seconds for a kernel."""

_SUMS = ("arith.addf", "arith.subf")
_FMA_TYPES = (ir.F32Type, ir.F64Type)


@dataclass(frozen=True)
class _Statement:
    """A scalar operation. The bindings are slow to query, so each is read only once."""

    op: ir.Operation
    name: str
    result: ir.Value
    type: ir.Type
    operands: tuple[ir.Value, ...]
    attributes: Attributes

    @staticmethod
    def of(op: ir.Operation) -> "_Statement":
        settings = tuple((name, op.attributes[name]) for name in op.attributes)
        return _Statement(op, op.name, op.result, op.result.type, tuple(op.operands), settings)


@query
def _statements(holder: ir.Operation) -> list[_Statement]:
    return list(map(_Statement.of, ops.operations(ops.body(holder))[:-1]))


class BodyReader:
    def __init__(self, builder: Builder, element: Callable[..., Node]) -> None:
        """`element` returns the expression for a scalar, or for a tensor at a subscript."""
        self.builder, self.element = builder, element
        # A `query` remembers nothing while kernels are generated, since the IR changes then.
        self._statements, self._may_fuse = cache(_statements), cache(_may_fuse)

    def scalar(self, value: ir.Value, op: ir.Operation | None) -> Node:
        if op is not None and op.name.startswith(("arith.", "math.")):
            statement = _Statement.of(op)
            return self._apply(statement, [self.element(each) for each in statement.operands])
        node = self.builder.make(Given, value.type, value, ())
        is_size = any(user.name == "flow.tensor.tie_shape" for user in ops.users(value))
        return self.builder.bounded(node, (0, MAX_ELEMENTS)) if is_size else node

    def constant(self, attribute: ir.Attribute) -> Node:
        if isinstance(attribute, ir.FloatAttr):
            return self.builder.constant(attribute.type, attribute)
        if isinstance(attribute, ir.BoolAttr):
            return self.builder.constant(integer(1), -int(attribute.value))
        return self.builder.constant(attribute.type, attribute.value)

    def zero(self, of: ir.Type) -> Node:
        is_float = isinstance(of, ir.FloatType)
        return self.builder.constant(of, ir.FloatAttr.get(of, 0.0) if is_float else 0)

    def elementwise(self, op: Structured, loops: Mapping[int, Coordinate]) -> Node:
        return self._inside(op, loops, op.yielded)

    def _inside(self, op: Structured, loops: Mapping[int, Coordinate], wanted: ir.Value) -> Node:
        """Translates one value of the operation's body. It must not depend on the init operand."""
        local = {
            argument: self.element(x.value, tuple(loops.get(k, Coordinate()) for k in x.axes))
            for x, argument in zip(op.inputs, op.body.arguments, strict=False)
        }
        return self._evaluate(op.op, loops, local, wanted)

    def _evaluate(
        self,
        holder: ir.Operation,
        loops: Mapping[int, Coordinate],
        local: dict[ir.Value, Node],
        wanted: ir.Value,
    ) -> Node:
        """Translates `holder`'s body up to `wanted`. `local` maps its arguments to their nodes."""

        def operand(value: ir.Value) -> Node:
            return local.get(value) or self.element(value)

        for each in self._statements(holder):
            if wanted in local:
                break
            if each.name == "linalg.index":
                position = self.builder.position(loops[attributes.get(each.op, "dim")])
                local[each.result] = self.builder.resized(position, each.type)
            elif each.name == "tensor.extract":
                source, *indices = each.operands
                subscript = (self.builder.coordinate(operand(index)) for index in indices)
                local[each.result] = self.element(source, tuple(subscript))
            elif each.name == "scf.for":
                _, length, _, start = map(operand, each.operands)
                local[each.result] = self._segment(each.op, length, start, local)
            else:
                local[each.result] = self._apply(each, list(map(operand, each.operands)))
        return operand(wanted)

    def _segment(
        self, loop: ir.Operation, length: Node, start: Node, local: dict[ir.Value, Node]
    ) -> Node:
        """Translates the loop over a segment, from `patterns.segments`, into a reduction."""
        body, rows = ops.body(loop), rows_of(loop)
        last = ops.terminator(body).operands[0].owner.operation
        combiner = Combiner(last, next(x for x in last.operands if x != body.arguments[1]))
        expected = estimate(rows) // estimate(extent_of(length.axes, self.builder.sizes))
        axis = RaggedAxis(Extent(max(2, expected)), 0, length, rows)
        position = self.builder.position(Coordinate.of(axis))
        index = {body.arguments[0]: self.builder.resized(position, ir.IndexType.get())}
        term = self._rounded(self._evaluate(loop, {}, local | index, combiner.term))
        return self.builder.make(
            Reduction, start.type, last.name, combiner.neutral, (axis,), start, (term,)
        )

    def _apply(self, op: _Statement, operands: list[Node]) -> Node:
        if op.name == "arith.constant":
            return self.constant(op.op.attributes["value"])
        if op.name in _SUMS:
            node = self._sum(op.name, operands, map(self._may_fuse, op.operands))
        elif op.name == "arith.divf" and may_use_reciprocal(op.op):
            one = self.builder.constant(op.type, ir.FloatAttr.get(op.type, 1.0))
            reciprocal = self.builder.apply(op.name, op.type, [one, operands[1]])
            node = self.builder.apply("arith.mulf", op.type, [operands[0], reciprocal])
        elif op.name == "arith.select" and tags.USUALLY in dict(op.attributes):
            node = self.builder.make(Rare, op.type, *operands)
        else:
            node = self.builder.apply(op.name, op.type, operands, op.attributes)
        self.builder.locations.setdefault(node, op.op.location)
        return node

    def _sum(self, name: str, operands: Sequence[Node], may_fuse: Iterable[bool]) -> Node:
        """Fuses at most one product into an addition or a subtraction, and rounds any other."""
        of, build = operands[0].type, self.builder.apply
        for at, is_fusable in enumerate(may_fuse):
            if is_fusable and _is_product(operands[at]):
                arguments = [*operands[at].operands, operands[1 - at]]
                if name == "arith.subf":
                    negated = 0 if at else 2
                    arguments[negated] = build("arith.negf", of, [arguments[negated]])
                return build("math.fma", of, arguments)
        return build(name, of, [self._rounded(each) for each in operands])

    def _rounded(self, node: Node) -> Node:
        is_product = _is_product(node.operands[0] if _is(node, "arith.negf") else node)
        return self.builder.apply(FENCE, node.type, [node]) if is_product else node

    def reduced(
        self, op: Structured, loops: Mapping[int, Coordinate], start: Node | None = None
    ) -> Node:
        """Translates a reduction over those of its loops that have no coordinate in `loops`."""
        combiner = combiner_of(op)
        assert combiner is not None, op.op
        name, may_fuse = combiner.op.name, self._may_fuse(combiner.term)
        start = start or self.element(op.init.value, tuple(loops[each] for each in op.init.axes))
        sizes = {x: loop_extent(op, x) for x in op.reduced if x not in loops}

        def term(coordinates: Iterable[Coordinate]) -> Node:
            own = dict(zip(sizes, coordinates, strict=True))
            return self._inside(op, {**loops, **own}, combiner.term)

        count = product(sizes.values()).static
        if count is not None and count <= SHORT:
            total, made = start, [len(self.builder)]
            for taps in itertools.product(*(range(each.factor) for each in sizes.values())):
                # Judge the size by the second term, since the first also makes shared nodes.
                if len(made) == 3 and (made[2] - made[1]) * count > MOST_NODES:
                    break
                operands = [total, term(map(Coordinate.at, taps))]
                if name == "arith.addf":
                    total = self._sum(name, operands, [False, may_fuse])
                else:
                    total = self.builder.apply(name, total.type, operands)
                made.append(len(self.builder))
            else:
                return total
        labels = fresh_labels(sizes.values(), axes_of(loops.values()))
        whole, over = term(map(Coordinate.of, labels)), tuple(filter(None, labels))
        is_in_runs = tags.IN_RUNS in combiner.op.attributes and _is(whole, "arith.extf")
        if is_in_runs and isinstance(whole.operands[0].type, ir.F32Type):
            whole, may_fuse = whole.operands[0], True
        factors: tuple[Node, ...] = (whole,)
        if name == "arith.addf":
            factors = whole.operands if may_fuse and _is_product(whole) else (self._rounded(whole),)
        return self.builder.make(
            Reduction, start.type, name, combiner.neutral, over, start, factors
        )


def fresh_labels(sizes: Iterable[Extent], taken: Iterable[object]) -> list[ReducedAxis | None]:
    labels: list[ReducedAxis | None] = []
    for size in sizes:
        candidates = (ReducedAxis(size, number) for number in itertools.count())
        free = next(each for each in candidates if each not in labels and each not in taken)
        labels.append(None if size == ONE else free)
    return labels


def _may_fuse(value: ir.Value) -> bool:
    """Whether the scalar is a product with no other use, in this kernel or in any other."""
    if len(ops.users(value)) != 1:
        return False
    if op := ops.producer(value):
        return op.name == "arith.mulf"
    user = as_structured(value.owner.owner.operation)
    source = user.source(value) if user else None
    if user is None or source is None or not source.covers(user.init):
        return False
    product_ = as_elementwise(ops.producer(source.value))
    if product_ is None or tags.SHARED in product_.op.attributes:
        return False
    is_private = len(ops.users(source.value)) == 1
    return is_private and ops.producer(product_.yielded, "arith.mulf") is not None


def _is(node: Node, name: str) -> bool:
    return isinstance(node, Apply) and node.name == name


def _is_product(node: Node) -> bool:
    return _is(node, "arith.mulf") and isinstance(node.type, _FMA_TYPES)
