"""Integer formulas, in the syntax that the runtime evaluates."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

Factors = tuple[str, ...]


@dataclass(frozen=True)
class Formula:
    """A polynomial whose variables are texts: names, or quotients and extremes of other formulas.

    So a sum over a thousand buffers has as many terms as they have kinds of size.
    """

    terms: tuple[tuple[Factors, int], ...] = ()
    arguments: tuple[Formula, ...] = field(default=(), compare=False)

    @staticmethod
    def of(source: int | str) -> Formula:
        if isinstance(source, int):
            return _collect([((), source)])
        return Formula((((source if source.isidentifier() else f"({source})",), 1),))

    @property
    def static(self) -> int | None:
        return None if any(factors for factors, _ in self.terms) else dict(self.terms).get((), 0)

    def __add__(self, other: Formula) -> Formula:
        return _collect([*self.terms, *other.terms])

    def __sub__(self, other: Formula) -> Formula:
        return self + other * Formula.of(-1)

    def __mul__(self, other: Formula) -> Formula:
        return _collect(
            (tuple(sorted(a + b)), m * n) for a, m in self.terms for b, n in other.terms
        )

    def __floordiv__(self, other: Formula) -> Formula:
        if not (divisor := other.static):
            return Formula.of(f"{self._closed}//{other._divisor}")
        whole = _collect((x, n // divisor) for x, n in self.terms if n % divisor == 0)
        rest = self - whole * other
        if rest.static is not None:
            return whole + Formula.of(rest.static // divisor)
        return whole + Formula.of(f"{rest._closed}//{divisor}")

    def __mod__(self, other: Formula) -> Formula:
        rest = self - self // other * other
        return rest if rest.static is not None else Formula.of(f"{self._closed}%{other._divisor}")

    def ceildiv(self, other: Formula) -> Formula:
        return (self + other - ONE) // other

    def covers(self, other: Formula, least: Mapping[str, int]) -> bool:
        """Tells whether this is surely at least `other`, given variables at least 0 or `least`."""
        terms = (self - other).terms
        lowest = sum(n * math.prod(least.get(each, 0) for each in x) for x, n in terms)
        return lowest >= 0 and all(n > 0 for x, n in terms if x)

    def __str__(self) -> str:
        parts = ["*".join([str(n)] * (n != 1 or not x) + list(x)) for x, n in self.terms]
        return (
            re.sub(r"^-1\*", "-", " + ".join(parts)).replace("+ -1*", "- ").replace("+ -", "- ")
            or "0"
        )

    def arguments_of(self, function: str) -> tuple[Formula, ...]:
        """Returns the arguments if `extreme` made this such a `min` or `max`, or else none."""
        return self.arguments if str(self).startswith(function) else ()

    @property
    def _divisor(self) -> str:
        return str(self.static or f"max({self}, 1)")

    @property
    def _closed(self) -> str:
        return f"({self})" if len(self.terms) > 1 else str(self)


def _collect(terms: Iterable[tuple[Factors, int]]) -> Formula:
    sums = Counter[Factors]()
    for factors, number in terms:
        sums[factors] += number
    kept = [(factors, number) for factors, number in sums.items() if number]
    return Formula(tuple(sorted(kept, key=lambda term: (-len(term[0]), term[0]))))


ZERO, ONE = Formula.of(0), Formula.of(1)


def total(parts: Iterable[Formula]) -> Formula:
    return _collect(term for each in parts for term in each.terms)


def product(parts: Iterable[Formula]) -> Formula:
    return math.prod(parts, start=ONE)


def of_factors(factors: Iterable[int | str]) -> Formula:
    return product(map(Formula.of, factors))


def extreme(name: str, parts: Iterable[Formula], least: Mapping[str, int]) -> Formula:
    """Builds the `min` or `max` of the parts, leaving out those that can never be the extreme."""

    def beats(a: Formula, b: Formula) -> bool:
        return a.covers(b, least) if name == "max" else b.covers(a, least)

    kept: list[Formula] = []
    for part in [x for each in parts for x in each.arguments_of(name) or [each]]:
        if not any(beats(each, part) for each in kept):
            kept = [*(each for each in kept if not beats(part, each)), part]
    if len(kept) == 1:
        return kept[0]
    return Formula((((f"{name}({', '.join(map(str, kept))})",), 1),), tuple(kept))
