"""Emits the formulas of a signature, which `tilewright_runtime.format.sizes` evaluates in Python.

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
    """As a word. One that is too large, or NaN, becomes 2**62."""
    return where(abs(number) < 2.0**62, number, 2.0**62).to(integer(64))


def _unary(build: Callable[[ir.Value], ir.Value]) -> Callable[[Scalar], Scalar]:
    return lambda number: number.call(build)


_floor, _round_even = _unary(llvm.intr_floor), _unary(llvm.intr_roundeven)


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    """For whole exponents and halves. Any other gives NaN, which fails its guard."""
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
    ast.And: lambda *terms: reduce(operator.and_, (x.differs(0) for x in terms)),
    ast.Or: lambda *terms: reduce(operator.or_, (x.differs(0) for x in terms)),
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


def evaluate(formula: str, known: Known) -> Scalar | None:
    """None if it needs a name that is not known."""

    def apply(key: object, *operands: ast.expr) -> Scalar:
        return real(_OPERATIONS[key](*map(value, operands)))

    def value(node: ast.expr) -> Scalar:
        match node:
            case ast.Constant(value=int(number) | float(number)):
                return real(number)
            case ast.Name(id=name):
                return known[name]
            case ast.UnaryOp(op=op, operand=operand):
                return apply(type(op), operand)
            case ast.BinOp(left=a, op=op, right=b) | ast.Compare(left=a, ops=[op], comparators=[b]):
                return apply(type(op), a, b)
            case ast.BoolOp(op=op, values=operands):
                return apply(type(op), *operands)
            case ast.IfExp(test=test, body=then, orelse=otherwise):
                return where(value(test).differs(0), value(then), value(otherwise))
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=operands):
                return apply(name, *operands)
        raise KeyError(node)

    try:
        return value(sizes.parse(formula))
    except KeyError:
        return None


def solve(formula: str, size: Scalar, known: Known) -> dict[str, Scalar]:
    """Binds the one unknown name of a linear formula, as `sizes.solve` does."""
    unknown = sizes.names_in(formula) - known.keys()
    if len(unknown) != 1:
        return {}
    (name,) = unknown
    if formula == name:
        return {name: real(size)}
    at_zero, at_one = (evaluate(formula, {**known, name: real(trial)}) for trial in (0, 1))
    if at_zero is None or at_one is None:
        return {}
    return {name: _floor((real(size) - at_zero) / (at_one - at_zero))}
