"""A loop nest, with what is computed in each of its loops."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tilewright.loops.coordinates import Loop
from tilewright.loops.expressions import Choice, Load, Node, Reduction, Store, postorder

CHAINS = 4
"""The most vectors in one iteration. This many accumulators hide a reduction's latency."""


@dataclass(frozen=True)
class Level:
    """One loop of a nest, with the work that each iteration does before the next inner loop."""

    loop: Loop = ()
    """The loop's axes. They are empty for the level that holds the work outside all loops."""
    vectors: int = 0
    """The registers of f32 that an iteration fills, or 0 if the loop takes one index at a time."""
    block: int = 0
    """The size of the blocks that this loop steps over, or 0. A deeper level covers each block."""
    rows: int = 1
    """The number of indices in one iteration of a scalar loop. The last two may overlap."""
    steps: tuple[Node | Bundle, ...] = ()
    stores: tuple[Store, ...] = ()
    transposed: tuple[Load, ...] = ()
    """The loads that are contiguous along this loop. They are transposed in registers, a block at a
    time, into vectors along the enclosing loop."""

    @property
    def axes(self) -> Loop:
        """The axes whose indices this level binds. A loop over blocks binds none."""
        return () if self.block else self.loop

    @property
    def bundles(self) -> list[Bundle]:
        return [each for each in self.steps if isinstance(each, Bundle)]

    @property
    def nodes(self) -> list[Node]:
        """The nodes that this level computes, including its bundles' reductions."""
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
    """Lists the nodes that can be computed outside any branch or reduction, operands first.

    A node inside a `Choice` can be hoisted if it depends on no axis that the choice tests.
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
