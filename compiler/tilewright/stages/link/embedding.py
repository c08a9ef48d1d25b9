"""Puts the values of the weights into the IR, for IREE's last run."""

from tilewright.core import weight_table
from tilewright.core.spill import FileRange
from tilewright.mlir import flow, ir, ops, tensors
from tilewright.mlir.scalars import integer
from tilewright.stages.link.driver import embed


def embed_weights(module: ir.Operation, table: weight_table.WeightTable) -> dict[str, FileRange]:
    """Embeds the weights that are in memory, and returns where the others lie, for `driver`."""
    declared, places = weight_table.declarations(module), {}
    _store_float8_as_bytes(module, declared)
    for name, op in declared.items():
        values = weight_table.as_bytes(table.values(op))
        if place := table.spill.range_of(values):
            places[name] = place
        else:
            embed(op, values.data)
    return places


def _store_float8_as_bytes(module: ir.Operation, declared: dict[str, ir.Operation]) -> None:
    """Declares float8 weights as bytes and casts their loads, since IREE cannot write float8."""
    for load in ops.walk(module, "util.global.load"):
        declaration = declared.get(weight_table.loaded_name(load.result) or "")
        own = load.result.type
        if declaration and tensors.is_float8(own.element_type):
            stored = tensors.tensor_type(own.shape, integer(8))
            declaration.attributes["type"] = ir.TypeAttr.get(stored)
            with ops.before(load):
                bits = weight_table.load_weight(declaration)
                ops.replace(load, [flow.tensor_bitcast(own, bits, [], [])])
