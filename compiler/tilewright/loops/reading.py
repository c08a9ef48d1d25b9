"""Reads linalg operations on tensors as the expression for one element.

Views, gathers and concatenations become coordinates, so a value that is read through one is
computed where it is read. `bodies` reads the arithmetic inside each operation.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

from tilewright.loops.bodies import BodyReader, fresh_labels
from tilewright.loops.building import Builder
from tilewright.loops.coordinates import (
    AxisSizes,
    Coordinate,
    Limit,
    Place,
    axes_of,
    combined,
)
from tilewright.loops.expressions import (
    Given,
    KeptRow,
    Load,
    Node,
    Raise,
    Recall,
    Store,
)
from tilewright.mlir import attributes, extents, ir, ops, tensors
from tilewright.mlir.extents import ONE, ZERO, Extent, shape_of
from tilewright.mlir.memo import query
from tilewright.mlir.scalars import integer
from tilewright.mlir.structured import (
    as_copy,
    as_structured,
    is_tensor,
)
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
        """`is_given` picks the tensors that are left as they are, and neither computed nor loaded.

        The `stored` ones are loaded, as the function's arguments are. The `kept` ones are computed
        into the scratch, a row at a time along the axes given.
        """
        self.builder, self._is_given, self._stored = Builder(sizes), is_given, stored
        self._kept = kept or {}
        self._elements: dict[tuple[ir.Value, Place], Node] = {}
        self._definitions: dict[ir.Value, Callable[[Place], Node]] = {}
        self._bodies = BodyReader(self.builder, self.element)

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
        check, i32 = as_structured(flag.owner.operation), integer(32)
        assert check is not None
        found = self._bodies.reduced(check, loops, self._bodies.zero(i32))
        failed, set_ = (
            self.builder.apply("arith.trunci", integer(1), [found]),
            self.builder.constant(i32, 1),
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
            return lambda _: self._bodies.scalar(value, op)
        if self._is_given(value):
            return lambda place: self.builder.make(Given, element, value, place)
        view = _view_of(value)
        if view.base in self._stored or (argument_of(view.base) and not self._is_given(view.base)):
            return lambda place: self._load(view, place)
        assert op is not None
        if op.name == "arith.constant":
            return lambda _: self._bodies.constant(op.attributes["value"].get_splat_value())
        if op.name == "tensor.empty":
            return lambda _: self._bodies.zero(element)
        if op.name == "tensor.insert_slice":
            return lambda place: self._inserted(op, place)
        if structured := as_structured(op):
            read = self._bodies.elementwise if structured.is_elementwise else self._bodies.reduced
            return lambda place: read(
                structured, dict(zip(structured.init.axes, place, strict=True))
            )
        return lambda place: self.element(op.operands[0], self._viewed(op, place))

    def _recall(self, value: ir.Value, place: Place, define: Callable[[Place], Node]) -> Node:
        """Reads an element from its row in the scratch, which `define` fills."""
        axes, shape = self._kept[value], shape_of(value)
        sizes = [shape[axis] for axis in axes]
        labels, strides = fresh_labels(sizes, ()), Strides.dense(sizes)
        swept = dict(zip(axes, map(Coordinate.of, labels), strict=True))
        term = define(tuple(swept.get(axis, each) for axis, each in enumerate(place)))
        name = "arith.addf" if isinstance(term.type, ir.FloatType) else "arith.ori"
        loops = name, 0, tuple(filter(None, labels)), self._bodies.zero(term.type), (term,)
        row = self.builder.make(
            KeptRow, term.type, *loops, self.address(strides, (*swept.values(),))
        )
        address = self.address(strides, tuple(place[axis] for axis in axes))
        return self.builder.make(Recall, term.type, value, address, row)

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
            ((axis, size),), zero = cuts, self._bodies.zero(tensors.element_type(part))
            start, length = starts[axis], lengths[axis]
            # A short part at the end, as in a roll, is tested for after the rest.
            is_last = start.static and length.static and start.factor + length.factor == size.static
            if is_last and _is_most(start, size, False):
                limits = [Limit(place[axis], start)]
                return self.builder.choice(limits, rest, lambda: either(lambda: zero), True)
        return either(rest)


def _is_most(length: Extent, size: Extent, if_dynamic: bool) -> bool:
    """Whether a part is at least three quarters of an axis."""
    if length.static is None:
        return if_dynamic
    return 4 * length.factor >= 3 * (size.static or math.inf)
