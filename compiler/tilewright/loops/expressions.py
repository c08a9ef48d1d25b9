"""One element of a tensor as a graph of scalar operations, loads and reductions.

Each node knows the axes with which it changes. That tells the scheduler in which loop to compute
it, and the generator whether it is a scalar or a vector. Equal nodes are one object.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

from tilewright.loops.coordinates import (
    Coordinate,
    Limit,
    RaggedAxis,
    ReducedAxis,
    Subscript,
    Variable,
    axes_of,
)
from tilewright.mlir import ir
from tilewright.mlir.extents import Extent

_NO_AXES = frozenset[Hashable]()
_AGES = itertools.count()


@dataclass(frozen=True, eq=False, repr=False)
class Node(Variable):
    type: ir.Type
    age: int = field(init=False)
    """The node's creation number. Sorting by it keeps the statements of a body in their order."""

    def __post_init__(self) -> None:
        own = axes_of(self.coordinates).union(*(x.axes for x in (*self.operands, *self.deferred)))
        object.__setattr__(self, "axes", own - self.binds)
        object.__setattr__(self, "age", next(_AGES))

    @property
    def coordinates(self) -> Iterable[Coordinate]:
        return ()

    @cached_property
    def operands(self) -> tuple[Node, ...]:
        """The nodes that must be computed before this one."""
        return indices_of(self.coordinates)

    @property
    def deferred(self) -> tuple[Node, ...]:
        """The nodes that are computed inside this node's branches or loops."""
        return ()

    @property
    def binds(self) -> frozenset[Hashable]:
        """The axes that this node loops over, which are not visible outside it."""
        return _NO_AXES


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Node):
    value: int | ir.Attribute
    """An integer, or the attribute of a float."""


def number_of(node: Node) -> float | None:
    """Returns the node's value if it is a constant, and otherwise None."""
    if not isinstance(node, Constant):
        return None
    return node.value if isinstance(node.value, int) else node.value.value


@dataclass(frozen=True, eq=False, repr=False)
class Given(Node):
    """A scalar argument, or an element of a tensor that the kernel supplies by other means."""

    value: ir.Value
    subscript: Subscript = ()

    @property
    def coordinates(self) -> Iterable[Coordinate]:
        return self.subscript


@dataclass(frozen=True, eq=False, repr=False)
class Position(Node):
    """The value of a coordinate as an i32, divided by `divisor`."""

    coordinate: Coordinate
    divisor: Extent

    @property
    def coordinates(self) -> Iterable[Coordinate]:
        return (self.coordinate,)


@dataclass(frozen=True, eq=False, repr=False)
class Load(Node):
    tensor: ir.Value
    address: Coordinate

    @property
    def coordinates(self) -> Iterable[Coordinate]:
        return (self.address,)


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Node):
    """An operation of the `arith` or `math` dialect, or a `FENCE`."""

    name: str
    operands: tuple[Node, ...] = field()  # or the property that it overrides would be its default
    attributes: tuple[tuple[str, ir.Attribute], ...] = ()


FENCE = "fence"
"""The name of an identity operation that keeps LLVM from fusing a product into an addition."""


@dataclass(frozen=True, eq=False, repr=False)
class Choice(Node):
    """A branch for a padding or a concatenation: `inside` if all limits hold, else `outside`.

    `inside` cannot be computed speculatively: beyond a limit it would read outside its tensors.
    """

    limits: tuple[Limit, ...]
    inside: Node
    outside: Node
    is_usual: bool
    """Whether the limits hold for most elements."""

    @property
    def coordinates(self) -> Iterable[Coordinate]:
        return (each.position for each in self.limits)

    @property
    def deferred(self) -> tuple[Node, ...]:
        return self.inside, self.outside


@dataclass(frozen=True, eq=False, repr=False)
class Rare(Node):
    """A selection whose condition so seldom fails that `rare` is computed behind a branch."""

    condition: Node
    usual: Node
    rare: Node

    @cached_property
    def operands(self) -> tuple[Node, ...]:
        return self.condition, self.usual

    @property
    def deferred(self) -> tuple[Node, ...]:
        return (self.rare,)


@dataclass(frozen=True, eq=False, repr=False)
class Reduction(Node):
    combiner: str
    """The name of a commutative `arith` operation that combines the terms."""
    neutral: float
    over: tuple[ReducedAxis, ...]
    start: Node
    factors: tuple[Node, ...]
    """The term, or its two factors for a fused multiply-add. If their type is narrower than the
    total's, short runs of terms are summed in that type first."""

    @cached_property
    def operands(self) -> tuple[Node, ...]:
        return self.start, *(cast(Node, each.length) for each in self.ragged)

    @property
    def ragged(self) -> list[RaggedAxis]:
        return [each for each in self.over if isinstance(each, RaggedAxis)]

    @property
    def deferred(self) -> tuple[Node, ...]:
        return self.factors

    @property
    def binds(self) -> frozenset[Hashable]:
        return frozenset(self.over)


@dataclass(frozen=True, eq=False, repr=False)
class KeptRow(Reduction):
    """A pass that stores a row's elements in the scratch. As a reduction, its total stays zero."""

    address: Coordinate
    """The offset of a term from the start of the row."""

    @property
    def coordinates(self) -> Iterable[Coordinate]:
        return (self.address,)


@dataclass(frozen=True, eq=False, repr=False)
class Recall(Load):
    """A load from a row that is kept in the scratch. The address is relative to the row's start."""

    row: KeptRow

    @cached_property
    def operands(self) -> tuple[Node, ...]:
        return (self.row,)


@dataclass(frozen=True, eq=False)
class Store:
    tensor: ir.Value
    address: Coordinate
    value: Node
    axes: frozenset[Hashable]
    """The axes of the loops in which the store is executed."""
    gate: Node | None = None
    """A predicate: where it is false, nothing is stored."""
    combine: ir.Block | None = None
    """The body of an accumulating scatter, which combines `value` with the old element."""

    @property
    def operands(self) -> tuple[Node, ...]:
        return self.value, *indices_of([self.address]), *([self.gate] if self.gate else [])


@dataclass(frozen=True, eq=False)
class Raise(Store):
    """A store that sets a check's flag if the gate holds in any lane. All iterations share it."""


def indices_of(coordinates: Iterable[Coordinate]) -> tuple[Node, ...]:
    return tuple(cast(Node, index) for each in coordinates for index in each.variables)


def postorder(
    roots: Iterable[Node],
    known: Container[Node] = (),
    children: Callable[[Node], Iterable[Node]] = lambda node: node.operands,
) -> Iterator[Node]:
    """Visits each node after its children, and stops at the `known` ones."""
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        parent, remaining = stack[-1]
        node = next((each for each in remaining if each not in seen and each not in known), None)
        if node is not None:
            seen.add(node)
            stack.append((node, iter(children(node))))
            continue
        stack.pop()
        if parent is not None and parent not in known:
            yield parent


def everything(roots: Iterable[Node], known: Container[Node] = ()) -> Iterator[Node]:
    """Yields nodes in postorder, including those inside branches and reductions."""
    return postorder(roots, known, lambda node: (*node.operands, *node.deferred))
