"""Finds the dynamic sizes of an MLIR function's arguments that must agree.

Linalg leaves it undefined when the operands of one loop differ in size, and a kernel would read
out of bounds. The signature gives such sizes one name, so the runtime refuses the call instead.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from tilewright.mlir import ir, ops, tensors
from tilewright.mlir.structured import as_structured
from tilewright_runtime.format.signature import Size, TensorSpec


class _EqualSizes:
    """A union-find over sizes. A class that holds a known number has it as its root."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def root(self, size: Hashable) -> Hashable:
        while size in self._parents:
            size = self._parents[size]
        return size

    def join(self, a: Hashable, b: Hashable) -> None:
        a, b = self.root(a), self.root(b)
        if isinstance(a, int):
            a, b = b, a
        if a != b and not isinstance(a, int):
            self._parents[a] = b


def constrain_inputs(entry: ir.Operation, inputs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    """Returns `inputs` with one name, or one number, for the dynamic sizes that must agree."""
    equal = _EqualSizes()
    for op in ops.operations(ops.body(entry)):
        _join_sizes(op, equal)
    names: dict[Hashable, str] = {}

    def constrained(size: Hashable) -> Size:
        root = equal.root(size)
        return root if isinstance(root, int) else names.setdefault(root, f"d{len(names)}")

    return tuple(
        replace(spec, shape=tuple(map(constrained, _sizes(argument))))
        for spec, argument in zip(inputs, ops.body(entry).arguments, strict=True)
    )


def _sizes(value: ir.Value) -> list[Hashable]:
    shape = tensors.static_shape(value)
    return [(value, axis) if size is None else size for axis, size in enumerate(shape)]


def _join_sizes(op: ir.Operation, equal: _EqualSizes) -> None:
    if structured := as_structured(op):
        for operand in [*structured.inputs, structured.init]:
            for axis, loop in enumerate(operand.axes):
                if loop is not None:
                    equal.join(_sizes(operand.value)[axis], (op, loop))
        same_shape = [structured.init.value]
    elif op.name == "tensor.dim" and (index := ops.producer(op.operands[1], "arith.constant")):
        equal.join(_sizes(op.operands[0])[index.attributes["value"].value], (op.result,))
        return
    elif op.name == "tensor.empty":
        dynamic = [size for size in _sizes(op.result) if not isinstance(size, int)]
        for size, operand in zip(dynamic, op.operands, strict=True):
            equal.join(size, (operand,))
        return
    elif op.name == "tensor.cast" or op.name.startswith(("arith.", "math.")):
        same_shape = list(op.operands)
    else:
        return
    for value in same_shape:
        if all(isinstance(each.type, ir.RankedTensorType) for each in (value, op.results[0])):
            for a, b in zip(_sizes(value), _sizes(op.results[0]), strict=True):
                equal.join(a, b)
