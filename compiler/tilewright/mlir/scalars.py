"""Scalar arithmetic that reads like Python and emits `arith` and `math`, with C's semantics."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tilewright.mlir import arith, emit, ir, math, tags
from tilewright.mlir.emit import Index, IndexLike

Builder: TypeAlias = Callable[..., ir.Value]


def integer(width: int) -> ir.Type:
    return ir.IntegerType.get_signless(width)


def _operator(
    signed: Builder, floating: Builder | None = None, unsigned: Builder | None = None
) -> Callable[[Scalar, Number], Scalar]:
    def apply(self: Scalar, other: Number) -> Scalar:
        build = floating if self.is_float else unsigned if self.is_unsigned else None
        return Scalar((build or signed)(self.value, self.like(other).value), self.is_unsigned)

    return apply


def _reflected(apply: Callable[[Scalar, Number], Scalar]) -> Callable[[Scalar, Number], Scalar]:
    return lambda self, other: apply(self.like(other), self)


def _comparison(name: str) -> Callable[[Scalar, Number], Scalar]:
    """Makes a comparison method. As in C, only `ne` holds when an operand is NaN."""

    def apply(self: Scalar, other: Number) -> Scalar:
        operands = self.value, self.like(other).value
        if self.is_float:
            predicate = "UNE" if name == "ne" else f"O{name.upper()}"
            return Scalar(arith.cmpf(arith.CmpFPredicate[predicate], *operands))
        sign = "" if name in ("eq", "ne") else "u" if self.is_unsigned else "s"
        return Scalar(arith.cmpi(arith.CmpIPredicate[sign + name], *operands))

    return apply


class Scalar:
    """A scalar SSA value with its signedness, which MLIR's types lack. An i1 is unsigned."""

    def __init__(self, value: ir.Value, is_unsigned: bool = False) -> None:
        self.value = value
        self.type = value.type
        self.is_float = isinstance(self.type, ir.FloatType)
        self.is_unsigned = not self.is_float and (is_unsigned or self.type.width == 1)

    @staticmethod
    def constant(number: float, of: ir.Type, is_unsigned: bool = False) -> Scalar:
        """Emits a constant. An integer that does not fit the type wraps around."""
        if isinstance(of, ir.FloatType):
            return Scalar(arith.constant(of, float(number)))
        half = 1 << (of.width - 1)
        wrapped = -bool(number) if of.width == 1 else (int(number) + half) % (2 * half) - half
        return Scalar(arith.constant(of, wrapped), is_unsigned)

    @staticmethod
    def of_index(index: IndexLike) -> Scalar:
        return Scalar(arith.index_cast(integer(64), Index(index).value))

    def like(self, other: Number) -> Scalar:
        """Returns `other` as a Scalar. A Python number becomes a constant of this type."""
        if isinstance(other, Scalar):
            return other
        return Scalar.constant(other, self.type, self.is_unsigned)

    __add__ = __radd__ = _operator(arith.addi, arith.addf)
    __mul__ = __rmul__ = _operator(arith.muli, arith.mulf)
    __sub__ = _operator(arith.subi, arith.subf)
    __truediv__ = _operator(arith.divsi, arith.divf, arith.divui)
    __mod__ = _operator(arith.remsi, None, arith.remui)
    __rsub__, __rtruediv__ = _reflected(__sub__), _reflected(__truediv__)
    __and__, __or__, __xor__ = _operator(arith.andi), _operator(arith.ori), _operator(arith.xori)
    __lshift__ = _operator(arith.shli)
    __rshift__ = _operator(arith.shrsi, None, arith.shrui)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))
    equals, differs = _comparison("eq"), _comparison("ne")
    min = _operator(arith.minsi, arith.minimumf, arith.minui)
    max = _operator(arith.maxsi, arith.maximumf, arith.maxui)

    def __bool__(self) -> bool:
        raise TypeError("a Scalar has no value yet; use where()")

    def __neg__(self) -> Scalar:
        return Scalar(arith.negf(self.value)) if self.is_float else 0 - self

    def __abs__(self) -> Scalar:
        return self.call(math.absf) if self.is_float else where(self < 0, -self, self)

    def __invert__(self) -> Scalar:
        return self ^ -1

    @property
    def is_nan(self) -> Scalar:
        return self.differs(self)

    @property
    def limits(self) -> tuple[float, float]:
        """The smallest and the largest value of this scalar's type."""
        if self.is_float:
            return float("-inf"), float("inf")
        least = 0 if self.is_unsigned else -(1 << self.type.width - 1)
        return least, least + (1 << self.type.width) - 1

    @property
    def bits(self) -> Scalar:
        """The bit pattern, reinterpreted as a signed integer of the same width."""
        return self.reinterpret(integer(self.type.width))

    def reinterpret(self, of: ir.Type, is_unsigned: bool = False) -> Scalar:
        return Scalar(self.value if of == self.type else arith.bitcast(of, self.value), is_unsigned)

    def call(self, build: Builder, *others: Number) -> Scalar:
        operands = (self.like(other).value for other in others)
        return Scalar(build(self.value, *operands), self.is_unsigned)

    def to(self, of: ir.Type, is_unsigned: bool = False) -> Scalar:
        """Converts to another type. A float must be in range of the integer type it becomes."""
        if of == self.type:
            return Scalar(self.value, is_unsigned)
        wider = of.width > self.type.width
        if isinstance(of, ir.FloatType) and self.is_float:
            build = arith.extf if wider else arith.truncf
        elif isinstance(of, ir.FloatType):
            build = arith.uitofp if self.is_unsigned else arith.sitofp
        elif self.is_float:
            build = arith.fptoui if is_unsigned else arith.fptosi
        else:
            build = (arith.extui if self.is_unsigned else arith.extsi) if wider else arith.trunci
        return Scalar(build(of, self.value), is_unsigned)

    def to_index(self) -> Index:
        return Index(arith.index_cast(ir.IndexType.get(), self.value))


