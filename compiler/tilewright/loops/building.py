"""Builds hash-consed nodes, and simplifies integer arithmetic by range analysis.

PyTorch computes indices in 64 bits. Where the operands and the result of an operation fit 32 bits,
it is built in 32, which halves the registers. A clamp that can never act is dropped, and an index
that is then affine in the loops turns a gather into a plain load.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tilewright.loops.coordinates import AxisSizes, Coordinate, Limit, RaggedAxis, size_of
from tilewright.loops.expressions import Apply, Choice, Constant, Node, Position
from tilewright.mlir import arith, ir
from tilewright.mlir.extents import ONE, Extent
from tilewright.mlir.memo import remembered
from tilewright.mlir.scalars import integer
from tilewright_runtime.backends.limits import MAX_ELEMENTS

AnyNode = TypeVar("AnyNode", bound=Node)
Range = tuple[int, int]
"""The least and the largest value of a signed integer."""
Attributes = tuple[tuple[str, ir.Attribute], ...]

_RESIZES = ("arith.extsi", "arith.index_cast", "arith.trunci")
_PREDICATE = arith.CmpIPredicate
_ORDERINGS = {
    _PREDICATE.slt: operator.lt,
    _PREDICATE.sle: operator.le,
    _PREDICATE.sgt: operator.gt,
    _PREDICATE.sge: operator.ge,
}


def _by_corners(function: Callable[[int, int], int]) -> Callable[[Range, Range], Range]:
    def bound(a: Range, b: Range) -> Range:
        corners = [function(x, y) for x in a for y in b]
        return min(corners), max(corners)

    return bound


def _of_quotient(a: Range, b: Range) -> Range | None:
    return (a[0] // b[1], a[1] // b[0]) if a[0] >= 0 and b[0] > 0 else None


def _of_remainder(a: Range, b: Range) -> Range | None:
    return (0 if a[0] >= 0 else 1 - b[1], b[1] - 1) if b[0] > 0 else None


_RANGES: dict[str, Callable[[Range, Range], Range | None]] = {
    "arith.addi": _by_corners(operator.add),
    "arith.subi": _by_corners(operator.sub),
    "arith.muli": _by_corners(operator.mul),
    "arith.minsi": _by_corners(min),
    "arith.maxsi": _by_corners(max),
    "arith.divsi": _of_quotient,
    "arith.remsi": _of_remainder,
}


class Builder:
    def __init__(self, sizes: AxisSizes) -> None:
        self.sizes, self._i32 = sizes, integer(32)
        self._nodes: dict[tuple[Any, ...], Any] = {}
        self._ranges: dict[Node, Range] = {}
        """The bounds of the integers that are known not to have wrapped around."""
        self.locations: dict[Node, ir.Location] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def make(self, kind: type[AnyNode], *fields: Any) -> AnyNode:
        if (node := self._nodes.get(key := (kind, *fields))) is None:
            node = self._nodes[key] = kind(*fields)
        return node

    def constant(self, of: ir.Type, value: int | ir.Attribute) -> Node:
        node = self.make(Constant, of, value)
        return self.bounded(node, (value, value)) if isinstance(value, int) else node

    def bounded(self, node: Node, bounds: Range) -> Node:
        self._ranges[node] = bounds
        return node

    def position(self, coordinate: Coordinate, divisor: Extent = ONE) -> Node:
        """Returns `coordinate // divisor` as an i32, which can hold any position in a tensor."""
        low, high = self.range_of(coordinate)
        if divisor != ONE:
            low, high = (x // divisor.factor for x in (0 if divisor.symbols else low, high))
        if low == high:
            return self.constant(self._i32, low)
        bounds = max(low, -MAX_ELEMENTS), min(high, MAX_ELEMENTS)
        return self.bounded(self.make(Position, self._i32, coordinate, divisor), bounds)

    def coordinate(self, index: Node) -> Coordinate:
        """Converts an index to a coordinate. What is not affine in the loops becomes a variable."""
        index = _before_widening(index)
        if isinstance(index, Constant) and isinstance(index.value, int):
            return Coordinate.at(index.value)
        if isinstance(index, Position) and index.divisor == ONE:
            return index.coordinate
        if isinstance(index, Apply) and (index in self._ranges or _width(index.type) == 64):
            if index.name in ("arith.addi", "arith.subi"):
                a, b = map(self.coordinate, index.operands)
                return a + b if index.name == "arith.addi" else a - b
            if index.name == "arith.muli":
                a, b = sorted(map(self.coordinate, index.operands), key=lambda x: bool(x.terms))
                if a.static is not None:
                    return b * Extent(a.static)
        return Coordinate.of(index)

    def choice(
        self,
        limits: Sequence[Limit],
        inside: Callable[[], Node],
        outside: Callable[[], Node],
        is_usual: bool,
    ) -> Node:
        """Builds a `Choice`, or only one of its arms if the loops' ranges decide the limits."""
        undecided = []
        for limit in limits:
            (low, high), end = self.range_of(limit.position), limit.end.static
            if high < 0 or (end is not None and low >= end):
                return outside()
            if low < 0 or end is None or high >= end:
                undecided.append(limit)
        chosen = inside()
        if not undecided:
            return chosen
        return self.make(Choice, chosen.type, tuple(undecided), chosen, outside(), is_usual)

    def apply(
        self, name: str, of: ir.Type, arguments: Sequence[Node], attributes: Attributes = ()
    ) -> Node:
        first = arguments[0]
        if name in _RESIZES and _width(first.type) > 1 and _width(of) > 1:
            return self.resized(first, of)
        if name == "arith.select" and isinstance(first, Constant):
            return arguments[1 if first.value else 2]
        if name in _RANGES and _width(of) > 1:
            return self._arithmetic(name, of, *arguments)
        truth = self._compare(dict(attributes), *arguments) if name == "arith.cmpi" else None
        if truth is not None:
            return self.constant(of, -truth)
        if name == "arith.select" and _width(of) == 64 and (arms := self._narrowed(arguments[1:])):
            (a, b), (c, d) = map(self._range, arms)
            chosen = self.make(Apply, self._i32, name, (first, *arms), attributes)
            return self.resized(self.bounded(chosen, (min(a, c), max(b, d))), of)
        if name in ("arith.cmpi", "arith.sitofp") and _width(first.type) == 64:
            arguments = self._narrowed(arguments) or arguments
        if name == "arith.extui" and _width(first.type) < 32 < _width(of):
            return self.resized(self.apply(name, self._i32, arguments), of)
        node = self.make(Apply, of, name, tuple(arguments), attributes)
        if name == "arith.extui":
            self.bounded(node, (0, (1 << _width(first.type)) - 1))
        return node

    def resized(self, node: Node, of: ir.Type) -> Node:
        """Sign-extends or truncates an integer."""
        node, (low, high) = _before_widening(node), self._range(node)
        if node.type == of:
            return node
        fits = _contains(_whole_range(of), (low, high))
        if low == high and fits:
            return self.constant(of, low)
        name = "arith.extsi" if _width(of) > _width(node.type) else "arith.trunci"
        name = "arith.index_cast" if ir.IndexType.get() in (of, node.type) else name
        result = self.make(Apply, of, name, (node,), ())
        return self.bounded(result, (low, high)) if fits else result

    def _arithmetic(self, name: str, of: ir.Type, a: Node, b: Node) -> Node:
        left, right = self._range(a), self._range(b)
        if name in ("arith.minsi", "arith.maxsi") and (left[1] <= right[0] or right[1] <= left[0]):
            return a if (left[1] <= right[0]) == (name == "arith.minsi") else b
        bounds = _RANGES[name](left, right)
        if bounds is None or not _contains(_whole_range(of), bounds):
            return self.make(Apply, of, name, (a, b), ())
        if bounds[0] == bounds[1]:
            return self.constant(of, bounds[0])
        is_narrow = _width(of) == 64 and _contains(_whole_range(self._i32), bounds)
        operands = (self._narrowed([a, b]) if is_narrow else None) or [a, b]
        result = self.make(Apply, operands[0].type, name, tuple(operands), ())
        return self.resized(self.bounded(result, bounds), of)

    def _compare(self, attributes: dict[str, ir.Attribute], a: Node, b: Node) -> bool | None:
        """Returns the outcome of a comparison if the ranges decide it, and otherwise None."""
        predicate = _PREDICATE(attributes["predicate"].value)
        left, right = self._range(a), self._range(b)
        if predicate in _ORDERINGS:
            outcomes = {_ORDERINGS[predicate](x, y) for x in left for y in right}
            return outcomes.pop() if len(outcomes) == 1 else None
        are_apart = left[1] < right[0] or right[1] < left[0]
        if predicate in (_PREDICATE.eq, _PREDICATE.ne) and (are_apart or len({*left, *right}) == 1):
            return are_apart == (predicate == _PREDICATE.ne)
        return None

    def _narrowed(self, nodes: Sequence[Node]) -> list[Node] | None:
        """Converts the integers to i32 if they all fit, and otherwise returns None."""
        if all(_contains(_whole_range(self._i32), self._range(each)) for each in nodes):
            return [self.resized(each, self._i32) for each in nodes]
        return None

    def _range(self, node: Node) -> Range:
        return self._ranges.get(node) or _whole_range(node.type)

    def range_of(self, coordinate: Coordinate) -> Range:
        def of_extent(extent: Extent) -> Range:
            """Bounds an extent. A symbol may stand for an offset, so it may be negative."""
            size = abs(extent.factor) * MAX_ELEMENTS ** len(extent.symbols)
            return (-size, size) if extent.symbols else (extent.factor, extent.factor)

        def of_variable(variable: Any) -> Range:
            if isinstance(variable, Node):
                return self._range(variable)
            is_ragged = isinstance(variable, RaggedAxis)
            size = variable.rows if is_ragged else size_of(variable, self.sizes)
            return 0, (size.static or MAX_ELEMENTS) - 1

        multiply = _RANGES["arith.muli"]
        parts = [multiply(of_variable(x), of_extent(step)) for x, step in coordinate.terms]
        parts += map(of_extent, coordinate.offsets)
        return sum(each[0] for each in parts if each), sum(each[1] for each in parts if each)


def _before_widening(node: Node) -> Node:
    if isinstance(node, Apply) and node.name in _RESIZES:
        (source,) = node.operands
        return source if 1 < _width(source.type) <= _width(node.type) else node
    return node


@remembered
def _width(of: ir.Type) -> int:
    """Returns the bits of an integer or an index, and 0 for a float."""
    return 64 if isinstance(of, ir.IndexType) else of.width * isinstance(of, ir.IntegerType)


def _whole_range(of: ir.Type) -> Range:
    half = 1 << _width(of) - 1
    return -half, half - 1


def _contains(outer: Range, inner: Range) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]
