"""Moves a slice up through the operations that only it needs, so that they compute less.

    %y = linalg.generic ins(%x, %w : tensor<?x8xf32>, tensor<4x8xf32>)
    %last = tensor.extract_slice %y[%row, 0] [1, 4]

becomes

    %part = tensor.extract_slice %x[%row, 0] [1, 8]
    %last = linalg.generic ins(%part, %w)

A language model that is asked for its last position then runs most of its last layer on that alone.
"""

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.core.weight_table import loaded_name
from tilewright.mlir import extents, ir, ops, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import ZERO, shape_of
from tilewright.mlir.starts import resized
from tilewright.mlir.structured import (
    Operand,
    Structured,
    as_copy,
    as_structured,
    is_blank,
    rebuild,
)
from tilewright.patterns.contraction import as_contraction
from tilewright.patterns.views import is_block


def hoist_slices(unit: Unit, _options: Options) -> None:
    for op in reversed(ops.walk(unit.op, "tensor.extract_slice")):
        if not is_block(op):
            continue
        starts, lengths, _ = extents.window(op)
        parts = enumerate(zip(starts, lengths, shape_of(op.operands[0]), strict=True))
        cut = [axis for axis, (start, length, size) in parts if (start, length) != (ZERO, size)]
        region = _region(op, cut[0]) if len(cut) == 1 else {}
        if any(as_contraction(each) for each in region):
            with ops.before(op):
                start = starts[cut[0]].evaluate(extents.value_of)
                part = _on_part(region, start, tensors.size(op.result, cut[0]))
                op.result.replace_all_uses_with(tensors.cast(part, tensors.static_shape(op.result)))
    ops.erase_unused(unit.op)


def _region(slice_: ir.Operation, axis: int) -> dict[ir.Operation, int]:
    """Maps each operation that only this slice needs to the loop to cut in it, last one first."""
    region: dict[ir.Operation, int] = {}
    wanted: dict[ir.Value, set[int | None]] = {slice_.operands[0]: {axis}}
    pending = {ops.producer(slice_.operands[0])}
    while pending := {op for op in pending if op is not None and op.block == slice_.block}:
        pending.remove(last := ops.last_of(pending))
        op = as_structured(last)
        if op is None or not all(x == slice_ or x in region for x in ops.users(last.result)):
            continue
        own, *others = wanted[last.result]
        if not others and own is not None and _can_cut(op, loop := op.init.axes[own]):
            region[last] = loop
            for each in op.inputs:
                at = each.axes.index(loop) if loop in each.axes else None
                wanted.setdefault(each.value, set()).add(at)
                pending.add(ops.producer(each.value))
    return region


def _can_cut(op: Structured, loop: int | None) -> bool:
    """Whether to cut this loop. A copy is a free view anyway, and a cut weight cannot be packed."""
    if loop is None or as_copy(op.op) or ops.walk(op.op, "linalg.index", "tensor.extract"):
        return False
    weights = [each for each in op.inputs if loaded_name(each.value)]
    # Attention's contractions have no weight, and must stay whole to be recognized.
    keeps_weight = weights and not any(loop in each.axes for each in weights)
    if (contraction := as_contraction(op.op)) and (contraction.is_convolution or not keeps_weight):
        return False
    return is_blank(op.init.value)


def _on_part(region: dict[ir.Operation, int], start: Index, length: Index) -> ir.Value:
    parts: dict[ir.Value, ir.Value] = {}
    for original, loop in reversed(region.items()):
        op = as_structured(original)
        assert op is not None
        inputs = list(op.inputs)
        for at, each in enumerate(inputs):
            if loop in each.axes:
                axis = each.axes.index(loop)
                part = parts.get(each.value) or tensors.narrow(each.value, axis, start, length)
                inputs[at] = Operand(part, each.axes)
        sizes = tensors.shape(op.init.value)
        sizes[op.init.axes.index(loop)] = length
        with original.location:
            result = rebuild(original, inputs, Operand(resized(op.init.value, sizes), op.init.axes))
        parts[original.result] = result
    return result
