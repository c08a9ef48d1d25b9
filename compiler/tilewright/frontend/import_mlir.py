"""Imports a module of linalg on tensors that was written or generated elsewhere."""

import re

import numpy as np

from tilewright.core.unit import ENTRY, Unit
from tilewright.core.weight_table import load_weight
from tilewright.frontend.size_constraints import constrain_inputs
from tilewright.mlir import arith, attributes, ir, ops, passmanager
from tilewright_runtime import CompileError
from tilewright_runtime.dtypes import DTYPES
from tilewright_runtime.format import trees
from tilewright_runtime.format.signature import Signature, TensorSpec

# Matches the data of a printed resource, after the four bytes that give its alignment.
_RESOURCE = re.compile(r': "0x[0-9A-F]{8}([0-9A-F]*)"')


def import_mlir(unit: Unit) -> Unit:
    entry = _entry_point(unit)
    if ops.symbol_name(entry) != ENTRY:
        unit.name = ops.symbol_name(entry)
        attributes.put(entry, "sym_name", ENTRY)
    function_type = entry.attributes["function_type"].value
    inputs = _describe(function_type.inputs, "arg")
    outputs = _describe(function_type.results, "result")
    signature = Signature(
        constrain_inputs(entry, inputs),
        outputs,
        positional=(trees.TENSOR,) * len(inputs),
        result=trees.TENSOR if len(outputs) == 1 else {"tuple": [trees.TENSOR] * len(outputs)},
    )
    unit.signatures = {ENTRY: signature}
    _move_constants_to_table(unit)
    return unit


def _entry_point(unit: Unit) -> ir.Operation:
    public = {
        ops.symbol_name(op): op
        for op in unit.functions()
        if attributes.get(op, "sym_visibility") in (None, "public")
    }
    if ENTRY not in public and len(public) != 1:
        found = ", ".join(f"@{name}" for name in public) or "none"
        raise CompileError(f"the IR needs @{ENTRY} or exactly one public function; it has {found}")
    return public.get(ENTRY) or next(iter(public.values()))


def _describe(types: list[ir.Type], stem: str) -> tuple[TensorSpec, ...]:
    specs = []
    for position, each in enumerate(types):
        if not isinstance(each, ir.RankedTensorType) or str(each.element_type) not in DTYPES:
            raise CompileError(
                f"{stem}{position} of the entry point is {each}; "
                f"expected a ranked tensor of {', '.join(DTYPES)}"
            )
        shape = tuple(None if each.is_dynamic_size(size) else size for size in each.shape)
        specs.append(TensorSpec(f"{stem}{position}", DTYPES[str(each.element_type)], shape))
    return tuple(specs)


def _move_constants_to_table(unit: Unit) -> None:
    """Turns constants into weights, so that they are packed at compile time like any other."""
    for op in ops.walk(unit.op, "arith.constant"):
        if _is_weight(op.attributes["value"]):
            with ops.before(op):
                ops.replace(op, [load_weight(_declare(unit, "constant", op.attributes["value"]))])
    for op in ops.walk(unit.op, "util.global"):
        is_constant = "is_mutable" not in op.attributes and "initial_value" in op.attributes
        if is_constant and _is_weight(values := op.attributes["initial_value"]):
            name = ops.symbol_name(op)
            op.erase()
            attributes.put(_declare(unit, name, values), "sym_name", name)


def _is_weight(values: ir.Attribute) -> bool:
    return (
        attributes.lists_elements(values)
        and isinstance(values.type, ir.RankedTensorType)
        and isinstance(values.type.element_type, ir.F32Type | ir.F16Type | ir.BF16Type)
    )


def _declare(unit: Unit, name: str, values: ir.Attribute) -> ir.Operation:
    """Adds a constant attribute to the weight table, and returns its global."""
    # The bindings can read neither bf16 nor a resource, but they print any resource in hexadecimal.
    holder = ir.Module.create()
    with ir.InsertionPoint(holder.body):
        arith.ConstantOp(values.type, values)
    passmanager.PassManager.parse("any(iree-util-import-resources)").run(holder.operation)
    blob = _RESOURCE.search(str(holder))
    if blob is None:
        raise CompileError(f"the IR holds no values for {values}; were they elided in printing?")
    return unit.weights.declare(
        unit.op, name, values.type, np.frombuffer(bytes.fromhex(blob[1]), np.uint8)
    )
