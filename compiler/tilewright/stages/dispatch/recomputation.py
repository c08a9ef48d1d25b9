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

# A kernel that waits for memory has time for so many more instructions in each iteration.
_FREE_INSTRUCTIONS = 2
# Bounds the search for the operations that only one tensor needs.
_LARGEST_CONE = 48


@dataclass(frozen=True)
class Read:
    """One place at which a group reads a tensor, and the loops around that."""

    subscript: Subscript
    around: tuple[Labels, ...] = ()
    """Inside reductions: the result's axes around the outermost, and then the axes of each."""
    guarded: Labels | None = None
    """The long axes that are tested, if it lies in a part of a concatenation or a padding."""
    is_whole: bool = True
    """Whether the loops visit all of the tensor, and not a slice or some rows."""
    reduction: ir.Value | None = None
    """The result of the reduction in whose loops it lies."""

    @property
    def axes(self) -> Labels:
        return axes_of(self.subscript)

    @property
    def is_in_branch(self) -> bool:
        """Whether it cannot be computed before the test of a concatenation or a padding."""
        return self.guarded is not None and (not self.guarded or bool(self.guarded & self.axes))


@dataclass(frozen=True)
class Cone:
    """An operation, with those before it that nothing else needs.

    It is only explored when asked about, since most producers join a group whatever they cost.
    """

    op: ir.Operation
    can_join: Callable[[ir.Operation], bool]
    cycles_of: Callable[[ir.Operation], float]

    @cached_property
    def cycles(self) -> float:
        """The cycles that it takes for each element of its result."""
        elements, members = elements_of(self.op.result), self._explored[0]
        return sum(self.cycles_of(x) * min(1, elements_of(x.result) / elements) for x in members)

    @property
    def leaves(self) -> list[ir.Value]:
        """The tensors that it reads."""
        return self._explored[1]

    @cached_property
    def _explored(self) -> tuple[list[ir.Operation], list[ir.Value]]:
        members, leaves = [self.op], dict[ir.Value, None]()
        for member in members:  # grows on the way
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
        """If `unrolled` is given, only those axes are, and the loops stay in the result's order."""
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
        indices = set(indices_of(read.subscript))  # these are the user's own reads

        def visit(roots: Iterable[Node], at: Read) -> Iterator[tuple[ir.Value, Read]]:
            for node in postorder(roots, indices):
                if isinstance(node, Given) and is_tensor(node.value):
                    is_all = all(
                        x.terms or n == 1
                        for x, n in zip(node.subscript, node.value.type.shape, strict=True)
                    )
                    yield (
                        node.value,
                        replace(at, subscript=node.subscript, is_whole=at.is_whole and is_all),
                    )
                elif isinstance(node, Choice):
                    tested = axes_of(node.coordinates) - self._short
                    is_decided = all(x.axes and x.axes <= self._short for x in node.coordinates)
                    guarded = at.guarded if is_decided else tested.union(at.guarded or ())
                    yield from visit(node.deferred, replace(at, guarded=guarded, is_whole=False))
                elif isinstance(node, Reduction):
                    yield from visit(
                        node.deferred,
                        replace(at, around=(*self._around(at), node.binds), reduction=op.result),
                    )
                else:
                    yield from visit(node.deferred, at)

        is_whole = as_structured(op) is not None and not ops.walk(op, "tensor.extract")
        return visit(
            [self._reader(op).element(op.result, read.subscript)],
            replace(read, is_whole=read.is_whole and is_whole),
        )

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
        return max(
            0, cycles - self._elements * _FREE_INSTRUCTIONS * costs.instruction / costs.lanes
        )

    def _evaluations(self, value: ir.Value, reads: Sequence[Read]) -> int:
        """Counts the elements that are computed. Another pass over the same ones does not count."""
        counts: dict[Hashable, int] = {}
        shape = tensors.static_shape(value)
        for read in reads:
            short = sorted(read.axes & self._short, key=[*self._sizes].index)
            loops = {axis for level in self._around(read) for axis in level} - self._short
            count = self._length(loops)
            for each, size in zip(read.subscript, shape_of(value), strict=True):
                if any(
                    step.symbols for _, step in each.terms
                ):  # it follows the parts of a dynamic axis
                    count = count * estimate(size) // self._length(each.axes & loops)
            for positions in itertools.product(*(range(self._sizes[x].factor) for x in short)):
                subscript = [
                    x.substituted(dict(zip(short, positions, strict=True))) for x in read.subscript
                ]
                if all(
                    0 <= (x.static or 0) < (n or math.inf)
                    for x, n in zip(subscript, shape, strict=True)
                ):
                    key = tuple(_signature(each, positions) for each in subscript)
                    counts[key] = max(counts.get(key, 0), count)
        return sum(counts.values())

    def _reordering(self, reads: Sequence[Read]) -> tuple[Labels, float] | None:
        """Finds the axes whose loops, if outermost, let the reads be hoisted, and the price."""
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
        """Whether a read lies outside some of the loops."""
        return any(len(self._around(each)[0]) < len(self._order) for each in reads)

    def rely_on_hoisting(self, reads: Sequence[Read]) -> None:
        self._hoisted = [*self._hoisted, *(self._around(each)[0] for each in reads)]

    def parallel_iterations(self, read: Read) -> int:
        """Counts those around a read that threads can share. Short outermost axes can be loops."""
        leading = itertools.takewhile(lambda axis: axis not in self._order, self._sizes)
        return self._length(self._around(read)[0] | read.axes.intersection(leading))

    def _prefix(self, axes: Labels) -> Labels:
        """The fewest outermost loops that cover the axes."""
        last = max((at for at, axis in enumerate(self._order, 1) if axis in axes), default=0)
        return frozenset(self._order[:last])

    def _around(self, read: Read) -> tuple[Labels, ...]:
        """The loops in which a read is computed."""
        if read.is_in_branch:
            return read.around or (frozenset(self._order),)
        depth = max((at for at, x in enumerate(read.around) if at and x & read.axes), default=0)
        return read.around[: depth + 1] if depth else (self._prefix(read.axes),)

    def _is_gathered(self, read: Read) -> bool:
        """Whether an index from data changes from lane to lane."""
        lanes = {*self._innermost, *(axis for level in read.around[1:] for axis in level)}
        is_dense = any(each.axis in lanes for each in read.subscript[-2:])
        return not is_dense and any(
            x.axes & lanes for each in read.subscript for x in each.variables
        )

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
        total = 0.0
        for node in postorder(roots):
            total += (
                arithmetic_cycles(node, self._costs) * widest_bits(node) / (32 * self._costs.lanes)
            )
            if isinstance(node, Given) and any(each.variables for each in node.subscript[-1:]):
                total += self._costs.gather
            elif isinstance(node, Given | Reduction):
                term = self._cycles(node.deferred) + self._costs.instruction / self._costs.lanes
                total += term * self._length(node.binds) / (1 if node.binds else 2)
        return total


def traffic(value: ir.Value, costs: Costs) -> float:
    """Takes a dynamic tensor to be far. Where it is small, launches take the time in any case."""
    size = size_in_bytes(value)
    return costs.traffic(size) if value.type.has_static_shape else size / costs.far_bytes


@remembered
def _prices(_costs: Costs) -> dict[Hashable, float]:
    """Holds a price for each kind of operation, since every layer of a model has the same ones."""
    return {}


def _reader_of(op: ir.Operation, sizes: AxisSizes) -> Reader:
    """Makes a reader of the one operation, whose operands stay as they are."""
    result = op.result
    return Reader(sizes, lambda value: value != result)


def _signature(coordinate: Coordinate, positions: Sequence[int]) -> Hashable:
    """Is equal for coordinates that visit the same elements, whichever loops they follow."""
    if coordinate.variables:
        return coordinate, tuple(positions)
    return tuple(step for _, step in coordinate.terms), coordinate.offsets