Number: TypeAlias = Scalar | float


def where(condition: Scalar, then: Number, otherwise: Number) -> Scalar:
    """Emits a select. At least one arm must be a Scalar, which gives the result its type."""
    model = then if isinstance(then, Scalar) else otherwise
    assert isinstance(model, Scalar)
    chosen = arith.select(condition.value, model.like(then).value, model.like(otherwise).value)
    return Scalar(chosen, model.is_unsigned)


def allow_reciprocal(division: ir.Operation) -> None:
    """Lets kernels multiply by the divisor's reciprocal, which must be known not to overflow."""
    division.attributes["fastmath"] = ir.Attribute.parse("#arith.fastmath<arcp>")


def may_use_reciprocal(division: ir.Operation) -> bool:
    return "arcp" in str(division.attributes["fastmath"])


def usually(condition: Scalar, then: Scalar, otherwise: Scalar) -> Scalar:
    """Like `where`, but marks `otherwise` as rare and costly, so kernels put it behind a branch.

    The condition must not be a negation: MLIR would fold that into a new select without the mark.
    """
    chosen = where(condition, then, otherwise)
    chosen.value.owner.attributes[tags.USUALLY] = ir.UnitAttr.get()
    return chosen


def repeat(
    count: IndexLike, state: Sequence[Scalar], advance: Callable[..., Sequence[Scalar]]
) -> list[Scalar]:
    """Emits a loop of `state = advance(iteration, *state)`, where the iteration is an i64."""

    def scalars(values: Any) -> list[Scalar]:
        return [Scalar(value, old.is_unsigned) for value, old in zip(values, state, strict=True)]

    def step(index: Index, values: list[ir.Value]) -> list[ir.Value]:
        return [each.value for each in advance(Scalar.of_index(index), *scalars(values))]

    return scalars(emit.accumulate(0, count, 1, [each.value for each in state], step))
