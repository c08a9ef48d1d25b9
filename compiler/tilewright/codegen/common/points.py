"""Computes any tensor of a dispatch function at one point of a kernel's loops.

This is how epilogues, norms, masks and plain elementwise work all become vector code. The tensor is
read as an expression, whose nodes are emitted in turn. One that is the same in every lane stays a
scalar.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import TypeAlias, cast

from tilewright.codegen.common import operations, vectors
from tilewright.codegen.common.bindings import Bindings
from tilewright.codegen.common.interleaving import load_interleaved
from tilewright.codegen.common.matrix import Row, Run, total
from tilewright.loops.accesses import along, field_of, is_interleaved, lane_stride
from tilewright.loops.coordinates import (
    Coordinate,
    Limit,
    Loop,
    RaggedAxis,
    Subscript,
    extent_of,
    subscript_of,
)
from tilewright.loops.expressions import (
    Apply,
    Choice,
    Constant,
    Given,
    KeptRow,
    Load,
    Node,
    Position,
    Raise,
    Rare,
    Recall,
    Reduction,
    Store,
    postorder,
)
from tilewright.loops.nests import movable
from tilewright.loops.reading import Reader
from tilewright.mlir import arith, emit, ir, memref, ops, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import ONE, Extent
from tilewright.mlir.scalars import Scalar
from tilewright.mlir.structured import Axes, Operand, convert_float
from tilewright.patterns.views import Dimension, Strides, offset

# An arm of a choice with more nodes than this is skipped when no lane takes it.
_WORTH_A_BRANCH = 12


Staged: TypeAlias = Mapping[ir.Value | KeptRow, tuple[ir.Value, Index]]
"""The tensors and rows in the scratch, each with its buffer and the index of its first element."""


@dataclass(frozen=True)
class Point:
    bindings: Bindings
    sizes: Mapping[Hashable, Extent]
    """The size of each axis, by its label."""
    indices: Mapping[Loop, Index] = field(default_factory=dict)
    lanes: Loop = ()
    run: Run | None = None
    """The indices of the loop `lanes` that a vector holds. If None, all values are scalars."""
    given: Mapping[ir.Value, ir.Value] = field(default_factory=dict)
    """The values here of the tensors that the kernel computes itself, such as accumulators."""
    held: Mapping[Node, ir.Value] = field(default_factory=dict)
    """The values of the nodes that outer loops have already computed."""
    assured: frozenset[Limit] = frozenset()
    """The limits that are known to hold here."""
    readers: dict[frozenset[ir.Value], Reader] = field(default_factory=dict)
    """A reader of expressions for each set of given tensors, shared by all points of a kernel."""
    staged: Staged = field(default_factory=dict)

    @cached_property
    def reader(self) -> Reader:
        if (given := frozenset(self.given)) not in self.readers:
            self.readers[given] = Reader(self.sizes, given.__contains__)
        return self.readers[given]

    @cached_property
    def _known(self) -> dict[Node, ir.Value]:
        return dict(self.held)

    @cached_property
    def _records(self) -> dict[Hashable, ir.Value]:
        """The interleaved elements that have been loaded here, whose other fields may follow."""
        return {}

    def extent(self, loop: Loop) -> Extent:
        return extent_of(loop, self.sizes)

    def length(self, loop: Loop) -> Index:
        """Returns a loop's length. If each lane has a segment of its own, that is the longest."""
        if not loop or not isinstance(loop[0], RaggedAxis):
            return self.extent(loop).evaluate(self.bindings.size)
        length = vectors.as_words(self.value(cast(Node, loop[0].length)))
        if self.run is None or not isinstance(length.type, ir.VectorType):
            return vectors.as_index(length)
        length = arith.select(self.run.mask(), length, vectors.constant(0, length))
        return vectors.as_index(vectors.fold(length, arith.maxsi))

    def at(self, loop: Loop, where: Index | Run) -> Point:
        held = {node: x for node, x in self.held.items() if node.axes.isdisjoint(loop)}
        indices = {other: x for other, x in self.indices.items() if {*other}.isdisjoint(loop)}
        if isinstance(where, Run):
            return replace(self, indices=indices, lanes=loop, run=where, held=held)
        return replace(self, indices={**indices, loop: where}, held=held)

    def without_lanes(self) -> Point:
        """Returns a point that computes only what is the same in every lane."""
        return replace(self, lanes=(), run=None)

    def knowing(self, values: Mapping[ir.Value, ir.Value]) -> Point:
        return replace(self, given={**self.given, **values})

    def holding(self, values: Mapping[Node, ir.Value] | None = None) -> Point:
        """Returns a point that passes these values, and all computed here, on to inner loops."""
        return replace(self, held={**self._known, **(values or {})})

    def assuring(self, limits: Iterable[Limit]) -> Point:
        return replace(self, held=dict(self._known), assured=self.assured.union(limits))

    def hoisted(self, operand: Operand, loop: Loop) -> tuple[Point, list[Row]]:
        """Computes what the operand has in common along the loop, and finds the rows it reads."""
        nodes = movable([self.reader.element(operand.value, subscript_of(operand.axes))])
        point = replace(self)
        point.values(each for each in nodes if each.axes.isdisjoint(loop))
        point = point.holding()
        loads = (
            x for x in nodes if isinstance(x, Load) and lane_stride(x.address, loop, self.sizes)
        )
        along_loop = replace(point, lanes=loop)
        return point, [along_loop.access(x) for x in loads]

    def spread(self, value: ir.Value) -> ir.Value:
        """Broadcasts the value to every lane, if the point is vectorized."""
        return value if self.run is None else vectors.spread(value, self.run.width)

    def evaluate(self, value: ir.Value, place: Subscript = ()) -> ir.Value:
        return self.value(self.reader.element(value, place))

    def vector(self, operand: Operand) -> ir.Value:
        """Computes an operand in every lane. Its axes must have this point's labels."""
        return self.spread(self.evaluate(operand.value, subscript_of(operand.axes)))

    def value(self, node: Node) -> ir.Value:
        return self.values([node])[0]

    def values(self, nodes: Iterable[Node]) -> list[ir.Value]:
        nodes, known = list(nodes), self._known
        for node in postorder(nodes, known):
            known[node] = self._emit(node)
        return [known[each] for each in nodes]

    def call(self, body: ir.Block, *arguments: ir.Value) -> ir.Value:
        """Inlines a block of scalar operations, and returns the value that it yields."""
        local = dict(zip(body.arguments, arguments, strict=True))
        *work, end = ops.operations(body)
        for op in work:
            operands = [local[x] if x in local else self.evaluate(x) for x in op.operands]
            settings = {name: op.attributes[name] for name in op.attributes}
            local[op.result] = operations.apply(
                self.bindings, op.name, op.result.type, operands, settings
            )
        return local[end.operands[0]]

    def store(self, result: ir.Value, axes: Axes) -> None:
        """Computes and writes a result of the function here. A scatter has its updates' axes."""
        self.write(self.reader.store(result, subscript_of(axes)))

    def write(self, store: Store) -> None:
        if isinstance(store, Raise):
            self._raise(store)
            return
        value = self.spread(self.value(store.value))
        row = self.access(store)
        for _ in emit.when(store.gate is None or self.value(store.gate)):
            if self.run is None:
                self._write_one(store, row.buffer, row.base, value)
            elif store.combine is None:
                row.store(self.run, vectors.as_stored(value))
            elif row.is_contiguous(self.run.width):
                row.store(self.run, self.call(store.combine, value, row.load(self.run)))
            else:  # two lanes may accumulate into one element
                base, offsets = row.apart(self.run)
                masks = vectors.lanes_of(self.run.mask()) if self.run.is_masked else None
                for lane, (at, each) in enumerate(
                    zip(*map(vectors.lanes_of, (offsets, value)), strict=True)
                ):
                    for _ in emit.when(masks is None or masks[lane]):
                        self._write_one(store, row.buffer, base + Scalar(at).to_index(), each)

    def _raise(self, store: Raise) -> None:
        assert store.gate is not None
        failed, value = self.values([store.gate, store.value])
        for _ in emit.when(vectors.rarely(self._in_any_lane(failed))):
            self._write_one(store, self.bindings.buffer(store.tensor), Index(0), value)

    def _in_any_lane(self, condition: ir.Value) -> ir.Value:
        if self.run is None or not isinstance(condition.type, ir.VectorType):
            return condition
        if self.run.is_masked:
            condition = arith.andi(condition, self.run.mask())
        if self.bindings.unit:
            return vectors.any_lane(condition)
        return reduce(arith.ori, vectors.lanes_of(condition))

    def _write_one(self, store: Store, buffer: ir.Value, address: Index, value: ir.Value) -> None:
        if store.combine is not None:
            value = self.call(store.combine, value, memref.load(buffer, [address.value]))
        memref.store(vectors.as_stored(value), buffer, [address.value])

    def row(self, buffer: ir.Value | None, strides: Strides, place: Subscript) -> Row:
        """Locates the element at these coordinates, as a row that is indexed by the lane."""
        return self.locate(buffer, self.reader.address(strides, place))

    def access(self, access: Load | Store) -> Row:
        if isinstance(access, Recall):
            return self._in_row(access.row, access.address)
        buffer, start = self.staged.get(access.tensor) or (self.bindings.buffer(access.tensor), 0)
        row = self.locate(buffer, access.address)
        return replace(row, base=row.base + start)

    def _in_row(self, kept: KeptRow, address: Coordinate) -> Row:
        """Locates an element of a kept row. If lanes run across rows, it is a whole vector."""
        buffer, start = self.staged[kept]
        row = self.locate(buffer, address)
        if self.run is None or kept.axes.isdisjoint(self.lanes):
            return replace(row, base=row.base + start)
        base = start + row.base * self.run.width - self.run.start
        return replace(row, base=base, columns=Dimension(((ONE, ONE),)))

    def locate(self, buffer: ir.Value | None, address: Coordinate) -> Row:
        """Locates an address as a row that is indexed by the lane. Unbound axes count as 0."""
        sizes, scattered = self.bindings.size, []
        base = total(address.offsets, sizes)
        for loop, position in self.indices.items():
            if not address.steps.keys().isdisjoint(loop):
                base += offset(along(address, loop, self.sizes), position, sizes)
        for index, step in ((x, step) for x, step in address.terms if isinstance(x, Node)):
            value, factor = self.value(index), step.evaluate(sizes)
            if isinstance(value.type, ir.VectorType):
                scattered.append(vectors.scaled(vectors.as_words(value), factor))
            else:
                base += vectors.as_index(value) * factor
        extra = reduce(arith.addi, scattered) if scattered else None
        return Row(buffer, base, along(address, self.lanes, self.sizes), sizes, extra)

    def test(self, limit: Limit) -> ir.Value:
        """Tests a limit. Returns a mask, or one truth value if all the lanes agree."""
        row = self.locate(None, limit.position)
        end = limit.end.evaluate(self.bindings.size)
        run = self.run
        if run is None or row.is_constant:
            position = row.base
        elif self._is_aligned(limit, row, run):
            position = row.address(run.start, run.skip)
        else:
            bound = vectors.splat(vectors.as_words(end.value), run.width)
            return arith.cmpi(arith.CmpIPredicate.ult, row.addresses(run), bound)
        # Without a sign, a negative position fails too.
        return arith.cmpi(arith.CmpIPredicate.ult, position.value, end.value)

    def _is_aligned(self, limit: Limit, row: Row, run: Run) -> bool:
        """Tells whether neither end of the limit can fall inside a vector."""
        steps = (step for axis, step in limit.position.terms if axis not in self.lanes)
        edges = (limit.end, *limit.position.offsets, *steps)
        is_plain = row.columns.stride == ONE and row.scattered is None
        return is_plain and not any(each.factor % run.width for each in edges)

    def accumulate(self, reduction: Reduction, total_: ir.Value) -> ir.Value:
        """Adds the reduction's term at this point to a total."""
        factors, of = self.values(reduction.factors), tensors.element_type(total_)
        if isinstance(reduction, KeptRow):
            self._keep(reduction, factors[0])
            return total_
        factors = [convert_float(each, of) for each in factors]
        if len(factors) == 2:
            return operations.apply(self.bindings, "math.fma", of, [*factors, total_])
        combined = operations.apply(self.bindings, reduction.combiner, of, [total_, *factors])
        for axis in (x for x in reduction.ragged if not x.length.axes.isdisjoint(self.lanes)):
            lengths = self.spread(vectors.as_words(self.value(cast(Node, axis.length))))
            position = self.spread(vectors.as_words(self.indices[axis,].value))
            is_inside = arith.cmpi(arith.CmpIPredicate.slt, position, lengths)
            combined = arith.select(is_inside, combined, total_)
        return combined

    def _keep(self, kept: KeptRow, term: ir.Value) -> None:
        row = self._in_row(kept, kept.address)
        if self.run is None or row.is_constant:
            memref.store(vectors.as_stored(term), row.buffer, [row.base.value])
        else:
            row.store(self.run, vectors.as_stored(self.spread(term)))

    def _emit(self, node: Node) -> ir.Value:
        match node:
            case Apply():
                operands = [self._known[each] for each in node.operands]
                location = self.reader.builder.locations.get(node)
                return operations.apply(
                    self.bindings, node.name, node.type, operands, dict(node.attributes), location
                )
            case Constant():
                is_integer = isinstance(node.value, int)
                value = ir.IntegerAttr.get(node.type, node.value) if is_integer else node.value
                return arith.constant(node.type, value)
            case Load():
                return self._load(node)
            case Given():
                return self.given.get(node.value) or self.bindings.scalar(node.value)
            case Position():
                return self._position(node)
            case Choice():
                return self._choose(node)
            case Rare():
                return self._choose_rarely(node)
        assert isinstance(node, Reduction)
        return self.holding()._reduce(node, node.over, self._like(node, self.value(node.start)))

    def _like(self, node: Node, value: ir.Value) -> ir.Value:
        """Broadcasts a value for the node if the node may differ from lane to lane."""
        return value if node.axes.isdisjoint(self.lanes) and not self.given else self.spread(value)

    def _type_of(self, node: Node) -> ir.Type:
        is_scalar = self.run is None or (node.axes.isdisjoint(self.lanes) and not self.given)
        return (
            node.type if is_scalar or not self.run else vectors.vector_of(self.run.width, node.type)
        )

    def _load(self, node: Load) -> ir.Value:
        row, run = self.access(node), self.run
        stride = lane_stride(node.address, self.lanes, self.sizes) if self.bindings.unit else None
        if run is None or row.is_constant:
            loaded = row.scalar(0)
        elif stride and is_interleaved(stride):
            field_ = field_of(node.tensor, node.address, stride)
            key = node.tensor, stride, field_ is None, node.address - Coordinate.at(field_ or 0)
            loaded = load_interleaved(row, run, stride, field_, self._records, key)
        else:
            loaded = row.load(run)
        if tensors.element_type(loaded) == node.type:
            return loaded
        return arith.trunci(vectors.like(loaded, node.type), loaded)

    def _position(self, node: Position) -> ir.Value:
        row, divisor = self.locate(None, node.coordinate), node.divisor.evaluate(self.bindings.size)
        if self.run is None or row.is_constant:
            return vectors.as_words((row.base // divisor.max(1)).value)
        positions = row.addresses(self.run)
        return positions if node.divisor == ONE else vectors.divide(positions, divisor)

    def _choose(self, node: Choice) -> ir.Value:
        """Emits a choice between two arms. Reads no memory for the first where a limit fails."""
        tests = [self.test(each) for each in node.limits if each not in self.assured]
        if not tests:
            return self.value(node.inside)
        masks = [each for each in tests if isinstance(each.type, ir.VectorType)]
        conditions, of = [each for each in tests if each not in masks], self._type_of(node)

        def outside() -> ir.Value:
            return self._like(node, self.holding().value(node.outside))

        def inside() -> ir.Value:
            point = self.assuring(node.limits)
            if not masks or self.run is None:
                return self._like(node, point.value(node.inside))
            mask, other = reduce(arith.andi, masks), outside()
            point = replace(point, run=self.run.where(mask))

            def blended() -> ir.Value:
                return arith.select(mask, self.spread(point.value(node.inside)), other)

            nodes = len([*postorder([node.inside], self._known)])
            if not self.bindings.unit or nodes <= _WORTH_A_BRANCH:
                return blended()
            return emit.choose(vectors.any_lane(mask), blended, lambda: other, of)

        if not conditions:
            return inside()
        return emit.choose(reduce(arith.andi, conditions), inside, outside, of)

    def _choose_rarely(self, node: Rare) -> ir.Value:
        condition, usual = self._known[node.condition], self._like(node, self._known[node.usual])

        def blended() -> ir.Value:
            operands = [condition, usual, self.holding().value(node.rare)]
            return operations.apply(self.bindings, "arith.select", node.type, operands)

        is_taken = self._in_any_lane(arith.xori(condition, vectors.constant(1, condition)))
        is_taken = vectors.rarely(is_taken) if self.bindings.unit else is_taken
        return emit.choose(is_taken, blended, lambda: usual, usual.type)

    def _reduce(self, node: Reduction, axes: Sequence[Hashable], total_: ir.Value) -> ir.Value:
        """Runs a reduction in plain loops, where no schedule has given it others."""
        if not axes:
            return self.accumulate(node, total_)

        def step(index: Index, totals: list[ir.Value]) -> list[ir.Value]:
            return [self.at((axes[0],), index)._reduce(node, axes[1:], totals[0])]

        return emit.accumulate(0, self.length((axes[0],)), 1, [total_], step)[0]
