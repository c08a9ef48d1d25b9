"""Divides a fusion's axes into those that a GPU's teams of threads share out, and those inside."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from tilewright.codegen.common.bindings import Bindings
from tilewright.codegen.common.points import Point
from tilewright.loops.accesses import merged
from tilewright.loops.bodies import SHORT
from tilewright.loops.coordinates import Loop, estimate
from tilewright.loops.expressions import Load, Reduction, Store, everything
from tilewright.loops.fusion import Fusion
from tilewright.loops.nests import movable
from tilewright.mlir import ir
from tilewright.mlir.extents import Extent, product


@dataclass(frozen=True)
class FusionLoops:
    fusion: Fusion
    stores: list[Store]
    outer: list[Loop]
    """The loops over the axes that the reductions keep, or over all axes if nothing is reduced."""
    is_across: bool
    """Whether the last outer loop runs along memory. If not, a reduced one does."""
    reductions: dict[Reduction, list[Loop]]
    """The reductions that a team shares, in order of dependence. A thread does the others alone."""
    inner: list[Loop]

    @staticmethod
    def read(function: ir.Operation) -> FusionLoops:
        fusion = Fusion.read(function)
        stores, axes = fusion.stores(), fusion.axes
        roots = [each for store in stores for each in store.operands]
        coordinates = [x for node in everything(roots) for x in node.coordinates]
        coordinates += (each.address for each in stores)
        reductions = [
            each
            for each in movable(roots)
            if isinstance(each, Reduction)
            and estimate(product(x.size for x in each.over)) > SHORT
            and not each.ragged
        ]
        kept = [axis for axis in axes if not reductions or any(axis in x.axes for x in reductions)]
        order = _memory_order([*kept, *reductions[0].over], reductions[0]) if reductions else kept

        def loops(own: Iterable[Hashable]) -> list[Loop]:
            return merged(own, coordinates, fusion.sizes)

        return FusionLoops(
            fusion,
            stores,
            loops(each for each in order if each in kept),
            bool(kept) and order[-1] in kept,
            {each: loops(_memory_order(each.over, each)) for each in reductions},
            loops(each for each in axes if each not in kept),
        )

    @property
    def ragged_rows(self) -> list[Extent]:
        """An upper bound on the length of each loop over a segment, which a thread runs alone."""
        nodes = everything(each for store in self.stores for each in store.operands)
        return [x.rows for each in nodes if isinstance(each, Reduction) for x in each.ragged]

    def origin(self, bindings: Bindings) -> Point:
        return Point(bindings, self.fusion.sizes, readers={frozenset(): self.fusion.reader})


def _memory_order(axes: Iterable[Hashable], reduction: Reduction) -> list[Hashable]:
    """Sorts axes by their strides in the reduction's largest operand, the smallest stride last."""
    addresses = (x.address for x in everything(reduction.factors) if isinstance(x, Load))
    largest = max(addresses, key=lambda each: len(each.axes), default=None)
    return sorted(
        axes, key=lambda x: -(abs(estimate(largest.step(x))) or 1 << 62) if largest else 0
    )
