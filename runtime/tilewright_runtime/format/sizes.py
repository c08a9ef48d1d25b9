"""Formulas over named dimensions, such as `2*rows + 1` or `rows % 4 == 0`, in Python's syntax."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Interpreter:
    """Evaluates formulas over one kind of number: Python's, or the values of generated code."""

    number: Callable[[Any], Any]
    """Converts a constant, or the result of an operation, to that kind of number."""
    operations: Mapping[Any, Callable[..., Any]]
    """The implementation of each class of operator, and of each function by its name.

    `and` and `or` take an iterator, and a conditional takes a function for each branch.
    """
    failures: tuple[type[Exception], ...] = (KeyError,)
    """The exceptions which mean that a formula has no value."""

    def evaluate(self, formula: str, known: Mapping[str, Any]) -> Any:
        """Returns the formula's value, or None if it needs an unknown name or has no value."""
        if formula in known:
            return known[formula]

        def apply(key: object, *operands: Any) -> Any:
            return self.number(self.operations[key](*operands))

        def value(node: ast.expr) -> Any:
            match node:
                case ast.Constant(value=int(number) | float(number)):
                    return self.number(number)
                case ast.Name(id=name):
                    return known[name]
                case ast.UnaryOp(op=op, operand=operand):
                    return apply(type(op), value(operand))
                case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]):
                    return apply(type(op), value(a), value(b))
                case ast.BoolOp(op=op, values=operands):
                    return apply(type(op), map(value, operands))
                case ast.IfExp(test=test, body=then, orelse=other):
                    return apply(ast.IfExp, value(test), lambda: value(then), lambda: value(other))
                case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=operands):
                    return apply(name, *map(value, operands))
            raise KeyError(node)

        try:
            return value(parse(formula))
        except self.failures:
            return None

    def solve(self, formula: str, size: Any, known: Mapping[str, Any]) -> dict[str, Any]:
        """Binds the one unknown name of a linear formula so that it gives `size`, rounding down."""
        if formula.isidentifier():
            return {} if formula in known else {formula: size}
        if len(unknown := names_in(formula) - known.keys()) != 1:
            return {}
        (name,) = unknown
        zero, one = (self.evaluate(formula, {**known, name: self.number(x)}) for x in (0, 1))
        if zero is None or one is None:
            return {}
        found = self.evaluate("(y - y0) // (y1 - y0)", {"y": size, "y0": zero, "y1": one})
        return {} if found is None else {name: found}


PYTHON = Interpreter(
    _bounded,
    {**ARITHMETIC, **FUNCTIONS, ast.IfExp: lambda test, then, other: then() if test else other()},
    (KeyError, ArithmeticError, ValueError, TypeError, RecursionError),
)
evaluate = PYTHON.evaluate


def names_in(formula: str) -> set[str]:
    return {node.id for node in ast.walk(parse(formula)) if isinstance(node, ast.Name)}


@cache
def parse(formula: str) -> ast.expr:
    """Returns a formula's syntax tree, or raises ValueError if it is no expression."""
    try:
        return ast.parse(formula, mode="eval").body
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"{formula!r:.80} is not a formula") from error
