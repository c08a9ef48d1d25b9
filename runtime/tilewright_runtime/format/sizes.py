"""Formulas over named dimensions, such as `2*rows + 1` or `rows % 4 == 0`, in Python's syntax."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

# No number in a formula may have more bits. A file could otherwise ask for `9**9**9`.
_MAX_BITS = 512


def _bounded(number: Any) -> Any:
    if isinstance(number, complex) or (isinstance(number, int) and number.bit_length() > _MAX_BITS):
        raise OverflowError
    return number


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int) and exponent > _MAX_BITS:
        raise OverflowError
    return _bounded(base**exponent)


def _round(number: Any, digits: int | None = None) -> Any:
    return round(number) if digits is None else round(number, max(digits, -_MAX_BITS))


ARITHMETIC: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: lambda a, b: _bounded(a * b),
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: all,
    ast.Or: any,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (abs, max, min, math.ceil, math.floor, math.trunc)},
    "round": _round,
    "memory_bytes": int,  # it tells the reader of a guard what is limited
    "sym_float": float,
    "_sym_sqrt": math.sqrt,
}


def evaluate(formula: str, known: Mapping[str, int]) -> Any:
    """The formula's value, or None if it needs an unknown name or has no value."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int(number) | float(number)):
                return _bounded(number)
            case ast.Name(id=name):
                return known[name]
            case ast.UnaryOp(op=op, operand=operand):
                return ARITHMETIC[type(op)](value(operand))
            case ast.BinOp(left=a, op=op, right=b) | ast.Compare(left=a, ops=[op], comparators=[b]):
                return ARITHMETIC[type(op)](value(a), value(b))
            case ast.BoolOp(op=op, values=operands):
                return ARITHMETIC[type(op)](map(value, operands))
            case ast.IfExp(test=test, body=then, orelse=otherwise):
                return value(then if value(test) else otherwise)
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=operands):
                return FUNCTIONS[name](*map(value, operands))
        raise KeyError(node)

    try:
        return value(parse(formula))
    except (KeyError, ArithmeticError, ValueError, TypeError, RecursionError):
        return None


def names_in(formula: str) -> set[str]:
    return {node.id for node in ast.walk(parse(formula)) if isinstance(node, ast.Name)}


def solve(formula: str, size: int, known: Mapping[str, int]) -> dict[str, int]:
    """Binds the one unknown name of a linear formula, rounding down if it does not come out."""
    unknown = names_in(formula) - known.keys()
    if len(unknown) != 1:
        return {}
    (name,) = unknown
    at_zero, at_one = (evaluate(formula, {**known, name: trial}) for trial in (0, 1))
    if at_zero is None or at_one is None or at_one == at_zero:
        return {}
    return {name: (size - at_zero) // (at_one - at_zero)}


@cache
def parse(formula: str) -> ast.expr:
    """Raises ValueError for what is no expression."""
    try:
        return ast.parse(formula, mode="eval").body
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"{formula!r:.80} is not a formula") from error
