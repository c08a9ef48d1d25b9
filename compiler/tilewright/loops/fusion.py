"""A fusion's function as the stores of its results, over the axes of the first."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

from tilewright.loops.bodies import SHORT
from tilewright.loops.coordinates import (
    AxisSizes,
    Coordinate,
    Loop,
    estimate,
    extent_of,
    subscript_of,
)
from tilewright.loops.expressions import Reduction, Store, everything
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
    """The axes are labelled by their position in the tensor that `domain_of` gives."""
    results: dict[ir.Value, Axes]
    in_order: Axes
    """The axes along which a scatter may store to one place twice. They keep their order, and no
    two workgroups share one."""
    reader: Reader
    keepable: dict[ir.Value, tuple[int, ...]] = field(default_factory=dict)
    """The tensors that a schedule may keep in the scratch, each with the axes of its row."""
    rows: Loop = ()
    """The outer axes of a chain's stage. They make one loop, of which a strip runs a part."""

    @staticmethod
    def read(function: ir.Operation) -> Fusion:
        return Fusion.of(ops.returned(function))

    @staticmethod
    def of(results: Sequence[ir.Value], stored: Collection[ir.Value] = ()) -> Fusion:
        """`stored` has the results of the other stages of a chain."""
        sizes = dict[Hashable, Extent](enumerate(shape_of(domain_of(results[0].owner.operation))))
        axes = tuple(None if size == ONE else axis for axis, size in sizes.items())
        reader, found, in_order = Reader(sizes, stored=stored), dict[ir.Value, Axes](), Axes()
        checks = {
            x: (*y.values(),) for x in results if (y := joined_axes(ops.producer(x))) is not None
        }
        for flag, own in checks.items():  # first, so that no index stays in a register for them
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
        """Those whose loops a schedule arranges."""
        return [axis for axis in self.axes if axis not in self.rows]

    @property
    def root(self) -> ir.Operation:
        return next(iter(self.results)).owner.operation

    @property
    def scatters(self) -> list[Scatter]:
        return [each for each in map(as_scatter, map(ops.producer, self.results)) if each]

    @property
    def iterations(self) -> Extent:
        """Counts those of the innermost loop that has the most, which may be a reduction's."""
        nodes = everything(each for store in self.stores() for each in store.operands)
        reductions = [each for each in nodes if isinstance(each, Reduction)]
        labels = dict.fromkeys([*self.axes, *(axis for each in reductions for axis in each.over)])

        def count(reduction: Reduction) -> Extent:
            """The segments of a ragged axis together cover its rows once."""
            own = reduction.axes | reduction.binds
            own = own.difference(*({x, *x.length.axes} for x in reduction.ragged))
            rows = product(each.rows for each in reduction.ragged)
            return extent_of((x for x in labels if x in own), self.sizes) * rows

        return max([*map(count, reductions), extent_of(self.axes, self.sizes)], key=estimate)

    def stores(self, schedule: FusionSchedule | None = None) -> list[Store]:
        """Gives each position along an unrolled axis, and each row of a tile, stores of its own."""
        schedule, stores = schedule or FusionSchedule(), list[Store]()

        def copies(axis: Hashable) -> list[Coordinate]:
            if axis in schedule.unrolled:
                return list(map(Coordinate.at, range(self.sizes[axis].factor)))
            rows = schedule.rows if axis in schedule.jammed else 1
            return [Coordinate.of(axis) + Coordinate.at(row) for row in range(rows)]

        # A tile never starts so late that its last row would lie outside.
        starts = {x: Extent(self.sizes[x].factor - schedule.rows + 1) for x in schedule.jammed}
        kept = self.keepable if schedule.keeps else {}
        reader = self.reader.within(starts, kept) if starts or kept else self.reader
        for result, axes in self.results.items():
            stores += (reader.store(result, x) for x in itertools.product(*map(copies, axes)))
        return stores


def domain_of(root: ir.Operation) -> ir.Value:
    """Gives the tensor whose axes are those of a fusion that ends with this operation."""
    if scatter := as_scatter(root):
        return scatter.updates
    return root.operands[0] if joined_axes(root) is not None else root.result


def short_axes(sizes: AxisSizes) -> list[Hashable]:
    """The axes of a result that the scheduler can unroll all together. The inner ones go first."""
    found, copies = [], 1
    for axis, size in reversed(list(sizes.items())):
        if size.static and 1 < size.static < SHORT and copies * size.static <= _MOST_COPIES:
            found.append(axis)
            copies *= size.static
    return found[::-1]


def _axes_of(result: ir.Value, reader: Reader, sizes: AxisSizes) -> Axes:
    """Finds where the results before it read a result, outside of any reduction.

    One that they do not read has the shape of the first.
    """
    for subscript in reader.reads().get(result, ()):
        pairs = list(zip(subscript, shape_of(result), strict=True))
        if all(size == ONE or each.axis in sizes for each, size in pairs):
            return tuple(None if size == ONE else each.axis for each, size in pairs)
    return tuple(None if size == ONE else axis for axis, size in sizes.items())
