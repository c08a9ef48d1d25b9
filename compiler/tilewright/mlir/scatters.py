"""Scatters: some rows of a tensor replaced, at indices that come from data and lie in range."""

from dataclasses import dataclass

from tilewright.mlir import attributes, ir, ops

SCATTER = "iree_linalg_ext.scatter"
_WRITE = "tilewright.write"
_SAME_MEMORY = (
    *(f"tensor.{name}" for name in ("cast", "collapse_shape", "expand_shape", "extract_slice")),
    "flow.tensor.clone",
)


@dataclass(frozen=True)
class Scatter:
    """`target[rows[i]] = updates[i]` for each `i` in order, where `i` may have several axes."""

    op: ir.Operation
    updates: ir.Value
    rows: ir.Value
    gate: ir.Value | None
    """Truth values of the rows' shape, all equal. If they are false, nothing is written."""
    target: ir.Value

    @property
    def read(self) -> list[ir.Value]:
        """Each has the first axes of the updates."""
        return list(self.op.operands)[:-1]


def as_scatter(op: ir.Operation | None) -> Scatter | None:
    if op is None or _WRITE not in op.attributes:
        return None
    updates, rows, *gate, target = op.operands
    return Scatter(op, updates, rows, gate[0] if gate else None, target)


def build_scatter(
    target: ir.Value, rows: ir.Value, updates: ir.Value, gate: ir.Value | None = None
) -> ir.Value:
    operands = [updates, rows, *([] if gate is None else [gate]), target]
    op = ir.Operation.create(SCATTER, [target.type], operands, scatter_settings(), regions=1)
    block = op.regions[0].blocks.append(*[target.type.element_type] * 2)
    with ir.InsertionPoint(block):
        ir.Operation.create("iree_linalg_ext.yield", operands=[block.arguments[0]])
    attributes.put(op, _WRITE, True)
    return op.result


def scatter_settings() -> dict[str, ir.Attribute]:
    return {
        "dimension_map": ir.DenseI64ArrayAttr.get([0]),
        "unique_indices": ir.BoolAttr.get(False),
    }


def storage_of(value: ir.Value) -> ir.Value:
    """The tensor whose memory IREE may use for this one."""
    return ops.origin(value, *_SAME_MEMORY)
