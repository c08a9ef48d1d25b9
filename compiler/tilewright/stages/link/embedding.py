"""Puts the values of the weights into the IR, for IREE's last run."""

import numpy as np

from tilewright.core import weight_table
from tilewright.core.spill import Place
from tilewright.mlir import flow, ir, ops, tensors
from tilewright.mlir.scalars import integer

# MLIR reads a small file to an address that is aligned no further. IREE aligns weights anew.
_BLOB_ALIGNMENT = 8


def embed_weights(module: ir.Operation, table: weight_table.WeightTable) -> dict[str, Place]:
    """Returns the places of those that lie in files, which `driver` embeds."""
    declared, places = weight_table.declarations(module), {}
    _store_float8_as_bytes(module, declared)
    for name, op in declared.items():
        values = weight_table.as_bytes(table.values(op))
        if place := table.spill.place_of(values):
            places[name] = place
        else:
            embed(op, values)
    return places


def embed(declaration: ir.Operation, contents: np.ndarray) -> None:
    declaration.attributes["initial_value"] = ir.DenseResourceElementsAttr.get_from_buffer(
        contents,
        ops.symbol_name(declaration),
        declaration.attributes["type"].value,
        _BLOB_ALIGNMENT,
    )


def _store_float8_as_bytes(module: ir.Operation, declared: dict[str, ir.Operation]) -> None:
    """IREE cannot write a resource of float8."""
    for load in ops.walk(module, "util.global.load"):
        declaration, own = (
            declared.get(weight_table.loaded_name(load.result) or ""),
            load.result.type,
        )
        if declaration and tensors.is_float8(own.element_type):
            stored = tensors.tensor_type(own.shape, integer(8))
            declaration.attributes["type"] = ir.TypeAttr.get(stored)
            with ops.before(load):
                bits = weight_table.load_weight(declaration)
                ops.replace(load, [flow.tensor_bitcast(own, bits, [], [])])
