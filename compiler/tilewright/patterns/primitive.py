"""The operators that the frontend leaves, and how their parameters are written in the IR.

    torch.operator "torch.aten.slice"(%x, %rows, %start) {offsets = ["#2", 0], steps = [1, 2]}

The operands are the inputs, the result's dynamic sizes, and then the dynamic parameters, to which
the attributes refer by position.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.mlir import attributes, flow, ir, linalg, ops, tensor, tensors, torch_types
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import Scalar
from tilewright.mlir.structured import Operand, generic

OPERATOR = "torch.operator"


def create(
    name: str, inputs: Sequence[ir.Value], sizes: Sequence[Index], result: ir.Type, **settings: Any
) -> ir.Value:
    operands = [*inputs, *map(torch_types.from_index, tensors.dynamic_sizes(sizes))]

    def encode(setting: Any) -> Any:
        if isinstance(setting, Index):
            if setting.static is not None:
                return setting.static
            operands.append(torch_types.from_index(setting.value))
            return f"#{len(operands) - 1}"
        return [encode(each) for each in setting] if isinstance(setting, list | tuple) else setting

    given = {key: value for key, value in settings.items() if value is not None}
    named = {key: attributes.to_attribute(encode(value)) for key, value in given.items()}
    named["name"] = ir.StringAttr.get(f"torch.{name}")
    return ir.Operation.create(OPERATOR, [result], operands, named).result


class Primitive:
    """An operator, with its operands in MLIR's own types. An input may be a scalar."""

    def __init__(self, op: ir.Operation) -> None:
        self.op = op
        self.name = self["name"].rpartition(".")[2]
        given = [each for each in op.operands if not torch_types.is_int(each)]
        self.inputs = [torch_types.to_builtin(each) for each in given]
        self.type = torch_types.builtin_type(op.result.type)
        self.element, self.axes = self.type.element_type, tuple(range(self.type.rank))
        dynamic = map(torch_types.to_index, list(op.operands)[len(given) :])
        self.sizes = [
            next(dynamic) if self.type.is_dynamic_size(size) else Index(size)
            for size in self.type.shape
        ]
        self._is_unsigned = any(map(torch_types.is_unsigned, given))

    def __getitem__(self, name: str) -> Any:
        return attributes.get(self.op, name)

    def indices(self, name: str) -> list[Index]:
        return [
            torch_types.to_index(self.op.operands[int(each[1:])])
            if isinstance(each, str)
            else Index(each)
            for each in self[name]
        ]

    def scalar(self, value: ir.Value) -> Scalar:
        return Scalar(value, self._is_unsigned)

    def tabulate(self, inputs: Sequence[Operand], compute: Callable[..., Scalar]) -> ir.Value:
        """Builds the result as an elementwise `compute` of the inputs."""
        init = Operand(tensors.empty(self.sizes, self.element), self.axes)
        return generic(inputs, init, lambda *values: compute(*map(self.scalar, values[:-1])).value)


def loop_index(axis: int) -> ir.Value:
    """Returns the current index of a loop. Call it in the body of a `linalg.generic`."""
    return linalg.IndexOp(axis).result


def position(axis: int) -> Scalar:
    return Scalar.of_index(Index(loop_index(axis)))


def clamped(index: Scalar, size: Index) -> ir.Value:
    """Clamps an index so that no read is out of bounds. The frontend's checks report bad ones."""
    return index.min(Scalar.of_index(size) - 1).max(0).to_index().value


def in_memory(value: ir.Value) -> ir.Value:
    """Forces a tensor to be stored, for a user that reads it at random and not tile by tile.

    IREE would otherwise fuse the producer into that user, and compute all of the tensor on the
    stack. A clone blocks the fusion, and IREE later elides the copy itself.
    """
    if ops.producer(value) is None or ops.producer(value, "util.global.load"):
        return value
    return flow.tensor_clone(value, tensors.dynamic_sizes(tensors.shape(value)))


def read(source: ir.Value, indices: Sequence[ir.Value]) -> Scalar:
    return Scalar(tensor.extract(source, indices))
