"""Represents a fusion as the stores of its results, in loops over the axes of the first result."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewright.loops.bodies import SHORT
from tilewright.loops.coordinates import (
    AxisSizes,
    Coordinate,
    Loop,
    estimate,
    extent_of,
    subscript_of,
)
from tilewright.loops.expressions import Node, Reduction, Store, everything
from tilewright.loops.keeping import rows_to_keep
from tilewright.loops.reading import Reader
from tilewright.mlir import ir, ops
from tilewright.mlir.extents import ONE, Extent, product, shape_of
from tilewright.mlir.structured import Axes
from tilewright.patterns.checks import joined_axes
from tilewright.patterns.scatters import Scatter, as_scatter
from tilewright.schedule.schedules import FusionSchedule

# The most copies of a kernel's body that unrolling its results makes.
_MOST_COPIES = 2 * SHORT


@dataclass(frozen=True)
class Fusion:
    sizes: dict[Hashable, Extent]
    """The size of each axis, labelled by its position in the tensor that `domain_of` returns."""
    results: dict[ir.Value, Axes]
    in_order: Axes
    """The axes along which a scatter may store to one address twice. Their iterations must run in
    order, so they cannot be divided among workgroups."""
    reader: Reader
    keepable: dict[ir.Value, tuple[int, ...]]
    """The tensors that a schedule may keep in the scratch, each with the axes of its row."""
    rows: Loop = ()
    """The outer axes of a stage in a chain. They form one loop, of which each strip runs a part."""

    @staticmethod
    def read(function: ir.Operation) -> Fusion:
        return Fusion.of(ops.returned(function))

    @staticmethod
    def of(results: Sequence[ir.Value], stored: Collection[ir.Value] = ()) -> Fusion:
        """Reads the fusion with these results. `stored` has those of a chain's other stages."""
        sizes = dict[Hashable, Extent](enumerate(shape_of(domain_of(results[0].owner.operation))))
        axes = tuple(None if size == ONE else axis for axis, size in sizes.items())
        reader, found, in_order = Reader(sizes, stored=stored), dict[ir.Value, Axes](), Axes()
        joined = ((each, joined_axes(ops.producer(each))) for each in results)
        checks = {flag: tuple(own.values()) for flag, own in joined if own is not None}
        # Read the checks first, so that no index must stay in a register until it is checked.
        for flag, own in checks.items():
            reader.store(flag, subscript_of(own))
        for result in results:
            if result in checks:
                found[result] = checks[result]
            elif scatter := as_scatter(ops.producer(result)):
                found[result] = axes
                in_order = tuple(x for x in axes[: scatter.rows.type.rank] if x is not None)
            else:
                found[result] = _axes_of(result, reader, sizes)
                reader.element(result, subscript_of(found[result]))
        return Fusion(sizes, found, in_order, reader, rows_to_keep(reader))

    @property
    def axes(self) -> list[Hashable]:
        return [axis for axis, size in self.sizes.items() if size != ONE]

    @property
    def free_axes(self) -> list[Hashable]:
        """The axes whose loops a schedule arranges, which excludes a chain's rows."""
        return [axis for axis in self.axes if axis not in self.rows]

    @property
    def root(self) -> ir.Operation:
        return next(iter(self.results)).owner.operation

    @property
    def scatters(self) -> list[Scatter]:
        return [each for each in map(as_scatter, map(ops.producer, self.results)) if each]

    @cached_property
    def nodes(self) -> list[Node]:
        """All the nodes of one iteration, when nothing is unrolled or kept."""
        return list(everything(each for store in self.stores() for each in store.operands))

    @property
    def iterations(self) -> Extent:
        """The total iterations of the busiest innermost loop, which may be a reduction's."""
        reductions = [each for each in self.nodes if isinstance(each, Reduction)]
        labels = dict.fromkeys([*self.axes, *(axis for each in reductions for axis in each.over)])

        def count(reduction: Reduction) -> Extent:
            """Counts a reduction's iterations. A ragged axis visits each of its rows once."""
            own = reduction.axes | reduction.binds
            own = own.difference(*({x, *x.length.axes} for x in reduction.ragged))
            rows = product(each.rows for each in reduction.ragged)
            return extent_of((x for x in labels if x in own), self.sizes) * rows

        return max([*map(count, reductions), extent_of(self.axes, self.sizes)], key=estimate)

    def stores(self, schedule: FusionSchedule | None = None) -> list[Store]:
        """Lists one iteration's stores, with a copy for each unrolled index and row of a tile."""
        schedule, stores = schedule or FusionSchedule(), list[Store]()

        def copies(axis: Hashable) -> list[Coordinate]:
            if axis in schedule.unrolled:
                return list(map(Coordinate.at, range(self.sizes[axis].factor)))
            rows = schedule.rows if axis in schedule.jammed else 1
            return [Coordinate.of(axis) + Coordinate.at(row) for row in range(rows)]

        # A register tile starts early enough for its last row to lie inside the tensor.
        starts = {x: Extent(self.sizes[x].factor - schedule.rows + 1) for x in schedule.jammed}
        kept = self.keepable if schedule.keeps else {}
        reader = self.reader.within(starts, kept) if starts or kept else self.reader
        for result, axes in self.results.items():
            stores += (reader.store(result, x) for x in itertools.product(*map(copies, axes)))
        return stores


def domain_of(root: ir.Operation) -> ir.Value:
    """Returns the tensor whose axes are the loops of a fusion that ends with this operation."""
    if scatter := as_scatter(root):
        return scatter.updates
    return root.operands[0] if joined_axes(root) is not None else root.result


def short_axes(sizes: AxisSizes) -> list[Hashable]:
    """Picks the short static axes that can all be unrolled together, preferring inner ones."""
    found, copies = [], 1
    for axis, size in reversed(list(sizes.items())):
        if size.static and 1 < size.static < SHORT and copies * size.static <= _MOST_COPIES:
            found.append(axis)
            copies *= size.static
    return found[::-1]


def _axes_of(result: ir.Value, reader: Reader, sizes: AxisSizes) -> Axes:
    """Finds the fusion's axis for each axis of a result, from how earlier results read it outside
    any reduction. A result that they do not read has the shape of the first."""
    for subscript in reader.reads().get(result, ()):
        pairs = list(zip(subscript, shape_of(result), strict=True))
        if all(size == ONE or each.axis in sizes for each, size in pairs):
            return tuple(None if size == ONE else each.axis for each, size in pairs)
    return tuple(None if size == ONE else axis for axis, size in sizes.items())
