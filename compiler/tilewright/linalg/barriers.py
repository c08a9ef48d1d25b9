"""Keeps some tensors in memory, where IREE would do harm by computing them inside their users."""

from tilewright.linalg.primitive import Primitive, in_memory
from tilewright.mlir import ir, ops

# IREE's runtime binds at most 32 buffers, and each argument is one.
_MAX_ARGUMENTS = 24
_NEVER_FUSED = ("contract", "convolution", "scatter", "scan", "argsort", "clone")


class Barriers:
    """Follows which arguments each value would read if all that computes it were one dispatch."""

    def __init__(self) -> None:
        self._arguments: dict[ir.Value, set[ir.Value]] = {}
        self._of_positions: set[ir.Value] = set()

    def before(self, op: Primitive) -> None:
        if len(self._read_by(op)) > _MAX_ARGUMENTS:
            op.inputs = [in_memory(x) if self._arguments.get(x) else x for x in op.inputs]

    def after(self, op: Primitive, result: ir.Value) -> ir.Value:
        shaped = [each for each in op.inputs if isinstance(each.type, ir.ShapedType)]
        if all(each in self._of_positions for each in shaped):
            # IREE computes these again in each user, where LLVM may or may not fuse a multiply
            # with an add. The floor of a coordinate and its fraction could then disagree.
            if isinstance(op.element, ir.FloatType) and shaped and op.name.startswith("convert"):
                return in_memory(result)
            self._of_positions.add(result)
        self._arguments[result] = set() if op.name in _NEVER_FUSED else self._read_by(op)
        return result

    def _read_by(self, op: Primitive) -> set[ir.Value]:
        return set().union(
            *(self._arguments.get(x, ()) if ops.producer(x) else {x} for x in op.inputs)
        )
