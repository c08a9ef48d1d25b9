"""The functions that `form-dispatches` outlines, and the attributes that describe them."""

import hashlib
from enum import StrEnum

from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ir, ops, tags


class Kind(StrEnum):
    CONTRACTION = "contraction"
    ATTENTION = "attention"
    FUSION = "fusion"
    CHAIN = "chain"
    WINOGRAD = "winograd"
    SCAN = "scan"
    TOP_K = "topk"
    FOURIER = "fourier"


def dispatch_calls(unit: Unit) -> list[tuple[ir.Operation, ir.Operation]]:
    """Lists the calls of dispatch functions in program order, each with its function."""
    functions = {ops.symbol_name(op): op for op in unit.functions() if tags.KIND in op.attributes}
    return [
        (call, functions[name])
        for call in ops.walk(unit.op, "util.call")
        if (name := attributes.get(call, "callee")) in functions
    ]


def text_of(function: ir.Operation) -> str:
    """Prints a function without its name. Functions with equal texts can share a kernel."""
    return function.get_asm(use_local_scope=True).replace(ops.symbol_name(function), "")


def record_digest(function: ir.Operation) -> None:
    """Records a hash of the layouts and arithmetic. Tuning logs hold it, so it must not change."""
    bodies = [op for op in ops.walk(function) if op.parent.name.startswith("linalg.")]
    facts = attributes.get(function, tags.DESCRIPTION)["layouts"], sorted(op.name for op in bodies)
    attributes.put(function, tags.DIGEST, hashlib.sha256(repr(facts).encode()).hexdigest()[:6])


def workload_name(function: ir.Operation) -> str:
    """Returns the key for tuning logs, such as `mmt4d_Dx64x32_f32f16.3fa81c`. It does not depend on
    the model, the schedule or the target."""
    shape = ops.symbol_name(function).rpartition("_dispatch_")[2].partition("_")[2]
    return f"{shape}.{attributes.get(function, tags.DIGEST)}"
