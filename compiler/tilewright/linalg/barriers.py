"""Keeps some tensors in memory, where IREE would do harm by computing them inside their users."""

from tilewright.linalg.primitive import Primitive, in_memory
from tilewright.mlir import ir, ops

# IREE's runtime binds at most 32 buffers, and each argument is one.
_MAX_ARGUMENTS = 24
_NEVER_FUSED = ("contract", "convolution", "scatter", "scan", "argsort", "clone")


class Barriers:
    """Follows what each value would read if all that computes it were one dispatch."""

    def __init__(self) -> None:
        self._arguments: dict[ir.Value, set[ir.Value]] = {}
        self._of_positions: set[ir.Value] = set()
        self._unread: dict[ir.Value, set[int]] = {}
        """The axes along which a value, fused with its producers, would read no tensor."""

    def before(self, op: Primitive) -> None:
        # To know the length of such a loop, IREE would keep the whole value, on the stack.
        if op.name == "reduce" and self._unread.get(op.inputs[0], set()) & set(op["axes"]):
            op.inputs[0] = in_memory(op.inputs[0])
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
        self._unread[result] = {a for a in self._unread_axes(op) if op.sizes[a].static != 1}
        self._arguments[result] = set() if op.name in _NEVER_FUSED else self._read_by(op)
        return result

    def _unread_axes(self, op: Primitive) -> set[int]:
        every = set(op.axes)
        inputs = op.inputs[1:] if op.name == "gather" else op.inputs
        shaped = [x for x in inputs if isinstance(x.type, ir.ShapedType) and x.type.rank]
        unread = [self._unread.get(x, set()) for x in shaped]
        if op.name in (*_NEVER_FUSED, "reduce", "reduce_window", "slice_scatter"):
            return set()
        if not shaped:
            return every
        if op.name == "broadcast_in_dim":
            return every - {axis for at, axis in enumerate(op["axes"]) if at not in unread[0]}
        if op.name == "permute":
            return {at for at, axis in enumerate(op["order"]) if axis in unread[0]}
        return every if op.name == "view" and unread[0] else every.intersection(*unread)

    def _read_by(self, op: Primitive) -> set[ir.Value]:
        return set().union(
            *(self._arguments.get(x, ()) if ops.producer(x) else {x} for x in op.inputs)
        )
