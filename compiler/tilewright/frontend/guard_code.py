"""Interprets the guards that an exported program carries as Python source, without `eval`."""

import ast
import dataclasses
import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import sym_and, sym_or

from tilewright_runtime import CompileError
from tilewright_runtime.format.sizes import ARITHMETIC, FUNCTIONS

# Python's own `min` and `max` would guard on whichever operand won for the example's sizes.
_FUNCTIONS = FUNCTIONS | {
    "min": lambda *sizes: reduce(torch.sym_min, sizes),
    "max": lambda *sizes: reduce(torch.sym_max, sizes),
    "sym_float": torch.sym_float,
    "_sym_sqrt": torch.sym_sqrt,
}
_LAYOUT = ("size", "stride", "storage_offset")


def evaluate(code: str, arguments: Mapping[str, Any]) -> Any:
    """Evaluates a guard such as `L['x'].size()[0] % 4 == 0`, where `L` is `arguments`."""

    def number(node: ast.expr) -> Any:
        found = value(node)
        if not isinstance(found, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
            raise TypeError(node)
        return found

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | float() | str()):
                return node.value
            case ast.Name(id="L" | "inf"):
                return arguments if node.id == "L" else math.inf
            case ast.Subscript(value=whole, slice=key):
                return _item(value(whole), value(key))
            case ast.Attribute(value=whole, attr=name):
                return _field(value(whole), name)
            case ast.BoolOp(op=op, values=parts):
                return (sym_and if isinstance(op, ast.And) else sym_or)(*map(number, parts))
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return torch.sym_not(number(operand))
            case ast.UnaryOp(op=op, operand=operand):
                return ARITHMETIC[type(op)](number(operand))
            case ast.BinOp(left=a, op=op, right=b) | ast.Compare(left=a, ops=[op], comparators=[b]):
                return ARITHMETIC[type(op)](number(a), number(b))
            case ast.IfExp(test=test, body=then, orelse=otherwise):
                return number(then if number(test) else otherwise)
            case ast.Call(func=ast.Attribute(value=of, attr=name), args=[]) if name in _LAYOUT:
                return getattr(torch.Tensor, name)(value(of))
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=operands):
                return _FUNCTIONS[name](*map(number, operands))
        raise TypeError(node)

    try:
        return number(ast.parse(code, mode="eval").body)
    except (SyntaxError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise CompileError(
            f"the program has a guard that is no formula of sizes: {code:.200}"
        ) from error


def _item(whole: Any, key: Any) -> Any:
    if not isinstance(whole, Mapping | Sequence):
        raise TypeError(whole)
    return whole[key]


def _field(whole: Any, name: str) -> Any:
    """Reads a field of a named tuple or a dataclass, and refuses any other attribute."""
    fields = dataclasses.fields(whole) if dataclasses.is_dataclass(whole) else ()
    if name not in (*getattr(whole, "_fields", ()), *(each.name for each in fields)):
        raise TypeError(name)
    return getattr(whole, name)
