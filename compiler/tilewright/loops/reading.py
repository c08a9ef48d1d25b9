"""Reads linalg operations on tensors as the expression for one element.

Views, gathers and concatenations become coordinates, so a value that is read through one is
computed where it is read. A short reduction becomes a chain of operations.

Whether a product is fused with the addition that uses it is decided here, from the IR alone, and
never left to LLVM. So a value has the same bits wherever it is computed again: an element minus the
maximum of its row is exactly zero.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.analysis.fusions import SHARED, Combiner, combiner_of
from tilewright.loops.building import Attributes, Builder
from tilewright.loops.coordinates import (
    AxisSizes,
    Coordinate,
    Limit,
    Place,
    RaggedAxis,
    ReducedAxis,
    axes_of,
    combined,
    extent_of,
    guess,
)
from tilewright.loops.expressions import (
    FENCE,
    Apply,
    Given,
    KeptRow,
    Load,
    Node,
    Raise,
    Rare,
    Recall,
    Reduction,
    Store,
)
from tilewright.mlir import attributes, extents, ir, ops, tensors
from tilewright.mlir.checks import joined_axes
from tilewright.mlir.extents import ONE, ZERO, Extent, of_axis, product, shape_of
from tilewright.mlir.memo import query
from tilewright.mlir.scalars import IN_RUNS, USUALLY, integer, may_use_reciprocal
from tilewright.mlir.scatters import as_scatter
from tilewright.mlir.segments import rows_of
from tilewright.mlir.structured import (
    Structured,
    as_copy,
    as_elementwise,
    as_structured,
    is_tensor,
)
from tilewright.mlir.views import RESHAPES, Strides, View, argument_of, view_of
from tilewright_runtime.limits import MAX_ELEMENTS

SHORT = 16
"""An axis of up to this length may be unrolled. A vector along it would be mostly empty, or would
be summed across its lanes at once."""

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


_view_of = query(view_of)


class Reader:
    def __init__(
        self,
        sizes: AxisSizes,
        is_given: Callable[[ir.Value], bool] = lambda _: False,
        stored: Collection[ir.Value] = (),
        kept: Mapping[ir.Value, Sequence[int]] | None = None,
    ) -> None:
        """`is_given` picks the tensors that are left as they are, and neither computed nor loaded.

        The `stored` ones are loaded, as the function's arguments are. The `kept` ones are computed
        into the scratch, a row at a time along the axes given.
        """
        self.builder, self._is_given, self._stored = Builder(sizes), is_given, stored
        self._kept = kept or {}
        self._elements: dict[tuple[ir.Value, Place], Node] = {}
        self._definitions: dict[ir.Value, Callable[[Place], Node]] = {}
        self._bodies: dict[ir.Value, list[_Statement]] = {}
        self._fusable: dict[ir.Value, bool] = {}

    def element(self, value: ir.Value, place: Place = ()) -> Node:
        """Gives the expression for a tensor's element, or for a scalar, which has no place."""
        if (node := self._elements.get((value, place))) is None:
            sizes = value.type.shape if place else []
            own = tuple(Coordinate() if n == 1 else x for x, n in zip(place, sizes, strict=True))
            if own != place:
                node = self.element(value, own)
            else:
                if value not in self._definitions:
                    self._definitions[value] = self._definition(value)
                define = self._definitions[value]
                node = self._recall(value, place, define) if value in self._kept else define(place)
            self._elements[value, place] = node
        return node

    def within(self, sizes: AxisSizes, kept: Mapping[ir.Value, Sequence[int]]) -> "Reader":
        """Makes a reader that keeps some rows, and knows some axes to end earlier.

        It can then decide more limits.
        """
        reader = Reader({**self.builder.sizes, **sizes}, self._is_given, self._stored, kept)
        reader.builder.locations = self.builder.locations
        return reader

    def reads(self) -> dict[ir.Value, dict[Place, Node]]:
        """Lists the places at which each tensor has been read so far, with their expressions."""
        found: dict[ir.Value, dict[Place, Node]] = {}
        for (value, place), node in self._elements.items():
            found.setdefault(value, {})[place] = node
        return found

    def store(self, result: ir.Value, place: Place) -> Store:
        """Gives the store of one element of a result, or of one of a scatter's updates."""
        if (joined := joined_axes(ops.producer(result))) is not None:
            return self._raise(result, dict(zip(joined, place, strict=True)))
        scatter = as_scatter(ops.producer(result))
        if scatter is None:
            address = self.address(Strides.dense(shape_of(result)), place)
            return Store(result, address, self.element(result, place), axes_of(place))
        outer = place[: scatter.rows.type.rank]
        row = self.builder.coordinate(self.element(scatter.rows, outer))
        address = self.address(Strides.dense(shape_of(scatter.target)), (row, *place[len(outer) :]))
        gate = None if scatter.gate is None else self.element(scatter.gate, outer)
        combine = ops.body(scatter.op) if scatter.accumulates else None
        updates = self.element(scatter.updates, place)
        return Store(scatter.target, address, updates, axes_of(place), gate, combine)

    def address(self, strides: Strides, place: Place) -> Coordinate:
        """Applies the strides to the place."""
        parts, steps = [Coordinate.at(*strides.offsets)], [ONE]
        for dimension, each in zip(strides.axes, place, strict=True):
            parts += self._digits(each, [size for size, _ in dimension.axes])
            steps += (step for _, step in dimension.axes)
        return self._with_one_step(combined(parts, steps))

    def _raise(self, flag: ir.Value, loops: Mapping[int, Coordinate]) -> Raise:
        """Reads a check at one position of some of its loops. It runs through the others."""
        check, (clear, set_) = (
            as_structured(flag.owner.operation),
            (self.builder.constant(integer(32), x) for x in (0, 1)),
        )
        assert check is not None
        failed = self.builder.apply(
            "arith.trunci", integer(1), [self._reduced(check, loops, clear)]
        )
        return Raise(check.init.value, Coordinate(), set_, axes_of(loops.values()), failed)

    def _digits(self, coordinate: Coordinate, sizes: Sequence[Extent]) -> list[Coordinate]:
        """Splits a position among axes that were merged in row-major order."""
        if len(sizes) == 1:
            return [coordinate]
        digits = []
        for size in reversed(sizes[1:]):
            if size == ONE:
                digits.append(Coordinate())
                continue
            quotient = self.builder.coordinate(self.builder.position(coordinate, size))
            digits.append(coordinate - quotient * size)
            coordinate = quotient
        return [coordinate, *reversed(digits)] if sizes else []

    def _with_one_step(self, coordinate: Coordinate) -> Coordinate:
        """Where an axis has two steps that no extent can sum, makes the second a computed index."""
        if not any(step.symbols for _, step in coordinate.terms):
            return coordinate
        seen, terms = set(), []
        for variable, step in coordinate.terms:
            is_second = variable in seen and variable in coordinate.steps
            seen.add(variable)
            terms.append(
                (self.builder.position(Coordinate.of(variable)) if is_second else variable, step)
            )
        return Coordinate(tuple(terms), coordinate.offsets)

    def _definition(self, value: ir.Value) -> Callable[[Place], Node]:
        """Finds out how to compute the tensor, once for all the places at which it is read."""
        op, element = ops.producer(value), tensors.element_type(value)
        if not is_tensor(value):
            return lambda _: self._scalar(value, op)
        if self._is_given(value):
            return lambda place: self.builder.make(Given, element, value, place)
        view = _view_of(value)
        if view.base in self._stored or (argument_of(view.base) and not self._is_given(view.base)):
            return lambda place: self._load(view, place)
        assert op is not None
        if op.name == "arith.constant":
            return lambda _: self._constant(op.attributes["value"].get_splat_value())
        if op.name == "tensor.empty":
            return lambda _: self._zero(element)
        if op.name == "tensor.insert_slice":
            return lambda place: self._inserted(op, place)
        if structured := as_structured(op):
            read = self._elementwise if structured.is_elementwise else self._reduced
            return lambda place: read(
                structured, dict(zip(structured.init.axes, place, strict=True))
            )
        return lambda place: self.element(op.operands[0], self._viewed(op, place))

    def _recall(self, value: ir.Value, place: Place, define: Callable[[Place], Node]) -> Node:
        """Reads an element from its row in the scratch, which `define` fills."""
        axes, shape = self._kept[value], shape_of(value)
        sizes = [shape[axis] for axis in axes]
        labels, strides = _fresh_labels(sizes, ()), Strides.dense(sizes)
        swept = dict(zip(axes, map(Coordinate.of, labels), strict=True))
        term = define(tuple(swept.get(axis, each) for axis, each in enumerate(place)))
        name = "arith.addf" if isinstance(term.type, ir.FloatType) else "arith.ori"
        loops = name, 0, tuple(filter(None, labels)), self._zero(term.type), (term,)
        row = self.builder.make(
            KeptRow, term.type, *loops, self.address(strides, (*swept.values(),))
        )
        address = self.address(strides, tuple(place[axis] for axis in axes))
        return self.builder.make(Recall, term.type, value, address, row)

    def _scalar(self, value: ir.Value, op: ir.Operation | None) -> Node:
        if op is not None and op.name.startswith(("arith.", "math.")):
            statement = _Statement.of(op)
            return self._apply(statement, [self.element(each) for each in statement.operands])
        node = self.builder.make(Given, value.type, value, ())
        is_size = any(user.name == "flow.tensor.tie_shape" for user in ops.users(value))
        return self.builder.bounded(node, (0, MAX_ELEMENTS)) if is_size else node

    def _constant(self, attribute: ir.Attribute) -> Node:
        if isinstance(attribute, ir.FloatAttr):
            return self.builder.constant(attribute.type, attribute)
        if isinstance(attribute, ir.BoolAttr):
            return self.builder.constant(integer(1), -int(attribute.value))
        return self.builder.constant(attribute.type, attribute.value)

    def _zero(self, of: ir.Type) -> Node:
        is_float = isinstance(of, ir.FloatType)
        return self.builder.constant(of, ir.FloatAttr.get(of, 0.0) if is_float else 0)

    def _load(self, view: View, place: Place) -> Node:
        def load() -> Node:
            element = tensors.element_type(view.base)
            return self.builder.make(Load, element, view.base, self.address(view.address, place))

        limits = [Limit(self.address(strides, place), end) for strides, end in view.bounds]
        return self.builder.choice(limits, load, lambda: self.element(view.padding), True)

    def _viewed(self, op: ir.Operation, place: Place) -> Place:
        """Maps a place in a slice, a reshape or a window to the place in its operand."""
        if copy := as_copy(op):
            return tuple(
                combined([place[k] for k in x], [*map(Extent, x.values())]) for x in copy[1]
            )
        if op.name == "tensor.extract_slice":
            starts, _, steps = extents.window(op)
            parts = zip(place, starts, steps, strict=True)
            return tuple(each * step + Coordinate.at(start) for each, start, step in parts)
        if op.name not in RESHAPES or (runs := attributes.get(op, "reassociation")) is None:
            return place
        if op.name == "tensor.expand_shape":
            shape = shape_of(op.result)
            split = (
                ([place[k] for k in run], Strides.dense([shape[k] for k in run])) for run in runs
            )
            return tuple(self.address(strides, tuple(parts)) for parts, strides in split)
        shape = shape_of(op.operands[0])
        digits = [Coordinate()] * len(shape)
        for each, run in zip(place, runs, strict=True):
            moving = [axis for axis in run if shape[axis] != ONE]
            for axis, digit in zip(
                moving, self._digits(each, [shape[k] for k in moving]), strict=True
            ):
                digits[axis] = digit
        return tuple(digits)

    def _inserted(self, op: ir.Operation, place: Place) -> Node:
        """Reads a concatenation, a padding, or an assignment to a slice."""
        part, whole = op.operands[0], op.operands[1]
        starts, lengths, _ = extents.window(op)
        inner = tuple(
            each - Coordinate.at(start) for each, start in zip(place, starts, strict=True)
        )
        cuts = [
            (axis, size)
            for axis, size in enumerate(shape_of(whole))
            if (starts[axis], lengths[axis]) != (ZERO, size)
        ]
        is_joined = ops.producer(
            ops.origin(whole, "tensor.insert_slice", operand=1), "tensor.empty"
        )
        is_usual = all(_is_most(lengths[axis], size, not is_joined) for axis, size in cuts)

        def either(outside: Callable[[], Node]) -> Node:
            limits = [Limit(inner[axis], lengths[axis]) for axis, _ in cuts]
            return self.builder.choice(limits, lambda: self.element(part, inner), outside, is_usual)

        def rest() -> Node:
            return self.element(whole, place)

        if len(cuts) == 1:
            ((axis, size),), zero = cuts, self._zero(tensors.element_type(part))
            start, length = starts[axis], lengths[axis]
            # A short part at the end, as in a roll, is tested for after the rest.
            is_last = start.static and length.static and start.factor + length.factor == size.static
            if is_last and _is_most(start, size, False):
                limits = [Limit(place[axis], start)]
                return self.builder.choice(limits, rest, lambda: either(lambda: zero), True)
        return either(rest)

    def _elementwise(self, op: Structured, loops: Mapping[int, Coordinate]) -> Node:
        return self._inside(op, loops, op.yielded)

    def _inside(self, op: Structured, loops: Mapping[int, Coordinate], wanted: ir.Value) -> Node:
        """Reads a value of the operation's body that does not depend on the old result."""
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
        """Runs through an operation's body, whose arguments are `local`, up to the wanted value."""

        def operand(value: ir.Value) -> Node:
            return local.get(value) or self.element(value)

        if holder.result not in self._bodies:
            self._bodies[holder.result] = _statements(holder)
        for each in self._bodies[holder.result]:
            if wanted in local:
                break
            if each.name == "linalg.index":
                position = self.builder.position(loops[attributes.get(each.op, "dim")])
                local[each.result] = self.builder.resized(position, each.type)
            elif each.name == "tensor.extract":
                source, *indices = each.operands
                place = (self.builder.coordinate(operand(index)) for index in indices)
                local[each.result] = self.element(source, tuple(place))
            elif each.name == "scf.for":
                _, length, _, start = map(operand, each.operands)
                local[each.result] = self._segment(each.op, length, start, local)
            else:
                local[each.result] = self._apply(each, list(map(operand, each.operands)))
        return operand(wanted)

    def _segment(
        self, loop: ir.Operation, length: Node, start: Node, local: dict[ir.Value, Node]
    ) -> Node:
        """Reads the loop that `mlir.segments` builds."""
        body, rows = ops.body(loop), rows_of(loop)
        last = ops.terminator(body).operands[0].owner.operation
        combiner = Combiner(last, next(x for x in last.operands if x != body.arguments[1]))
        expected = guess(rows) // guess(extent_of(length.axes, self.builder.sizes))
        axis = RaggedAxis(Extent(max(2, expected)), 0, length, rows)
        position = self.builder.position(Coordinate.of(axis))
        index = {body.arguments[0]: self.builder.resized(position, ir.IndexType.get())}
        term = self._rounded(self._evaluate(loop, {}, local | index, combiner.term))
        return self.builder.make(
            Reduction, start.type, last.name, combiner.neutral, (axis,), start, (term,)
        )

    def _apply(self, op: _Statement, operands: list[Node]) -> Node:
        if op.name == "arith.constant":
            return self._constant(op.op.attributes["value"])
        if op.name in _SUMS:
            node = self._sum(op.name, operands, map(self._may_fuse, op.operands))
        elif op.name == "arith.divf" and may_use_reciprocal(op.op):
            one = self.builder.constant(op.type, ir.FloatAttr.get(op.type, 1.0))
            reciprocal = self.builder.apply(op.name, op.type, [one, operands[1]])
            node = self.builder.apply("arith.mulf", op.type, [operands[0], reciprocal])
        elif op.name == "arith.select" and USUALLY in dict(op.attributes):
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
        is_negation = isinstance(node, Apply) and node.name == "arith.negf"
        is_product = _is_product(node.operands[0] if is_negation else node)
        return self.builder.apply(FENCE, node.type, [node]) if is_product else node

    def _may_fuse(self, value: ir.Value) -> bool:
        """Whether the scalar is a product that has no other use, in this kernel or in any other."""
        if value not in self._fusable:
            self._fusable[value] = len(ops.users(value)) == 1 and self._is_own_product(value)
        return self._fusable[value]

    def _is_own_product(self, value: ir.Value) -> bool:
        if op := ops.producer(value):
            return op.name == "arith.mulf"
        user = as_structured(value.owner.owner.operation)
        source = user.source(value) if user else None
        if user is None or source is None or not source.covers(user.init):
            return False
        product_ = as_elementwise(ops.producer(source.value))
        if product_ is None or SHARED in product_.op.attributes:
            return False
        is_private = len(ops.users(source.value)) == 1
        return is_private and ops.producer(product_.yielded, "arith.mulf") is not None

    def _reduced(
        self, op: Structured, loops: Mapping[int, Coordinate], start: Node | None = None
    ) -> Node:
        """Reduces over the loops that have no coordinate."""
        combiner = combiner_of(op)
        assert combiner is not None, op.op
        name, may_fuse = combiner.op.name, self._may_fuse(combiner.term)
        start = start or self.element(op.init.value, tuple(loops[each] for each in op.init.axes))
        sizes = {
            x: of_axis(op.holder(x).value, op.holder(x).axes.index(x))
            for x in op.reduced
            if x not in loops
        }

        def term(coordinates: Iterable[Coordinate]) -> Node:
            return self._inside(
                op, {**loops, **dict(zip(sizes, coordinates, strict=True))}, combiner.term
            )

        count = product(sizes.values()).static
        if count is not None and count <= SHORT:
            total, made = start, [len(self.builder)]
            for taps in itertools.product(*(range(each.factor) for each in sizes.values())):
                # The first term also makes what they all share, so the second shows their size.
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
        labels = _fresh_labels(sizes.values(), axes_of(loops.values()))
        whole, over = term(map(Coordinate.of, labels)), tuple(filter(None, labels))
        if IN_RUNS in combiner.op.attributes and _is_widened_f32(whole):
            whole, may_fuse = whole.operands[0], True
        is_fused = name == "arith.addf" and may_fuse and _is_product(whole)
        factors = (
            whole.operands
            if is_fused
            else (self._rounded(whole) if name == "arith.addf" else whole,)
        )
        return self.builder.make(
            Reduction, start.type, name, combiner.neutral, over, start, factors
        )


def _fresh_labels(sizes: Iterable[Extent], taken: Iterable[object]) -> list[ReducedAxis | None]:
    labels: list[ReducedAxis | None] = []
    for size in sizes:
        candidates = (ReducedAxis(size, number) for number in itertools.count())
        free = next(each for each in candidates if each not in labels and each not in taken)
        labels.append(None if size == ONE else free)
    return labels


def _is_product(node: Node) -> bool:
    return (
        isinstance(node, Apply) and node.name == "arith.mulf" and isinstance(node.type, _FMA_TYPES)
    )


def _is_widened_f32(node: Node) -> bool:
    is_widening = isinstance(node, Apply) and node.name == "arith.extf"
    return is_widening and isinstance(node.operands[0].type, ir.F32Type)


def _is_most(length: Extent, size: Extent, if_dynamic: bool) -> bool:
    """Whether a part is at least three quarters of an axis."""
    if length.static is None:
        return if_dynamic
    return 4 * length.factor >= 3 * (size.static or math.inf)
