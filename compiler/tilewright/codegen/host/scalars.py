"""Copies the scalar arithmetic of IREE's host code, with an index as a word."""

from collections.abc import Sequence
from functools import reduce

from tilewright.mlir import attributes, ir
from tilewright.mlir.procedures import word
from tilewright.mlir.scalars import Scalar, integer, where

_HINTS = ("util.assume.int", "util.optimization_barrier")


def native_type(kind: ir.Type) -> ir.Type:
    """Returns the type that host code uses for a value. An index or a resource becomes a word."""
    return kind if isinstance(kind, ir.IntegerType | ir.FloatType) else integer(64)


def compute(op: ir.Operation, operands: Sequence[Scalar]) -> list[Scalar] | None:
    """Emits an operation on these operands and returns its results; None if it is no arithmetic."""
    types = [native_type(each.type) for each in op.results]
    match op.name, operands:
        case name, _ if name in _HINTS:
            return list(operands)
        case "arith.constant", _ if isinstance(op.result.type, ir.IndexType):
            return [word(attributes.get(op, "value"))]
        case ("arith.index_cast" | "arith.index_castui") as name, [value]:
            return [Scalar(Scalar(value.value, name.endswith("ui")).to(types[0]).value)]
        case "arith.floordivsi", [a, b]:
            return [_floor_divide(a, b)]
        case "arith.ceildivsi" | "arith.ceildivui", [a, b]:
            return [-_floor_divide(-a, b)]
        case "util.align", [value, alignment]:
            return [(value + alignment - 1) & -alignment]
        case ("util.range.min" | "util.range.max") as name, _:
            return [reduce(Scalar.min if name.endswith("min") else Scalar.max, operands)]
        case name, _ if name.startswith(("arith.", "math.")):
            settings = {each: op.attributes[each] for each in op.attributes}
            values = [each.value for each in operands]
            return list(map(Scalar, ir.Operation.create(name, types, values, settings).results))
    return None


def _floor_divide(a: Scalar, b: Scalar) -> Scalar:
    return where((a % b).differs(0) & ((a ^ b) < 0), a / b - 1, a / b)
