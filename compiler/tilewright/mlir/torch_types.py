"""Crossing between `!torch.vtensor` and `tensor`. The torch dialect has no Python bindings."""

import re

from tilewright.mlir import ir

_VALUE_TENSOR = re.compile(r"!torch\.vtensor<\[(?P<sizes>[\d?,]*)\],[su]?(?P<element>\w+)>")


def builtin_type(torch_type: ir.Type) -> ir.RankedTensorType:
    parts = _VALUE_TENSOR.fullmatch(str(torch_type))
    assert parts is not None, f"{torch_type} is not a ranked value tensor"
    sizes = "".join(f"{size}x" for size in parts["sizes"].split(",") if size)
    return ir.Type.parse(f"tensor<{sizes}{parts['element']}>")


def to_builtin(value: ir.Value) -> ir.Value:
    result = builtin_type(value.type)
    return ir.Operation.create("torch_c.to_builtin_tensor", [result], [value]).result


def from_builtin(value: ir.Value, torch_type: ir.Type) -> ir.Value:
    return ir.Operation.create("torch_c.from_builtin_tensor", [torch_type], [value]).result
