"""Computes any tensor of a dispatch function at one place in a kernel's loops.

This is how epilogues, norms, masks and plain elementwise work all become vector code. A value
that is the same in every lane stays a scalar.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import TypeAlias

from tilewright.codegen.common import narrowing, vectors
from tilewright.codegen.common.bindings import Bindings, argument_of
from tilewright.codegen.common.matrix import Row, Run, lane_offsets, offset, total
from tilewright.mlir import arith, attributes, emit, extents, ir, memref, ops, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import ONE, ZERO, Extent, product, shape_of
from tilewright.mlir.scalars import integer
from tilewright.mlir.scatters import as_scatter
from tilewright.mlir.structured import (
    Axes,
    Operand,
    Structured,
    as_structured,
    convert_float,
    is_tensor,
)
from tilewright.mlir.views import RESHAPES, Dimension, Strides, View, view_of

Loop: TypeAlias = tuple[Hashable, ...]
"""The axes that one loop of the kernel runs over, outermost first. Any label names an axis."""


@dataclass(frozen=True)
class Coordinate:
    """Where along one axis of a tensor: an axis of the loops plus some offsets, or any index."""

    axis: Hashable = None
    offsets: tuple[Extent, ...] = ()
    index: ir.Value | None = None
    """A scalar, or a vector with an index for each lane."""


Place: TypeAlias = tuple[Coordinate, ...]


def place_of(axes: Axes) -> Place:
    return tuple(map(Coordinate, axes))


@dataclass(frozen=True)
class Point:
    bindings: Bindings
    sizes: Mapping[Hashable, Extent]
    """Of each axis."""
    indices: Mapping[Loop, Index] = field(default_factory=dict)
    lanes: Loop = ()
    run: Run | None = None
    """The indices of the loop `lanes` that a vector holds.

    If it is None, all values are scalars.
    """
    given: Mapping[ir.Value, ir.Value] = field(default_factory=dict)
    """What the kernel has computed of some tensors here, such as a contraction's accumulators."""
    fenced: Collection[ir.Value] = ()
    """Tensors that must be rounded before they are used, so that every pass gets the same bits."""
    assured: Collection[Strides] = ()
    """Bounds of padded views that the loops are known to stay within."""
    reads: list[Row] | None = None
    """Collects the rows from which vectors are loaded."""
    _known: dict[tuple[ir.Value, Place], ir.Value] = field(init=False, default_factory=dict)

    def extent(self, loop: Loop) -> Extent:
        return product(self.sizes[axis] for axis in loop)

    def length(self, loop: Loop) -> Index:
        return self.extent(loop).evaluate(self.bindings.size)

    def at(self, loop: Loop, where: Index | Run) -> Point:
        if isinstance(where, Run):
            return replace(self, lanes=loop, run=where)
        return replace(self, indices={**self.indices, loop: where})

    def knowing(self, values: Mapping[ir.Value, ir.Value]) -> Point:
        return replace(self, given={**self.given, **values})

    def hoisted(self, operand: Operand, loop: Loop) -> tuple[Point, list[Row]]:
        """A point that knows what the operand has in common along the loop, and the rows it reads.

        The operand must be computed with no branch. The vector that this emits is left unused.
        """
        reads: list[Row] = []
        probe = replace(self.at(loop, Run(Index(0), 2)), reads=reads)
        probe.vector(operand)
        places = Counter(value for value, _ in probe._known)
        scalars = {
            value: result
            for (value, _), result in probe._known.items()
            if places[value] == 1 and not isinstance(result.type, ir.VectorType)
        }
        return self.knowing(scalars), reads

    def spread(self, value: ir.Value) -> ir.Value:
        """The value in every lane, if the point is vectorized."""
        if self.run is None or isinstance(value.type, ir.VectorType):
            return value
        return vectors.splat(value, self.run.width)

    def evaluate(self, value: ir.Value, place: Place = ()) -> ir.Value:
        if value in self.given:
            return self.given[value]
        if place:
            sizes = zip(place, value.type.shape, strict=True)
            place = tuple(Coordinate() if size == 1 else each for each, size in sizes)
        if (value, place) not in self._known:
            result = self._compute(value, place)
            self._known[value, place] = vectors.fence(result) if value in self.fenced else result
        return self._known[value, place]

    def vector(self, operand: Operand) -> ir.Value:
        """Of an operand whose axes have this point's labels."""
        return self.spread(self.evaluate(operand.value, place_of(operand.axes)))

    def inside(self, op: Structured, loops: Mapping[int, Coordinate], wanted: ir.Value) -> ir.Value:
        """A value of the operation's body that does not depend on the old result."""
        local = {
            argument: self.evaluate(
                each.value, tuple(loops.get(x, Coordinate()) for x in each.axes)
            )
            for each, argument in zip(op.inputs, op.body.arguments, strict=False)
        }
        positions: dict[ir.Value, Coordinate] = {}

        def operand(value: ir.Value) -> ir.Value:
            return local[value] if value in local else self.evaluate(value)

        for inner in ops.operations(op.body)[:-1]:
            if wanted in local:
                break
            if inner.name == "linalg.index":
                positions[inner.result] = loops[attributes.get(inner, "dim")]
                results = [self._index(positions[inner.result])]
            elif inner.name == "tensor.extract":
                unused, (source, *indices) = dict(positions), inner.operands
                place = [unused.pop(x, None) or Coordinate(index=operand(x)) for x in indices]
                results = [self.evaluate(source, tuple(place))]
            else:
                results = self.apply(inner, [operand(each) for each in inner.operands])
            local.update(zip(inner.results, results, strict=True))
        return operand(wanted)

    def call(self, body: ir.Block, *arguments: ir.Value) -> ir.Value:
        """What a block of scalar operations yields."""
        local = dict(zip(body.arguments, arguments, strict=True))
        *work, end = ops.operations(body)
        for op in work:
            operands = [local[x] if x in local else self.evaluate(x) for x in op.operands]
            local.update(zip(op.results, self.apply(op, operands), strict=True))
        return local[end.operands[0]]

    def apply(self, op: ir.Operation, operands: Sequence[ir.Value]) -> list[ir.Value]:
        """A scalar operation, on vectors if any operand is one."""
        types, unit = [result.type for result in op.results], self.bindings.unit
        sides = [str(each.type) for each in (*op.operands, *op.results)]
        if op.name == "arith.truncf" and sides == ["f32", "bf16"]:
            return [self.bindings.to_bf16(operands[0])]
        if op.name in ("arith.fptoui", "arith.fptosi") and sides == ["f32", "i8"] and unit:
            rounding = ops.producer(operands[0], "math.roundeven")
            if rounding and isinstance(operands[0].type, ir.VectorType):
                return [narrowing.to_bytes(rounding.operands[0], op.name.endswith("ui"), unit)]
        if op.name.endswith("itofp") and sides[1] == "bf16":  # IREE's SPIR-V cannot do it at once
            wide = vectors.like(operands[0], ir.F32Type.get())
            return [vectors.round_to_bf16(ir.Operation.create(op.name, [wide], operands).result)]
        if op.name == "arith.extf" and tensors.is_float8(op.operands[0].type):
            return [convert_float(vectors.to_f32(operands[0]), types[0])]
        shapes = [each.type.shape for each in operands if isinstance(each.type, ir.VectorType)]
        if shapes:
            operands = [self.spread(each) for each in operands]
            types = [ir.VectorType.get(shapes[0], each) for each in types]
        settings = {name: op.attributes[name] for name in op.attributes}
        return list(
            ir.Operation.create(op.name, types, operands, settings, loc=op.location).results
        )

    def store(self, result: ir.Value, axes: Axes) -> None:
        """Computes a result of the function here, and writes it.

        A scatter has its updates' axes.
        """
        place, scatter = place_of(axes), as_scatter(ops.producer(result))
        if scatter is None:
            self._put(self.evaluate(result, place), result, place)
            return
        value, outer = self.evaluate(scatter.updates, place), place[: scatter.rows.type.rank]
        number = self.evaluate(scatter.rows, outer)
        index = arith.index_cast(vectors.like(number, ir.IndexType.get()), number)
        target = (Coordinate(index=index), *place[len(outer) :])
        for _ in emit.when(scatter.gate is None or self.evaluate(scatter.gate, outer)):
            if scatter.accumulates:
                old = replace(self).evaluate(scatter.target, target)
                value = self.call(ops.body(scatter.op), value, old)
            self._put(value, scatter.target, target)

    def _put(self, value: ir.Value, tensor: ir.Value, place: Place) -> None:
        value = self.spread(value)
        if tensors.element_type(value) == integer(1):  # which takes a byte in memory
            value = arith.extui(vectors.like(value, integer(8)), value)
        row = self.row(self.bindings.buffer(tensor), Strides.dense(shape_of(tensor)), place)
        if self.run is None:
            memref.store(value, row.buffer, [row.base.value])
        else:
            row.store(self.run, value)

    def row(self, buffer: ir.Value | None, strides: Strides, place: Place) -> Row:
        """What the strides give at the place, as a function of the lane."""
        sizes = self.bindings.size
        base, scattered = total(strides.offsets, sizes), []
        followed: dict[Hashable, Sequence[tuple[Extent, Extent]]] = {}
        for dimension, each in zip(strides.axes, place, strict=True):
            if dimension.is_constant:
                continue
            if each.index is None and dimension.stride:
                base += total((x * dimension.stride for x in each.offsets), sizes)
                followed[each.axis] = [(self.sizes.get(each.axis, ONE), dimension.stride)]
            elif each.index is None and not each.offsets:
                followed[each.axis] = dimension.axes
            elif isinstance((index := self._index(each)).type, ir.VectorType):
                scattered.append(lane_offsets(dimension, index, sizes))
            else:
                base += offset(dimension, Index(index), sizes)

        def along(loop: Loop) -> Dimension:
            parts = (followed.get(axis, [(self.sizes[axis], ZERO)]) for axis in loop)
            return Dimension.over(each for part in parts for each in part)

        for loop, position in self.indices.items():
            base += offset(along(loop), position, sizes)
        extra = reduce(arith.addi, scattered) if scattered else None
        return Row(buffer, base, along(self.lanes), sizes, extra)

    def _compute(self, value: ir.Value, place: Place) -> ir.Value:
        op = ops.producer(value)
        if not is_tensor(value):
            if op is None:
                return self.bindings.scalar(value)
            return self.apply(op, [self.evaluate(each) for each in op.operands])[0]
        view = view_of(value)
        if argument_of(view.base):
            return self._read(view, place)
        assert op is not None
        if op.name == "arith.constant":
            splat = op.attributes["value"].get_splat_value()
            return arith.ConstantOp(splat.type, splat).result
        if op.name == "tensor.empty":
            return tensors.zero(tensors.element_type(value))
        if op.name == "tensor.insert_slice":
            return self._choose_part(op, place)
        if op.name in (*RESHAPES, "tensor.extract_slice"):
            coordinates = view.coordinates
            assert coordinates is not None, op
            return self.evaluate(view.base, tuple(self._along(x, place) for x in coordinates))
        elementwise = as_structured(op)
        assert elementwise is not None, op
        loops = dict(zip(elementwise.init.axes, place, strict=True))
        loops.pop(None, None)
        return self.inside(elementwise, loops, elementwise.yielded)

    def _along(self, strides: Strides, place: Place) -> Coordinate:
        """The coordinate that the strides give at the place."""
        moving = [x for x in zip(strides.axes, place, strict=True) if not x[0].is_constant]
        if len(moving) == 1 and moving[0][0].stride == ONE and not strides.offsets:
            return moving[0][1]
        return Coordinate(index=self._value_of(self.row(None, strides, place)))

    def _read(self, view: View, place: Place) -> ir.Value:
        element = tensors.element_type(view.base)

        def load(point: Point) -> ir.Value:
            row = point.row(self.bindings.buffer(view.base), view.address, place)
            loaded = row.scalar(0) if point.run is None or row.is_constant else row.load(point.run)
            if self.reads is not None and not row.is_constant:
                self.reads.append(row)
            if tensors.element_type(loaded) == element:
                return loaded
            return arith.trunci(vectors.like(loaded, element), loaded)

        tested = [bound for bound in view.bounds if bound[0] not in self.assured]
        limits = [(self.row(None, each, place), limit) for each, limit in tested]
        return self._within(limits, element, load, lambda point: point.evaluate(view.padding))

    def _choose_part(self, op: ir.Operation, place: Place) -> ir.Value:
        """For a concatenation or a padding."""
        part, whole = op.operands[0], op.operands[1]
        starts, lengths, _ = extents.window(op)
        inner, limits = [], []
        for each, start, length, size in zip(place, starts, lengths, shape_of(whole), strict=True):
            if start != ZERO:
                each = replace(each, offsets=(*each.offsets, -start))
            if (start, length) != (ZERO, size):
                limits.append((self._position(each), length, each.offsets))
            inner.append(each)
        return self._within(
            [(self._first_lane(row, [limit, *offsets]), limit) for row, limit, offsets in limits],
            tensors.element_type(part),
            lambda point: point.evaluate(part, tuple(inner)),
            lambda point: point.evaluate(whole, place),
        )

    def _first_lane(self, position: Row, edges: Sequence[Extent]) -> Row:
        """If no boundary can fall inside a vector, only its first lane needs to be tested."""
        run = self.run
        if (
            run
            and position.is_contiguous(run.width)
            and not any(x.factor % run.width for x in edges)
        ):
            return replace(position, base=position.address(run.start), columns=Dimension.over([]))
        return position

    def _within(
        self,
        limits: Sequence[tuple[Row, Extent]],
        element: ir.Type,
        inside: Callable[[Point], ir.Value],
        outside: Callable[[Point], ir.Value],
    ) -> ir.Value:
        """`inside` where each position is below its limit. It touches no memory elsewhere."""
        tests = [self._is_below(self._value_of(row), limit) for row, limit in limits]
        masks = [each for each in tests if isinstance(each.type, ir.VectorType)]
        conditions = [each for each in tests if each not in masks]

        def by_lane(point: Point) -> ir.Value:
            if not masks or point.run is None:
                return inside(point)
            mask = reduce(arith.andi, masks)
            chosen = inside(replace(point, run=point.run.where(mask)))
            return arith.select(mask, point.spread(chosen), point.spread(outside(point)))

        if not conditions:
            return by_lane(self)
        return emit.choose(
            reduce(arith.andi, conditions),
            lambda: self.spread(by_lane(replace(self))),
            lambda: self.spread(outside(replace(self))),
            element if self.run is None else vectors.vector_of(self.run.width, element),
        )

    def _is_below(self, position: ir.Value, limit: Extent) -> ir.Value:
        """Without sign, so that a negative position fails too. Every position fits 32 bits."""
        bound = limit.evaluate(self.bindings.size).value
        if isinstance(position.type, ir.VectorType):
            position, bound = (
                arith.index_cast(vectors.like(position, integer(32)), each)
                for each in (position, self.spread(bound))
            )
        return arith.cmpi(arith.CmpIPredicate.ult, position, bound)

    def _position(self, coordinate: Coordinate) -> Row:
        return self.row(None, Strides((), (Dimension(((ONE, ONE),)),)), (coordinate,))

    def _index(self, coordinate: Coordinate) -> ir.Value:
        if coordinate.index is not None:
            return coordinate.index
        return self._value_of(self._position(coordinate))

    def _value_of(self, row: Row) -> ir.Value:
        return row.base.value if self.run is None or row.is_constant else row.addresses(self.run)
