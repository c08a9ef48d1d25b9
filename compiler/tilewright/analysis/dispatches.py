"""The functions that `form-dispatches` outlines, and the attributes that describe them."""

from enum import StrEnum

from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ir, ops

DECLINED = "tilewright.declined"


KIND, DESCRIPTION = "tilewright.kind", "tilewright.kernel"


class Kind(StrEnum):
    CONTRACTION = "contraction"
    ATTENTION = "attention"
    SWEEP = "sweep"
    WINOGRAD = "winograd"


def dispatch_calls(unit: Unit) -> list[tuple[ir.Operation, ir.Operation]]:
    """In program order, each with its dispatch function."""
    functions = {ops.symbol_name(op): op for op in unit.functions() if KIND in op.attributes}
    return [
        (call, functions[name])
        for call in ops.walk(unit.op, "util.call")
        if (name := attributes.get(call, "callee")) in functions
    ]
