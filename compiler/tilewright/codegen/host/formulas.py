"""Emits the formulas of a signature, with the interpreter that evaluates them in Python.

All arithmetic is in f64. That is exact below 2**53, far above any size that is allowed, and a
larger product cannot wrap around to a small one. A truth value is 0 or 1.
"""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import reduce

from tilewright.mlir import ir, llvm
from tilewright.mlir.procedures import Variable, count
from tilewright.mlir.scalars import Scalar, integer, where
from tilewright_runtime.format import sizes

Known = Mapping[str, Scalar]

# As in Python's evaluation, a larger exponent has no value.
_MAX_EXPONENT = 512


def real(number: Scalar | float) -> Scalar:
    f64 = ir.F64Type.get()
    return number.to(f64) if isinstance(number, Scalar) else Scalar.constant(number, f64)


def whole(number: Scalar) -> Scalar:
    """Converts a number to a word. One that is too large, or NaN, becomes 2**62."""
    return where(abs(number) < 2.0**62, number, 2.0**62).to(integer(64))


def _unary(build: Callable[[ir.Value], ir.Value]) -> Callable[[Scalar], Scalar]:
    return lambda number: number.call(build)


_floor, _round_even = _unary(llvm.intr_floor), _unary(llvm.intr_roundeven)


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    """Raises to a power that is whole or half. Any other gives NaN, which fails its guard."""
    result, times = Variable(real(1), base.type), _floor(abs(exponent))
    for _ in count(whole(times).min(_MAX_EXPONENT)):
        result.set(result.get() * base)
    root = where((abs(exponent) - times).equals(0.5), base.call(llvm.intr_sqrt), float("nan"))
    size = result.get() * where(abs(exponent).equals(times), 1, root)
    return where(exponent < 0, 1 / size, size)


def _round(number: Scalar, digits: Scalar | None = None) -> Scalar:
    scale = real(1) if digits is None else _power(real(10), digits)
    return _round_even(number * scale) / scale


_OPERATIONS: dict[object, Callable[..., Scalar]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: lambda a, b: _floor(a / b),
    ast.Mod: lambda a, b: a - _floor(a / b) * b,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.Not: lambda a: a.equals(0),
    ast.Eq: Scalar.equals,
    ast.NotEq: lambda a, b: (a < b) | (a > b),
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: lambda terms: reduce(operator.and_, (x.differs(0) for x in terms)),
    ast.Or: lambda terms: reduce(operator.or_, (x.differs(0) for x in terms)),
    ast.IfExp: lambda test, then, other: where(test.differs(0), then(), other()),
    "abs": abs,
    "max": lambda *terms: reduce(lambda a, b: where(a > b, a, b), terms),
    "min": lambda *terms: reduce(lambda a, b: where(a < b, a, b), terms),
    "ceil": _unary(llvm.intr_ceil),
    "floor": _floor,
    "trunc": _unary(llvm.intr_trunc),
    "round": _round,
    "memory_bytes": _unary(llvm.intr_trunc),
    "sym_float": real,
    "_sym_sqrt": _unary(llvm.intr_sqrt),
}
INTERPRETER = sizes.Interpreter(real, _OPERATIONS)
evaluate: Callable[[str, Known], Scalar | None] = INTERPRETER.evaluate
