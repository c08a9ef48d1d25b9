"""Prices the two ways to give a group a tensor: computing it at each read, or storing it once.

The loops of the group are not chosen yet. The estimate assumes those that the scheduler would try:
short axes unrolled, and each value computed in the outermost loop that its axes allow.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from tilewright.loops.coordinates import (
    AxisSizes,
    Coordinate,
    Subscript,
    axes_of,
    estimate,
    subscript_of,
)
from tilewright.loops.cost_model import (
    CostModel,
    arithmetic_cycles,
    elements_of,
    size_in_bytes,
    widest_bits,
)
from tilewright.loops.expressions import Choice, Given, Node, Reduction, indices_of, postorder
from tilewright.loops.fusion import short_axes
from tilewright.loops.nests import CHAINS
from tilewright.loops.reading import Reader
from tilewright.mlir import ir, ops, tensors
from tilewright.mlir.extents import ONE, Extent, shape_of
from tilewright.mlir.memo import remembered
from tilewright.mlir.structured import as_structured, is_tensor
from tilewright.targets.costs import Costs

Labels = frozenset[Hashable]

# A kernel that is bound by memory can run this many more instructions per iteration for free.
_FREE_INSTRUCTIONS = 2
# Bounds the search for the operations that only one tensor needs.
_LARGEST_CONE = 48


@dataclass(frozen=True)
class Read:
    """One subscript at which a group reads a tensor, and the loops around that read."""

    subscript: Subscript
    around: tuple[Labels, ...] = ()
    """The loops around a read in reductions: the result's axes, then each reduction's, inward."""
    guarded: Labels | None = None
    """The long axes that an enclosing concatenation or padding tests, or None outside any."""
    is_whole: bool = True
    """Whether the loops visit all of the tensor, as opposed to a slice or some rows."""
    reduction: ir.Value | None = None
    """The result of the reduction whose loops contain the read."""

    @property
    def axes(self) -> Labels:
        return axes_of(self.subscript)

    @property
    def is_in_branch(self) -> bool:
        """Whether the read cannot be hoisted above the test of a concatenation or a padding."""
        return self.guarded is not None and (not self.guarded or bool(self.guarded & self.axes))


@dataclass(frozen=True)
class Cone:
    """An operation, with the producers that only it needs, directly or indirectly. They are found
    lazily, since most producers join a group whatever they cost."""

    op: ir.Operation
    can_join: Callable[[ir.Operation], bool]
    cycles_of: Callable[[ir.Operation], float]

    @cached_property
    def cycles(self) -> float:
        """The cycles of all the cone's operations for each element of its result."""
        elements, members = elements_of(self.op.result), self._explored[0]
        return sum(self.cycles_of(x) * min(1, elements_of(x.result) / elements) for x in members)

    @property
    def leaves(self) -> list[ir.Value]:
        """The tensors that the cone reads from outside."""
        return self._explored[1]

    @cached_property
    def _explored(self) -> tuple[list[ir.Operation], list[ir.Value]]:
        members, leaves = [self.op], dict[ir.Value, None]()
        for member in members:  # the list grows during the loop
            for value in filter(is_tensor, ops.all_operands(member)):
                producer = ops.producer(value)
                if (producer and producer in members) or ops.producer(value, "tensor.empty"):
                    continue
                is_own = producer is not None and all(x in members for x in ops.users(value))
                if producer and is_own and len(members) < _LARGEST_CONE and self.can_join(producer):
                    members.append(producer)
                    leaves.pop(value, None)
                else:
                    leaves[value] = None
        return members, list(leaves)


