"""Places each node in the outermost loop that its axes allow, and gives the reductions loops."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.loops.accesses import merged
from tilewright.loops.coordinates import estimate
from tilewright.loops.cost_model import CostModel
from tilewright.loops.expressions import Load, Node, Reduction, Store, everything
from tilewright.loops.nests import CHAINS, Bundle, Level, movable, vector_level

VECTORS = (1, 2, CHAINS)
"""The numbers of vectors that an iteration may take."""


@dataclass(frozen=True)
class Planner:
    model: CostModel

    def fill(
        self,
        loops: Sequence[Level],
        roots: Iterable[Node],
        stores: Sequence[Store] = (),
        outer: Sequence[Level] = (),
        done: frozenset[Node] = frozenset(),
    ) -> tuple[Level, ...]:
        """Assigns nodes and stores to the empty `loops`, each as far out as it can go. `outer` has
        the enclosing levels, which have computed the nodes in `done`."""
        own = {axis for level in loops for axis in level.axes}
        done = frozenset(each for each in done if each.axes.isdisjoint(own))
        bound = {axis for level in outer for axis in level.axes} - own
        waiting = movable([*roots, *(x for store in stores for x in store.operands)], done)
        levels = list[Level]()
        for level in loops:
            bound.update(level.axes)
            ready = [each for each in waiting if each.axes <= bound]
            steps = tuple(self._steps(ready, [*outer, *levels, level], done))
            written = tuple(each for each in stores if each.axes <= bound)
            levels.append(replace(level, steps=steps, stores=written))
            done = done.union(ready)
            waiting = [x for x in waiting if x not in done]
            stores = [x for x in stores if x not in written]
        return tuple(levels)

    def widths(self, loop: Iterable[Hashable]) -> list[int]:
        """Lists the numbers of vectors for which a loop is long enough."""
        return [x for x in VECTORS if x // 2 * self.model.costs.lanes < self.model.length(loop)]

    def _steps(
        self, ready: Sequence[Node], around: Sequence[Level], done: frozenset[Node]
    ) -> Iterator[Node | Bundle]:
        """Orders the nodes in waves by their depth in reductions. A wave's reductions are
        independent, so those over the same axes share their loops as one `Bundle`."""
        reductions = {each for each in ready if isinstance(each, Reduction)}
        if not reductions:
            yield from ready
            return
        waves: dict[Node, int] = {}
        for node in everything(ready, done):
            before = (waves.get(each, 0) for each in (*node.operands, *node.deferred))
            waves[node] = max(before, default=0) + (node in reductions)
        lanes = level.loop if (level := vector_level(around)) else ()
        for wave in range(max(waves.values()) + 1):
            members = [each for each in ready if waves[each] == wave]
            siblings: dict[Hashable, list[Reduction]] = {}
            for each in members:
                if isinstance(each, Reduction):
                    siblings.setdefault((each.binds, each.axes.isdisjoint(lanes)), []).append(each)
            for group in siblings.values():
                options = self._bundles(group, not group[0].axes.isdisjoint(lanes), around, done)
                yield min(options, key=lambda each: self.model.bundle(each, around, done))
            yield from (each for each in members if each not in reductions)
            done = done.union(members)

    def _bundles(
        self,
        reductions: Sequence[Reduction],
        has_lanes: bool,
        around: Sequence[Level],
        done: frozenset[Node],
    ) -> Iterator[Bundle]:
        """Lists the ways to run reductions: in plain loops, or with vectors along one of them."""
        terms = [factor for each in reductions for factor in each.factors]
        nodes, over = list(everything(terms, done)), reductions[0].over
        nodes += reductions
        addresses = [each.address for each in nodes if isinstance(each, Load)]

        def stride(axis: Hashable) -> int:
            return max((abs(estimate(each.step(axis))) for each in addresses), default=0)

        coordinates = (coordinate for node in nodes for coordinate in node.coordinates)
        loops = merged(sorted(over, key=stride, reverse=True), coordinates, self.model.sizes)
        plain = [Level(each) for each in loops]
        yield Bundle(tuple(reductions), self.fill(plain, terms, (), around, done))
        for level in [] if has_lanes or reductions[0].ragged else plain:
            order = [*(each for each in plain if each is not level), replace(level, vectors=1)]
            *others, last = self.fill(order, terms, (), around, done)
            for vectors in self.widths(level.loop):
                yield Bundle(tuple(reductions), (*others, replace(last, vectors=vectors)))
