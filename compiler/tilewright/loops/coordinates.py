"""Positions along an axis, and addresses, as affine functions of a kernel's loops."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from tilewright.mlir.extents import ONE, ZERO, Extent, product
from tilewright.mlir.structured import Axes

Loop: TypeAlias = tuple[Hashable, ...]
"""The axes that one loop of a kernel runs over, outermost first. Any label names an axis."""

AxisSizes: TypeAlias = Mapping[Hashable, Extent]

_DYNAMIC_SIZE = 1024


@dataclass(frozen=True)
class ReducedAxis:
    """The label of an axis that a reduction runs over.

    Reductions of the same length get equal labels, unless one is nested in the other. That lets
    them share a loop, and makes the terms that they have in common one expression.
    """

    size: Extent
    number: int


class Variable:
    """A value that changes with some axes. In a coordinate, it is an index computed from data."""

    axes: frozenset[Hashable]


@dataclass(frozen=True)
class RaggedAxis(ReducedAxis):
    """An axis over a segment whose length comes from data. `size` is only the expected length."""

    length: Variable
    rows: Extent
    """The total length of all the segments."""


@dataclass(frozen=True)
class Coordinate:
    """A sum of offsets, and of terms that are each an axis or a `Variable` times a step."""

    terms: tuple[tuple[Hashable, Extent], ...] = ()
    offsets: tuple[Extent, ...] = ()

    @staticmethod
    def of(variable: Hashable) -> Coordinate:
        """Returns the coordinate that equals an axis or a `Variable`, or zero for None."""
        return Coordinate(() if variable is None else ((variable, ONE),))

    @staticmethod
    def at(*offsets: Extent | int) -> Coordinate:
        return Coordinate.sum((), (Extent(x) if isinstance(x, int) else x for x in offsets))

    @staticmethod
    def sum(terms: Iterable[tuple[Hashable, Extent]], offsets: Iterable[Extent]) -> Coordinate:
        """Builds a coordinate with like terms collected, so that equal sums compare equal."""
        number, dynamic = 0, []
        for each in offsets:
            if each.symbols:
                dynamic.append((None, each))
            else:
                number += each.factor
        constants = [step for _, step in _collected(dynamic)] if dynamic else []
        return Coordinate(
            _collected(terms), (*constants, Extent(number)) if number else (*constants,)
        )

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.terms, self.offsets))

    def __add__(self, other: Coordinate) -> Coordinate:
        if not other.terms and not other.offsets:
            return self
        return Coordinate.sum(self.terms + other.terms, self.offsets + other.offsets)

    def __mul__(self, factor: Extent) -> Coordinate:
        if factor.static in (0, 1):
            return self if factor.static else Coordinate()
        terms = tuple((variable, step * factor) for variable, step in self.terms)
        return Coordinate(terms, tuple(each * factor for each in self.offsets))

    def __sub__(self, other: Coordinate) -> Coordinate:
        return self + other * -ONE

    @cached_property
    def axes(self) -> frozenset[Hashable]:
        """The axes with which it changes, directly or through its variables."""
        return frozenset(self.steps).union(*(each.axes for each in self.variables))

    @cached_property
    def steps(self) -> dict[Hashable, Extent]:
        """The coefficient of each axis that appears directly in the terms."""
        return {axis: step for axis, step in self.terms if not isinstance(axis, Variable)}

    @property
    def variables(self) -> list[Variable]:
        return [each for each, _ in self.terms if isinstance(each, Variable)]

    @property
    def number(self) -> int:
        """The static part of the offset."""
        return self.offsets[-1].static or 0 if self.offsets else 0

    @property
    def static(self) -> int | None:
        is_known = not self.terms and not any(each.symbols for each in self.offsets)
        return self.number if is_known else None

    @property
    def axis(self) -> Hashable:
        """The axis that this coordinate equals, or None if it is not exactly one axis."""
        is_plain = len(self.terms) == 1 and not self.offsets and self.terms[0][1] == ONE
        return self.terms[0][0] if is_plain and self.steps else None

    def step(self, axis: Hashable) -> Extent:
        return self.steps.get(axis, ZERO)

    def substituted(self, values: Mapping[Hashable, int]) -> Coordinate:
        """Replaces the given axes by constants. It does not look inside a `Variable`."""
        kept = (term for term in self.terms if term[0] not in values)
        fixed = (step * Extent(values[axis]) for axis, step in self.terms if axis in values)
        return Coordinate.sum(kept, [*self.offsets, *fixed])


Subscript: TypeAlias = tuple[Coordinate, ...]
"""The position of an element in a tensor: a coordinate for each of the tensor's axes."""


@dataclass(frozen=True)
class Limit:
    """The test `0 <= position < end`."""

    position: Coordinate
    end: Extent


def estimate(extent: Extent) -> int:
    """Estimates an extent for cost models, taking each dynamic size to be fairly large."""
    return extent.factor * _DYNAMIC_SIZE ** len(extent.symbols)


def subscript_of(axes: Axes) -> Subscript:
    return tuple(map(Coordinate.of, axes))


def axes_of(coordinates: Iterable[Coordinate]) -> frozenset[Hashable]:
    return frozenset[Hashable]().union(*(each.axes for each in coordinates))


def size_of(axis: Hashable, sizes: AxisSizes) -> Extent:
    return axis.size if isinstance(axis, ReducedAxis) else sizes[axis]


def extent_of(loop: Iterable[Hashable], sizes: AxisSizes) -> Extent:
    """Counts the iterations of a loop over these axes."""
    return product(size_of(axis, sizes) for axis in loop)


def combined(coordinates: Sequence[Coordinate], steps: Sequence[Extent]) -> Coordinate:
    """Sums the coordinates, each times its step."""
    pairs = list(zip(coordinates, steps, strict=True))
    terms = [(variable, own * step) for each, step in pairs for variable, own in each.terms]
    return Coordinate.sum(terms, [offset * step for each, step in pairs for offset in each.offsets])


def _collected(terms: Iterable[tuple[Hashable, Extent]]) -> tuple[tuple[Hashable, Extent], ...]:
    """Sums each variable's steps that have the same symbols, and drops the sums that are zero."""
    totals: dict[tuple[Hashable, Extent | None], int] = {}
    for variable, step in terms:
        key = variable, Extent(1, step.symbols) if step.symbols else None
        totals[key] = totals.get(key, 0) + step.factor
    return tuple(
        (x, Extent(n, unit.symbols if unit else ())) for (x, unit), n in totals.items() if n
    )
