"""Translates linalg operations on tensors into the expression for one element.

Views, gathers and concatenations become index arithmetic, so a value that is read through one is
computed where it is read. The module `bodies` translates the arithmetic inside each operation.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache

from tilewright.loops.bodies import BodyReader, fresh_labels
from tilewright.loops.building import Builder
from tilewright.loops.coordinates import AxisSizes, Coordinate, Limit, Subscript, axes_of, combined
from tilewright.loops.expressions import Given, KeptRow, Load, Node, Raise, Recall, Store
from tilewright.mlir import attributes, extents, ir, ops, tensors
from tilewright.mlir.extents import ONE, ZERO, Extent, shape_of
from tilewright.mlir.memo import query
from tilewright.mlir.scalars import integer
from tilewright.mlir.structured import as_copy, as_structured, is_tensor
from tilewright.patterns.checks import joined_axes
from tilewright.patterns.scatters import as_scatter
from tilewright.patterns.views import RESHAPES, Strides, View, argument_of, view_of

_view_of = query(view_of)


class Reader:
    def __init__(
        self,
        sizes: AxisSizes,
        is_given: Callable[[ir.Value], bool] = lambda _: False,
        stored: Collection[ir.Value] = (),
        kept: Mapping[ir.Value, Sequence[int]] | None = None,
    ) -> None:
        """Makes a reader that computes each element from its producer's operands, except that
        tensors which `is_given` picks become `Given` leaves, `stored` ones are loaded like
        arguments, and `kept` ones are computed into the scratch, in rows along the given axes."""
        self.builder, self._is_given, self._stored = Builder(sizes), is_given, stored
        self._kept = kept or {}
        self._elements: dict[tuple[ir.Value, Subscript], Node] = {}
        self._definition = cache(self._read_definition)
        self._bodies = BodyReader(self.builder, self.element)

    def element(self, value: ir.Value, subscript: Subscript = ()) -> Node:
        """Returns the expression for a tensor's element, or for a scalar with no subscript."""
        if (node := self._elements.get((value, subscript))) is None:
            sizes = value.type.shape if subscript else []
            own = tuple(
                Coordinate() if n == 1 else x for x, n in zip(subscript, sizes, strict=True)
            )
            if own != subscript:
                node = self.element(value, own)
            elif value in self._kept:
                node = self._recall(value, subscript)
            else:
                node = self._definition(value)(subscript)
            self._elements[value, subscript] = node
        return node

    def within(self, sizes: AxisSizes, kept: Mapping[ir.Value, Sequence[int]]) -> "Reader":
        """Makes a new reader that keeps the rows of `kept`, and in which some axes have smaller
        `sizes`. The tighter bounds let it resolve more branches at compile time."""
        reader = Reader({**self.builder.sizes, **sizes}, self._is_given, self._stored, kept)
        reader.builder.locations = self.builder.locations
        return reader

    def reads(self) -> dict[ir.Value, dict[Subscript, Node]]:
        """Lists the subscripts at which each tensor has been read, with their expressions."""
        found: dict[ir.Value, dict[Subscript, Node]] = {}
        for (value, subscript), node in self._elements.items():
            found.setdefault(value, {})[subscript] = node
        return found

    def store(self, result: ir.Value, subscript: Subscript) -> Store:
        """Returns the store of one element of a result or of a scatter's updates, or of a flag."""
        if (joined := joined_axes(ops.producer(result))) is not None:
            return self._raise(result, dict(zip(joined, subscript, strict=True)))
        scatter = as_scatter(ops.producer(result))
        if scatter is None:
            address = self._row_major(shape_of(result), subscript)
            return Store(result, address, self.element(result, subscript), axes_of(subscript))
        outer = subscript[: scatter.rows.type.rank]
        row = self.builder.coordinate(self.element(scatter.rows, outer))
        address = self._row_major(shape_of(scatter.target), (row, *subscript[len(outer) :]))
        gate = None if scatter.gate is None else self.element(scatter.gate, outer)
        combine = ops.body(scatter.op) if scatter.accumulates else None
        updates = self.element(scatter.updates, subscript)
        return Store(scatter.target, address, updates, axes_of(subscript), gate, combine)

    def address(self, strides: Strides, subscript: Subscript) -> Coordinate:
        parts, steps = [Coordinate.at(*strides.offsets)], [ONE]
        for dimension, each in zip(strides.axes, subscript, strict=True):
            parts += self._digits(each, [size for size, _ in dimension.axes])
            steps += (step for _, step in dimension.axes)
        return self._with_one_step(combined(parts, steps))

    def _row_major(self, shape: Sequence[Extent], subscript: Iterable[Coordinate]) -> Coordinate:
        return self.address(Strides.dense(shape), tuple(subscript))

    def _raise(self, flag: ir.Value, loops: Mapping[int, Coordinate]) -> Raise:
        """Returns the store that sets a check's flag. `loops` has coordinates for the check's loops
        that the kernel runs, and the others become a reduction."""
        check, i32 = as_structured(flag.owner.operation), integer(32)
        assert check is not None
        found = self._bodies.reduced(check, loops, self._bodies.zero(i32))
        failed = self.builder.apply("arith.trunci", integer(1), [found])
        set_ = self.builder.constant(i32, 1)
        return Raise(check.init.value, Coordinate(), set_, axes_of(loops.values()), failed)

    def _digits(self, coordinate: Coordinate, sizes: Sequence[Extent]) -> list[Coordinate]:
        """Delinearizes a coordinate into one for each of `sizes`, in row-major order."""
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
        """Gives each axis a single step. If an axis has two terms whose symbolic steps cannot be
        summed, the second refers to the axis through a `Position` node."""
        if not any(step.symbols for _, step in coordinate.terms):
            return coordinate
        seen, terms = set(), []
        for variable, step in coordinate.terms:
            if variable in seen and variable in coordinate.steps:
                variable = self.builder.position(Coordinate.of(variable))
            else:
                seen.add(variable)
            terms.append((variable, step))
        return Coordinate(tuple(terms), coordinate.offsets)

    def _read_definition(self, value: ir.Value) -> Callable[[Subscript], Node]:
        """Returns a function that builds the expression for the value's element at a subscript."""
        op, element = ops.producer(value), tensors.element_type(value)
        if not is_tensor(value):
            return lambda _: self._bodies.scalar(value, op)
        if self._is_given(value):
            return lambda subscript: self.builder.make(Given, element, value, subscript)
        view = _view_of(value)
        if view.base in self._stored or (argument_of(view.base) and not self._is_given(view.base)):
            return lambda subscript: self._load(view, subscript)
        assert op is not None
        if op.name == "arith.constant":
            return lambda _: self._bodies.constant(op.attributes["value"].get_splat_value())
        if op.name == "tensor.empty":
            return lambda _: self._bodies.zero(element)
        if op.name == "tensor.insert_slice":
            return lambda subscript: self._inserted(op, subscript)
        if structured := as_structured(op):
            read = self._bodies.elementwise if structured.is_elementwise else self._bodies.reduced
            return lambda subscript: read(
                structured, dict(zip(structured.init.axes, subscript, strict=True))
            )
        return lambda subscript: self.element(op.operands[0], self._viewed(op, subscript))

    def _recall(self, value: ir.Value, subscript: Subscript) -> Node:
        """Reads an element from a kept row in the scratch."""
        axes, shape = self._kept[value], shape_of(value)
        sizes = [shape[axis] for axis in axes]
        labels = fresh_labels(sizes, ())
        swept = dict(zip(axes, map(Coordinate.of, labels), strict=True))
        term = self._definition(value)(tuple(swept.get(at, x) for at, x in enumerate(subscript)))
        name = "arith.addf" if isinstance(term.type, ir.FloatType) else "arith.ori"
        loops = name, 0, tuple(filter(None, labels)), self._bodies.zero(term.type), (term,)
        row = self.builder.make(KeptRow, term.type, *loops, self._row_major(sizes, swept.values()))
        address = self._row_major(sizes, (subscript[axis] for axis in axes))
        return self.builder.make(Recall, term.type, value, address, row)

    def _load(self, view: View, subscript: Subscript) -> Node:
        def load() -> Node:
            address = self.address(view.address, subscript)
            return self.builder.make(Load, tensors.element_type(view.base), view.base, address)

        limits = [Limit(self.address(strides, subscript), end) for strides, end in view.bounds]
        return self.builder.choice(limits, load, lambda: self.element(view.padding), True)

    def _viewed(self, op: ir.Operation, subscript: Subscript) -> Subscript:
        """Maps a subscript of a copy, a slice, a reshape or a window to one of its operand."""
        if copy := as_copy(op):
            return tuple(
                combined([subscript[k] for k in x], [*map(Extent, x.values())]) for x in copy[1]
            )
        if op.name == "tensor.extract_slice":
            starts, _, steps = extents.window(op)
            parts = zip(subscript, starts, steps, strict=True)
            return tuple(each * step + Coordinate.at(start) for each, start, step in parts)
        if op.name not in RESHAPES or (runs := attributes.get(op, "reassociation")) is None:
            return subscript
        if op.name == "tensor.expand_shape":
            shape = shape_of(op.result)
            return tuple(
                self._row_major([shape[k] for k in run], (subscript[k] for k in run))
                for run in runs
            )
        shape = shape_of(op.operands[0])
        digits = [Coordinate()] * len(shape)
        for each, run in zip(subscript, runs, strict=True):
            moving = [axis for axis in run if shape[axis] != ONE]
            own = self._digits(each, [shape[k] for k in moving])
            for axis, digit in zip(moving, own, strict=True):
                digits[axis] = digit
        return tuple(digits)

    def _inserted(self, op: ir.Operation, subscript: Subscript) -> Node:
        """Reads an element of an `insert_slice`: a concatenation, a padding or an assignment."""
        part, whole = op.operands[0], op.operands[1]
        starts, lengths, _ = extents.window(op)
        inner = tuple(
            each - Coordinate.at(start) for each, start in zip(subscript, starts, strict=True)
        )
        cuts = [
            (axis, size)
            for axis, size in enumerate(shape_of(whole))
            if (starts[axis], lengths[axis]) != (ZERO, size)
        ]
        first = ops.origin(whole, "tensor.insert_slice", operand=1)
        is_joined = ops.producer(first, "tensor.empty")
        is_usual = all(_is_most(lengths[axis], size, not is_joined) for axis, size in cuts)

        def either(outside: Callable[[], Node]) -> Node:
            limits = [Limit(inner[axis], lengths[axis]) for axis, _ in cuts]
            return self.builder.choice(limits, lambda: self.element(part, inner), outside, is_usual)

        def rest() -> Node:
            return self.element(whole, subscript)

        if len(cuts) == 1:
            ((axis, size),), zero = cuts, self._bodies.zero(tensors.element_type(part))
            start, length = starts[axis], lengths[axis]
            # If the part is short and at the end, as in a roll, test first for the common case.
            is_last = start.static and length.static and start.factor + length.factor == size.static
            if is_last and _is_most(start, size, False):
                limits = [Limit(subscript[axis], start)]
                return self.builder.choice(limits, rest, lambda: either(lambda: zero), True)
        return either(rest)


def _is_most(length: Extent, size: Extent, if_dynamic: bool) -> bool:
    """Whether a part is at least three quarters of an axis."""
    if length.static is None:
        return if_dynamic
    return 4 * length.factor >= 3 * (size.static or math.inf)
