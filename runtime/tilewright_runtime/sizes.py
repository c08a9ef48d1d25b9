"""Sizes written in terms of named dimensions, such as `rows` or `2*rows + 1`."""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import cache

_OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def evaluate(formula: str, known: Mapping[str, int]) -> int | None:
    """The formula's value, or None if it needs an unknown name or is not plain arithmetic."""

    def value(node: ast.expr) -> int | None:
        match node:
            case ast.Constant(value=int(number)):
                return number
            case ast.Name(id=name):
                return known.get(name)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                a, b = value(left), value(right)
                if a is None or b is None or (b == 0 and isinstance(op, ast.FloorDiv | ast.Mod)):
                    return None
                return _OPERATORS[type(op)](a, b)
        return None

    return value(_parse(formula))


def solve(formula: str, size: int, known: Mapping[str, int]) -> dict[str, int]:
    """Binds the one unknown name of a linear formula, rounding down if it does not come out."""
    unknown = {node.id for node in ast.walk(_parse(formula)) if isinstance(node, ast.Name)}
    unknown -= known.keys()
    if len(unknown) != 1:
        return {}
    (name,) = unknown
    at_zero, at_one = (evaluate(formula, {**known, name: trial}) for trial in (0, 1))
    if at_zero is None or at_one is None or at_one == at_zero:
        return {}
    return {name: (size - at_zero) // (at_one - at_zero)}


@cache
def _parse(formula: str) -> ast.expr:
    return ast.parse(formula, mode="eval").body
