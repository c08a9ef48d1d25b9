"""Adopts a module of linalg on tensors that was written or generated elsewhere."""

import numpy as np

from tilewright.frontend.size_constraints import constrain_inputs
from tilewright.mlir import attributes, ir, ops
from tilewright.unit import ENTRY, Unit
from tilewright.weights import load_weight
from tilewright_runtime import CompileError, trees
from tilewright_runtime.dtypes import DTYPES
from tilewright_runtime.signature import Signature, TensorSpec


def import_mlir(unit: Unit) -> Unit:
    entry = _entry_point(unit)
    if ops.symbol_name(entry) != ENTRY:
        unit.name = ops.symbol_name(entry)
        attributes.put(entry, "sym_name", ENTRY)
    function_type = entry.attributes["function_type"].value
    inputs, outputs = (
        _describe(function_type.inputs, "arg"),
        _describe(function_type.results, "result"),
    )
    unit.signature = Signature(
        constrain_inputs(entry, inputs),
        outputs,
        positional=(trees.TENSOR,) * len(inputs),
        result=trees.TENSOR if len(outputs) == 1 else {"tuple": [trees.TENSOR] * len(outputs)},
    )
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
    """Constant operands become weights, so that they are packed at compile time like any other."""
    for op in ops.walk(unit.op, "arith.constant"):
        values = op.attributes["value"]
        if not isinstance(values, ir.DenseFPElementsAttr) or values.is_splat:
            continue
        if isinstance(values.type.element_type, ir.F32Type | ir.F16Type):
            declaration = unit.weights.declare(unit.op, "constant", values.type, np.array(values))
            with ops.before(op):
                ops.replace(op, [load_weight(declaration)])