class Estimates:
    def __init__(self, sizes: AxisSizes, costs: Costs, unrolled: Labels | None) -> None:
        """`unrolled` fixes the unrolled axes and the loop order. None leaves both open."""
        self._sizes, self._costs, self._may_reorder = sizes, costs, unrolled is None
        self._length = CostModel(sizes, costs).length
        self._short = frozenset(short_axes(sizes)) if unrolled is None else unrolled
        self._order = [x for x, size in sizes.items() if size != ONE and x not in self._short]
        self._innermost = self._order[-1:]
        self._hoisted: list[Labels] = []
        """The sets of axes that must stay outermost, since a value is computed in their loops."""
        self._elements = self._length(sizes)
        self._reader = cache(partial(_reader_of, sizes=sizes))
        self.cycles_of = cache(self._cycles_of)

    def reads(self, op: ir.Operation, read: Read) -> Iterator[tuple[ir.Value, Read]]:
        """Lists what the operation reads for one read of its result."""
        indices = set(indices_of(read.subscript))  # these indices are read by the user, not by `op`

        def visit(roots: Iterable[Node], at: Read) -> Iterator[tuple[ir.Value, Read]]:
            for node in postorder(roots, indices):
                if isinstance(node, Given) and is_tensor(node.value):
                    sizes = zip(node.subscript, node.value.type.shape, strict=True)
                    is_whole = at.is_whole and all(x.terms or n == 1 for x, n in sizes)
                    yield node.value, replace(at, subscript=node.subscript, is_whole=is_whole)
                elif isinstance(node, Choice):
                    tested = axes_of(node.coordinates) - self._short
                    is_decided = all(x.axes and x.axes <= self._short for x in node.coordinates)
                    guarded = at.guarded if is_decided else tested.union(at.guarded or ())
                    yield from visit(node.deferred, replace(at, guarded=guarded, is_whole=False))
                elif isinstance(node, Reduction):
                    around = *self._around(at), node.binds
                    yield from visit(node.deferred, replace(at, around=around, reduction=op.result))
                else:
                    yield from visit(node.deferred, at)

        is_whole = as_structured(op) is not None and not ops.walk(op, "tensor.extract")
        element = self._reader(op).element(op.result, read.subscript)
        return visit([element], replace(read, is_whole=read.is_whole and is_whole))

    def best_order(
        self, value: ir.Value, reads: Sequence[Read], cone: Cone
    ) -> tuple[Estimates, float]:
        """Prices computing a tensor at its reads, in the present order of loops or a better one.

        Returns the estimates for that order, and the cycles beyond those of computing it once.
        """
        repeated = self._repeated(value, reads, cone)
        if repeated and (reordering := self._reordering(reads)):
            other = copy.copy(self)
            other._order = sorted(self._order, key=lambda axis: axis not in reordering[0])
            if (cycles := other._repeated(value, reads, cone) + reordering[1]) < repeated:
                return other, cycles
        return self, repeated

    def _repeated(self, value: ir.Value, reads: Sequence[Read], cone: Cone) -> float:
        costs, elements = self._costs, elements_of(value)
        again = max(0, self._evaluations(value, reads) - elements)
        gathered = self._evaluations(value, [each for each in reads if self._is_gathered(each)])
        if not again and not gathered:
            return 0
        large = sum(2 * elements_of(each) > elements for each in cone.leaves)
        loads = max(0, len(cone.leaves) - 1) * costs.instruction / costs.lanes
        cycles = again * (cone.cycles + loads) + gathered * max(0, large - 1) * costs.gather
        free = self._elements * _FREE_INSTRUCTIONS * costs.instruction / costs.lanes
        return max(0, cycles - free)

    def _evaluations(self, value: ir.Value, reads: Sequence[Read]) -> int:
        """Counts the elements that the reads compute. A second pass over the same ones is free."""
        counts: dict[Hashable, int] = {}
        shape = tensors.static_shape(value)
        for read in reads:
            short = sorted(read.axes & self._short, key=[*self._sizes].index)
            loops = {axis for level in self._around(read) for axis in level} - self._short
            count = self._length(loops)
            for each, size in zip(read.subscript, shape_of(value), strict=True):
                if any(step.symbols for _, step in each.terms):  # it is split from a dynamic axis
                    count = count * estimate(size) // self._length(each.axes & loops)
            for positions in itertools.product(*(range(self._sizes[x].factor) for x in short)):
                fixed = dict(zip(short, positions, strict=True))
                subscript = [each.substituted(fixed) for each in read.subscript]
                bounds = zip(subscript, shape, strict=True)
                if all(0 <= (x.static or 0) < (n or math.inf) for x, n in bounds):
                    key = tuple(_signature(each, positions) for each in subscript)
                    counts[key] = max(counts.get(key, 0), count)
        return sum(counts.values())

    def _reordering(self, reads: Sequence[Read]) -> tuple[Labels, float] | None:
        """Finds the axes to move outermost to let the reads be hoisted, and the cost of that."""
        wanted = {each.axes - self._short for each in reads if each.axes <= set(self._sizes)}
        if not self._may_reorder or len(wanted) != 1:
            return None
        (axes,) = wanted
        moved = self._prefix(axes) - axes
        if not moved or not all(each <= axes or axes <= each for each in self._hoisted):
            return None
        costs, streams = self._costs, self._length(moved)
        if streams <= costs.streams:
            return axes, 0
        stays_near = streams * CHAINS * 4 * costs.lanes <= costs.cache_bytes
        return axes, costs.traffic(4 * self._elements) * (0.25 if stays_near else 2)

    def hoists(self, reads: Sequence[Read]) -> bool:
        """Whether any of the reads is hoisted out of some loop."""
        return any(len(self._around(each)[0]) < len(self._order) for each in reads)

    def rely_on_hoisting(self, reads: Sequence[Read]) -> None:
        self._hoisted = [*self._hoisted, *(self._around(each)[0] for each in reads)]

    def parallel_iterations(self, read: Read) -> int:
        """Counts the iterations around a read that threads can share, even on short axes."""
        leading = itertools.takewhile(lambda axis: axis not in self._order, self._sizes)
        return self._length(self._around(read)[0] | read.axes.intersection(leading))

    def _prefix(self, axes: Labels) -> Labels:
        """Returns the shortest outer part of the loop order that includes the axes."""
        last = max((at for at, axis in enumerate(self._order, 1) if axis in axes), default=0)
        return frozenset(self._order[:last])

    def _around(self, read: Read) -> tuple[Labels, ...]:
        """Returns the loops in which a read is computed after hoisting, in the form of `around`."""
        if read.is_in_branch:
            return read.around or (frozenset(self._order),)
        depth = max((at for at, x in enumerate(read.around) if at and x & read.axes), default=0)
        return read.around[: depth + 1] if depth else (self._prefix(read.axes),)

    def _is_gathered(self, read: Read) -> bool:
        """Whether an index from data changes from lane to lane."""
        lanes = {*self._innermost, *(axis for level in read.around[1:] for axis in level)}
        is_dense = any(each.axis in lanes for each in read.subscript[-2:])
        return not is_dense and any(x.axes & lanes for x in indices_of(read.subscript))

    def _cycles_of(self, op: ir.Operation) -> float:
        """Prices the operation alone, for each element of its result."""
        names = tuple(each.name for each in ops.walk(op))
        key = op.name, names, op.attributes.get("indexing_maps"), *(x.type for x in op.operands)
        if key not in (known := _prices(self._costs)):
            sizes = dict[Hashable, Extent](enumerate(shape_of(op.result)))
            element = _reader_of(op, sizes).element(op.result, subscript_of(tuple(sizes)))
            known[key] = self._cycles([element])
        return known[key]

    def _cycles(self, roots: Iterable[Node]) -> float:
        """Prices the expressions for each element."""
        costs, total = self._costs, 0.0
        for node in postorder(roots):
            total += arithmetic_cycles(node, costs) * widest_bits(node) / (32 * costs.lanes)
            if isinstance(node, Given) and any(each.variables for each in node.subscript[-1:]):
                total += costs.gather
            elif isinstance(node, Given | Reduction):
                term = self._cycles(node.deferred) + costs.instruction / costs.lanes
                total += term * self._length(node.binds) / (1 if node.binds else 2)
        return total


def traffic(value: ir.Value, costs: Costs) -> float:
    """Prices one pass over a tensor. A dynamic one is assumed to be out of cache, since at small
    sizes the launches dominate anyway."""
    size = size_in_bytes(value)
    return costs.traffic(size) if value.type.has_static_shape else size / costs.far_bytes


@remembered
def _prices(_costs: Costs) -> dict[Hashable, float]:
    """Returns the cache of prices by kind of operation, which a model's equal layers share."""
    return {}


def _reader_of(op: ir.Operation, sizes: AxisSizes) -> Reader:
    """Makes a reader that translates only this operation, with its operands as `Given` leaves."""
    result = op.result
    return Reader(sizes, lambda value: value != result)


def _signature(coordinate: Coordinate, positions: Sequence[int]) -> Hashable:
    """Returns a key that is equal for coordinates that visit the same elements in any loops."""
    if coordinate.variables:
        return coordinate, tuple(positions)
    return tuple(step for _, step in coordinate.terms), coordinate.offsets
