"""Scatters, which update rows of a tensor at indices that come from data and are in range."""

from dataclasses import dataclass

from tilewright.mlir import attributes, ir, ops, tags
from tilewright.mlir.extensions import Combine, build

SCATTER = "iree_linalg_ext.scatter"
_SAME_MEMORY = (
    *(f"tensor.{name}" for name in ("cast", "collapse_shape", "expand_shape", "extract_slice")),
    "flow.tensor.clone",
)


@dataclass(frozen=True)
class Scatter:
    """`target[rows[i]] = updates[i]` for each `i` in order, where `i` may have several axes.

    One that accumulates combines the update with the old value instead.
    """

    op: ir.Operation
    updates: ir.Value
    rows: ir.Value
    gate: ir.Value | None
    """A boolean for each row, all of them equal. If they are false, nothing is written."""
    target: ir.Value

    @property
    def read(self) -> list[ir.Value]:
        """The operands other than the target. Each has the leading axes of the updates."""
        return list(self.op.operands)[:-1]

    @property
    def accumulates(self) -> bool:
        return bool(ops.users(ops.body(self.op).arguments[1]))

    def combine(self, update: ir.Value, old: ir.Value) -> ir.Value:
        """Combines an update with the old value, by cloning the body at the insertion point."""
        *work, end = ops.operations(body := ops.body(self.op))
        mapping = dict(zip(body.arguments, (update, old), strict=True))
        for op in work:
            ops.clone(op, mapping)
        return mapping[end.operands[0]]


def as_scatter(op: ir.Operation | None) -> Scatter | None:
    if op is None or tags.WRITE not in op.attributes:
        return None
    updates, rows, *gate, target = op.operands
    return Scatter(op, updates, rows, gate[0] if gate else None, target)


def build_scatter(
    target: ir.Value,
    rows: ir.Value,
    updates: ir.Value,
    gate: ir.Value | None = None,
    combine: Combine | None = None,
) -> ir.Value:
    inputs = [updates, rows, *([] if gate is None else [gate])]
    settings = {
        "dimension_map": ir.DenseI64ArrayAttr.get([0]),
        "unique_indices": ir.BoolAttr.get(False),
    }
    op = build(SCATTER, inputs, [target], settings, combine or (lambda update, _old: update))
    attributes.put(op, tags.WRITE, True)
    return op.result


def storage_of(value: ir.Value) -> ir.Value:
    """Returns the tensor whose memory IREE may share with this one."""
    return ops.origin(value, *_SAME_MEMORY)
