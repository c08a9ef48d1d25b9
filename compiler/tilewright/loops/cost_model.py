"""Estimates the cycles of a loop nest on one core, from the target's table of costs.

An iteration takes the longer of two times: that to issue its instructions, and that of its longest
dependency chain. Register spills add to it, and so do accesses that jump through memory. Memory
traffic that is the same for every schedule is left out.
"""

import math
from collections.abc import Collection, Container, Hashable, Iterable, Sequence
from functools import cache, partial

from tilewright.loops.accesses import along, is_interleaved, lane_stride, records
from tilewright.loops.coordinates import AxisSizes, Coordinate, Loop, estimate, size_of
from tilewright.loops.expressions import (
    FENCE,
    Apply,
    Choice,
    Load,
    Node,
    Position,
    Raise,
    Recall,
    Reduction,
    number_of,
    postorder,
)
from tilewright.loops.nests import Bundle, Level, vector_level
from tilewright.mlir import ir, tensors
from tilewright.mlir.extents import product, shape_of
from tilewright.mlir.memo import query, remembered
from tilewright.targets.costs import Costs
from tilewright.targets.table import CACHE_LINE

_DIVISIONS = ("arith.divf", "math.sqrt")
# The instruction counts of the operations that do not become exactly one instruction.
_INSTRUCTIONS = {
    **dict.fromkeys([FENCE, "arith.bitcast", "arith.negf"], 0),
    **dict.fromkeys(["arith.maximumf", "arith.minimumf", "arith.muli", "arith.truncf"], 2),
    **dict.fromkeys([f"arith.{name}{sign}i" for name in ("div", "rem") for sign in "su"], 8),
    "math.exp": 18,
    "math.tanh": 24,
}
# The overheads of an iteration (count, compare, branch) and of a loop (setup, mispredicted exit).
_ITERATION_CYCLES, _LOOP_CYCLES = 1.0, 4.0
# The registers that a loop's constants and temporaries take.
_RESERVED_REGISTERS = 4
# Each vector in an iteration adds this share to its cost, as a penalty for the larger code.
_PRICE_OF_CODE = 0.02
_L1_LINES = 256


@query
def elements_of(tensor: ir.Value) -> int:
    return estimate(product(shape_of(tensor)))


def size_in_bytes(tensor: ir.Value) -> int:
    return elements_of(tensor) * tensors.byte_width(tensors.element_type(tensor))


def has_cheap_reciprocal(divisor: float | None, of: ir.Type) -> bool:
    """Whether a division by a constant should become multiplications, none of which can overflow.
    Powers of two are left to LLVM, which needs only one multiplication for them."""
    is_moderate = divisor is not None and 1 < abs(divisor) < 2.0**32
    return is_moderate and abs(math.frexp(divisor or 1)[0]) != 0.5 and isinstance(of, ir.F32Type)


def arithmetic_cycles(node: Node, costs: Costs) -> float:
    """Returns a node's cycles per vector register of its result or of its widest operand."""
    if not isinstance(node, Apply):
        return 2 * costs.instruction * isinstance(node, Position | Choice)
    if node.name == "arith.divf" and has_cheap_reciprocal(number_of(node.operands[1]), node.type):
        return 4 * costs.instruction
    if node.name in _DIVISIONS:
        return costs.division * costs.lanes
    return _INSTRUCTIONS.get(node.name, 1) * costs.instruction


def widest_bits(node: Node) -> int:
    return max(_bits(each.type) for each in (node, *node.operands))


@remembered
def _bits(of: ir.Type) -> int:
    return 64 if isinstance(of, ir.IndexType) else max(of.width, 8)


