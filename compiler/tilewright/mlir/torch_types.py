"""Conversions between builtin types and the torch dialect's, which has no Python bindings."""

import re

from tilewright.mlir import arith, ir, ops, tensor, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.memo import remembered, spelling

_VALUE_TENSOR = re.compile(r"!torch\.vtensor<\[(?P<sizes>[\d?,]*)\],[su]?(?P<element>\w+)>")


@remembered
def builtin_type(torch_type: ir.Type) -> ir.RankedTensorType:
    parts = _VALUE_TENSOR.fullmatch(str(torch_type))
    assert parts is not None, f"{torch_type} is not a ranked value tensor"
    sizes = "".join(f"{size}x" for size in parts["sizes"].split(",") if size)
    return ir.Type.parse(f"tensor<{sizes}{parts['element']}>")


@remembered
def value_tensor_type(builtin: ir.RankedTensorType, is_unsigned: bool) -> ir.Type:
    sizes = ",".join("?" if builtin.is_dynamic_size(n) else str(n) for n in builtin.shape)
    element = str(builtin.element_type)
    sign = "u" if is_unsigned else "s" if element.startswith("i") and element != "i1" else ""
    return ir.Type.parse(f"!torch.vtensor<[{sizes}],{sign}{element}>")


def is_unsigned(value: ir.Value) -> bool:
    return "],ui" in spelling(value.type)


def is_int(value: ir.Value) -> bool:
    return spelling(value.type) == "!torch.int"


def to_builtin(value: ir.Value) -> ir.Value:
    """Converts a torch tensor to a builtin one, or back to the scalar that `from_builtin` got."""
    if wrapper := ops.producer(value, "torch_c.from_builtin_tensor"):
        scalar = ops.producer(wrapper.operands[0], "tensor.from_elements")
        return (scalar or wrapper).operands[0]
    return _convert("to_builtin_tensor", value, builtin_type(value.type))


def from_builtin(value: ir.Value, unsigned: bool) -> ir.Value:
    """Converts a builtin tensor to a torch one. A scalar becomes a tensor of rank 0."""
    if not isinstance(value.type, ir.ShapedType):
        value = tensor.from_elements(tensors.tensor_type([], value.type), [value])
    wanted = value_tensor_type(value.type, unsigned)
    unwrapper = ops.producer(value, "torch_c.to_builtin_tensor")
    if unwrapper and unwrapper.operands[0].type == wanted:
        return unwrapper.operands[0]
    return _convert("from_builtin_tensor", value, wanted)


def to_index(value: ir.Value) -> Index:
    number = _convert("to_i64", value, ir.IntegerType.get_signless(64))
    wrapper = ops.producer(value, "torch_c.from_i64")
    return Index(arith.index_cast(ir.IndexType.get(), wrapper.operands[0] if wrapper else number))


def from_index(index: ir.Value) -> ir.Value:
    cast = ops.producer(index, "arith.index_cast")
    number = cast.operands[0] if cast else arith.index_cast(ir.IntegerType.get_signless(64), index)
    return _convert("from_i64", number, ir.Type.parse("!torch.int"))


def _convert(name: str, value: ir.Value, result: ir.Type) -> ir.Value:
    return ir.Operation.create(f"torch_c.{name}", [result], [value]).result
