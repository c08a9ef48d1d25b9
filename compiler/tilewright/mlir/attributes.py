"""Conversions between Python values and MLIR attributes."""

from typing import Any

from tilewright.mlir import ir


def to_attribute(value: Any) -> ir.Attribute:
    """Converts nested dicts, sequences, strings and numbers. A None entry is left out."""
    match value:
        case bool():
            return ir.BoolAttr.get(value)
        case int():
            return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
        case float():
            return ir.FloatAttr.get(ir.F64Type.get(), value)
        case str():
            return ir.StringAttr.get(value)
        case dict():
            entries = {key: to_attribute(item) for key, item in value.items() if item is not None}
            return ir.DictAttr.get(entries)
    return ir.ArrayAttr.get([to_attribute(item) for item in value])


def index_attribute(value: int) -> ir.Attribute:
    return ir.IntegerAttr.get(ir.IndexType.get(), value)


def from_attribute(attribute: ir.Attribute) -> Any:
    match attribute:
        case ir.DictAttr():
            return {entry.name: from_attribute(entry.attr) for entry in attribute}
        case ir.ArrayAttr() | ir.DenseI64ArrayAttr():
            return [from_attribute(item) for item in attribute]
        case int():
            return attribute
    return attribute.value


def lists_elements(attribute: ir.Attribute | None) -> bool:
    """Tells whether an attribute lists the elements of a tensor, which a splat does not."""
    if isinstance(attribute, ir.DenseElementsAttr):
        return isinstance(attribute.type, ir.RankedTensorType) and not attribute.is_splat
    return str(attribute).startswith("dense_resource<")  # the bindings give a resource no class


def get(op: ir.Operation, name: str) -> Any:
    """Returns the named attribute as a Python value, or None if `op` lacks it."""
    return from_attribute(op.attributes[name]) if name in op.attributes else None


def put(op: ir.Operation, name: str, value: Any) -> None:
    op.attributes[name] = to_attribute(value)
