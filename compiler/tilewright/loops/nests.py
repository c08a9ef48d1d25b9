"""A loop nest, with what is computed in each of its loops."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tilewright.loops.coordinates import Loop
from tilewright.loops.expressions import Choice, Load, Node, Reduction, Store, postorder

CHAINS = 4
"""The most vectors that one iteration takes. So many partial totals hide a reduction's latency."""


@dataclass(frozen=True)
class Level:
    """One loop, and the work in each of its iterations that comes before the next loop."""

    loop: Loop = ()
    """Empty for the work outside all the loops of a nest."""
    vectors: int = 0
    """The registers of f32 that an iteration fills, or 0 if the loop takes one index at a time."""
    block: int = 0
    """If not 0, it visits blocks of so many indices, and a deeper level runs through each block."""
    rows: int = 1
    """The indices that an iteration of a scalar loop covers. The last one may overlap another."""
    steps: tuple[Node | Bundle, ...] = ()
    stores: tuple[Store, ...] = ()
    transposed: tuple[Load, ...] = ()
    """Loads that run along this loop in memory. They are transposed, a block at a time, to give
    vectors along the loop outside it."""

    @property
    def axes(self) -> Loop:
        """The axes that have a position from this level on."""
        return () if self.block else self.loop

    @property
    def bundles(self) -> list[Bundle]:
        return [each for each in self.steps if isinstance(each, Bundle)]

    @property
    def nodes(self) -> list[Node]:
        """All that it computes."""
        parts = (x.reductions if isinstance(x, Bundle) else [x] for x in self.steps)
        return [node for part in parts for node in part]


@dataclass(frozen=True)
class Bundle:
    """Reductions that share their loops. The last level computes their terms."""

    reductions: tuple[Reduction, ...]
    levels: tuple[Level, ...]

    @property
    def is_along(self) -> bool:
        """Whether the vectors run along a reduced axis, so that their lanes are partial totals."""
        return bool(self.levels[-1].vectors)


def vector_level(levels: Sequence[Level]) -> Level | None:
    for each in reversed(levels):
        if each.vectors:
            return each
    return None


def movable(roots: Iterable[Node], done: Iterable[Node] = ()) -> list[Node]:
    """Lists the nodes that can be computed outside of any branch or reduction, operands first.

    Inside a `Choice`, a node is safe to compute anywhere if it changes with no axis that is tested.
    """
    found: dict[Node, None] = {}
    visited: dict[frozenset[Hashable], set[Node]] = {}

    def visit(nodes: Iterable[Node], blocked: frozenset[Hashable]) -> None:
        seen = visited.setdefault(blocked, set(done))
        for node in postorder(nodes, seen):
            seen.add(node)
            if isinstance(node, Reduction):
                visit(node.deferred, blocked | node.binds)
            elif isinstance(node, Choice) and all(each.axes for each in node.coordinates):
                visit(node.deferred, blocked.union(*(each.axes for each in node.coordinates)))
            if node.axes.isdisjoint(blocked):
                found[node] = None

    visit(roots, frozenset())
    return sorted(found, key=lambda each: each.age)


def all_bundles(levels: Sequence[Level]) -> Iterator[Bundle]:
    for bundle in (each for level in levels for each in level.bundles):
        yield bundle
        yield from all_bundles(bundle.levels)