class CostModel:
    """Prices loop nests. In its methods, `outer` has the enclosing levels, outermost first,
    `around` has those and the current level, and `done` has the nodes that are already computed."""

    def __init__(self, sizes: AxisSizes, costs: Costs, large_tensors: int = 1) -> None:
        """`large_tensors` counts the tensors that exceed the cache and share the prefetchers."""
        self.sizes, self.costs = sizes, costs
        self._streams = costs.streams / max(1, large_tensors)
        self._bytes_of, self._bits_of = cache(size_in_bytes), cache(widest_bits)
        self._arithmetic = cache(partial(arithmetic_cycles, costs=costs))
        self._loads: dict[Hashable, float] = {}

    def length(self, loop: Iterable[object]) -> int:
        return math.prod(estimate(size_of(axis, self.sizes)) for axis in loop)

    def nest(
        self,
        levels: Sequence[Level],
        outer: Sequence[Level],
        done: Collection[Node],
        totals: Sequence[Reduction] = (),
    ) -> float:
        """Prices one run of the nested levels, of which the last accumulates the `totals`."""
        level, *inner = levels
        around = [*outer, level]
        cycles = self.iteration(around, done, () if inner else totals)
        cycles += self.nest(inner, around, {*done, *level.nodes}, totals) if inner else 0
        if not level.loop:
            return cycles
        price = 1 + _PRICE_OF_CODE * level.vectors
        return self.trips(around) * (cycles + _ITERATION_CYCLES) * price + _LOOP_CYCLES

    def bundle(self, bundle: Bundle, outer: Sequence[Level], done: Collection[Node]) -> float:
        cycles = self.nest(bundle.levels, outer, done, bundle.reductions)
        if not bundle.is_along:
            return cycles
        # The final horizontal reduction takes a shuffle and an operation for each halving of the
        # lanes. Those of several totals overlap.
        halvings = math.log2(self.costs.lanes * bundle.levels[-1].vectors)
        issue = 4 * self.costs.instruction * len(bundle.reductions)
        return cycles + halvings * max(self.costs.latency, issue)

    def trips(self, around: Sequence[Level]) -> float:
        """Counts the last level's iterations. A partial one counts by the registers it fills."""
        level, length = around[-1], self._span(around)
        if level.block or level.rows > 1:
            return math.ceil(length / (level.block or level.rows))
        if not level.vectors:
            return length
        return max(1, math.ceil(length / self.costs.lanes) / level.vectors)

    def iteration(
        self, around: Sequence[Level], done: Collection[Node], totals: Sequence[Reduction] = ()
    ) -> float:
        """Prices one iteration of the last level, with its reductions but without deeper levels."""
        level, costs = around[-1], self.costs
        known = {*done, *level.nodes}
        nodes = [x for x in level.steps if isinstance(x, Node)]
        issue = sum(self._node(each, around, known) for each in nodes) + self._stores(around)
        issue += sum(
            2 * costs.instruction * self._registers(each.factors[0], around) for each in totals
        )
        chain = self._longest_chain(nodes) * costs.latency
        overlap = max(1, costs.window * costs.instruction / (issue or 1))
        issue += self._spills(nodes, totals, around)
        own = max(issue, chain / overlap, costs.latency * bool(totals))
        passes = sum(self.bundle(each, around, known) for each in level.bundles)
        return own + passes + self._refetching(around)

    def _refetching(self, around: Sequence[Level]) -> float:
        """Prices the repeated passes of the last level's reductions over rows that overflow L1."""
        rows, bundles = dict[Hashable, list[int]](), around[-1].bundles
        for bundle in bundles if len(bundles) > 1 else []:
            for load in (x for level in bundle.levels for x in level.steps if isinstance(x, Load)):
                swept = load.axes & bundle.reductions[0].binds
                source = load.row if isinstance(load, Recall) else load.tensor
                row = source, load.address.substituted(dict.fromkeys(swept, 0))
                elements = self.length(swept) * self._width(load.axes - swept, around)
                rows.setdefault(row, []).append(elements * _bits(load.type) // 8)
        if sum(map(max, rows.values())) <= self.costs.l1_bytes:
            return 0
        return sum(sum(each) for each in rows.values() if len(each) > 1) / self.costs.near_bytes

    def _span(self, around: Sequence[Level]) -> int:
        """Counts the indices that the last level visits in one run: its loop's, or one block's."""
        *outer, level = around
        blocks = [each.block for each in outer if each.block and each.loop == level.loop]
        return min([self.length(level.loop), *blocks])

    def _width(self, axes: frozenset[object], around: Sequence[Level]) -> int:
        """Counts the lanes of a value that changes with these axes. A scalar has 1."""
        level = vector_level(around)
        if level is None or axes.isdisjoint(level.loop):
            return 1
        return level.vectors * self.costs.lanes

    def _registers(self, node: Node, around: Sequence[Level]) -> int:
        bits = self._width(node.axes, around) * self._bits_of(node)
        return math.ceil(bits / (32 * self.costs.lanes))

    def _node(self, node: Node, around: Sequence[Level], known: Container[Node]) -> float:
        if isinstance(node, Load):
            # The taps of a stencil differ only in their offsets, and all cost the same.
            loops = tuple((each.loop, each.vectors, each.block) for each in around)
            key = node.tensor, node.address.terms, node in around[-1].transposed, loops
            if (price := self._loads.get(key)) is None:
                price = self._loads[key] = self._load(node, around)
            return price
        cycles = self._arithmetic(node) * self._registers(node, around)
        is_division = isinstance(node, Apply) and node.name in _DIVISIONS
        if is_division and self._width(node.axes, around) == 1:
            return min(cycles, self.costs.latency)
        if not isinstance(node, Choice | Reduction):
            return cycles
        arms = node.deferred[:1] if isinstance(node, Choice) and node.is_usual else node.deferred
        inside = sum(self._node(each, around, known) for each in postorder(arms, known))
        # it was not hoisted out of a branch, so its loops are scalar
        if isinstance(node, Reduction):
            return self.length(node.over) * max(inside, self.costs.latency)
        return cycles + inside

    def _load(self, node: Load, around: Sequence[Level]) -> float:
        costs, width = self.costs, self._width(node.axes, around)
        jumps = 0 if isinstance(node, Recall) else self._jumps(node.tensor, node.address, around)
        level = vector_level(around)
        if width == 1 or level is None:
            return costs.instruction + jumps
        stride = lane_stride(node.address, level.loop, self.sizes)
        registers = math.ceil(width * _bits(node.type) / (32 * costs.lanes))
        if node in around[-1].transposed:
            return jumps + registers * costs.instruction * (6 + 2 * math.log2(costs.lanes))
        if stride in (0, 1) or is_interleaved(stride):
            return jumps + registers * costs.instruction * (1 + 2 * _shuffles(stride or 1))
        return jumps + width * costs.gather

    def _stores(self, around: Sequence[Level]) -> float:
        costs, level, cycles = self.costs, vector_level(around), 0.0
        for group in records(around[-1].stores, level.loop if level else (), self.sizes):
            store, width = group[0], self._width(group[0].axes, around)
            cycles += self._jumps(store.tensor, store.address, around)
            if level is None or width == 1 or isinstance(store, Raise):
                cycles += 2 * costs.instruction
            elif len(group) == lane_stride(store.address, level.loop, self.sizes):
                registers = math.ceil(width * _bits(store.value.type) / (32 * costs.lanes))
                instructions = 2 + 2 * _shuffles(len(group))
                cycles += len(group) * registers * costs.instruction * instructions
            else:
                cycles += width * costs.scatter
        return cycles

    def _jumps(self, tensor: ir.Value, address: Coordinate, around: Sequence[Level]) -> float:
        """Prices the cache misses of an access that alternates among more streams than the
        prefetchers can follow.

        Take the loop along which the address moves least. Each iteration of the loops inside that
        one is a stream, and so is each lane of a vector along another loop.
        """
        costs, element = self.costs, tensors.byte_width(tensors.element_type(tensor))
        steps = {
            at: self._stride(address, x.loop) * element for at, x in enumerate(around) if x.axes
        }
        moving = {at: step for at, step in steps.items() if step}
        if self._bytes_of(tensor) <= _L1_LINES * CACHE_LINE or not moving:
            return 0
        nearest, streams, lanes = min(moving, key=moving.__getitem__), 1, 1
        for at in (each for each, step in moving.items() if each != nearest and step >= CACHE_LINE):
            width = around[at].vectors * costs.lanes or 1
            streams *= self._span(around[: at + 1]) if at > nearest else width
            lanes *= width
        advance = moving[nearest] * (around[nearest].vectors * costs.lanes or 1)
        if streams <= self._streams or moving[nearest] > CACHE_LINE:
            return 0
        is_near = self._bytes_of(tensor) <= costs.cache_bytes
        miss = CACHE_LINE / costs.near_bytes if is_near else costs.miss
        # A line that stays in L1 until its stream's next turn is missed only once.
        return lanes * miss * (min(1, advance / CACHE_LINE) if streams <= _L1_LINES else 1)

    def _stride(self, address: Coordinate, loop: Loop) -> int:
        return abs(estimate(along(address, loop, self.sizes).axes[-1][1]))

    def _longest_chain(self, nodes: Sequence[Node]) -> float:
        """Counts the instructions in the longest chain of dependent ones."""
        depths: dict[Node, float] = {}
        for node in nodes:
            own = min(self._arithmetic(node) / self.costs.instruction, 12)
            depths[node] = own + max((depths.get(each, 0) for each in node.operands), default=0)
        return max(depths.values(), default=0)

    def _spills(
        self, nodes: Sequence[Node], totals: Sequence[Reduction], around: Sequence[Level]
    ) -> float:
        """Prices the register spills at the point where the most values are live."""
        last_use = {each: at for at, node in enumerate(nodes) for each in node.operands}
        changes = [0] * (len(nodes) + 1)
        for at, node in enumerate(nodes):
            if self._width(node.axes, around) > 1:
                registers = self._registers(node, around)
                changes[at] += registers
                changes[last_use.get(node, at + 1)] -= registers
        live = most = sum(self._registers(each.factors[0], around) for each in totals)
        for change in changes:
            most = max(most, live := live + change)
        spilled = max(0, most + _RESERVED_REGISTERS - self.costs.registers)
        return 4 * self.costs.instruction * spilled


def _shuffles(stride: int) -> float:
    """Counts the shuffles per register to interleave or deinterleave records of `stride` fields. At
    a power of two, the fields share their shuffles."""
    size = abs(stride)
    return (stride < 0) + (size - 1 if size & size - 1 else math.log2(size))
