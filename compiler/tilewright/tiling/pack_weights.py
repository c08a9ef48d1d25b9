"""Packs constant weights now, so that no call has to.

    %w = util.global.load @w : tensor<8640x3200xf16>
    %rhs = linalg.pack %w inner_tiles = [16, 1]

becomes

    %rhs = util.global.load @w.packed : tensor<540x3200x16x1xf16>
"""

import math

import numpy as np

from tilewright import weights
from tilewright.mlir import attributes, ir, ops
from tilewright.options import Options
from tilewright.tiling.relayout import Groups, source_of
from tilewright.tiling.schedule import Schedule
from tilewright.unit import Unit

LAYOUT = "tilewright.layout"


def pack_weights(unit: Unit, _options: Options) -> None:
    constants = weights.declarations(unit.op)
    packed: dict[tuple[str, str, int], ir.Operation] = {}
    for pack in ops.walk(unit.op, "linalg.pack"):
        source = source_of(pack.operands[0])
        name = weights.loaded_name(source.value)
        if name is None or name not in constants or not _feeds_our_kernel(pack):
            continue
        width = attributes.get(pack, "static_inner_tiles")[0]
        key = (name, str(source.groups), width)
        with ops.before(pack):
            if key not in packed:
                panels = _panels(unit.weights.values(constants[name]), source.groups, width)
                packed[key] = unit.weights.declare(
                    unit.op, f"{name}.packed", pack.result.type, panels
                )
                attributes.put(packed[key], LAYOUT, f"panels of {width}, from {source.value.type}")
            ops.replace(pack, [weights.load_weight(packed[key])])
    ops.erase_unused(unit.op)
    loaded = {weights.loaded_name(op.result) for op in ops.walk(unit.op, "util.global.load")}
    for name in constants.keys() - loaded:
        unit.weights.remove(constants[name])


def _feeds_our_kernel(pack: ir.Operation) -> bool:
    return any(Schedule.of(user) for user in ops.users(pack.result))


def _panels(values: np.ndarray, groups: Groups, width: int) -> np.ndarray:
    """From [batch, rows, K] to [batch, panel, K, row in panel], padded with zeros."""
    order = [axis for group in groups for axis in group]
    units = [axis for axis in range(values.ndim) if axis not in order]
    *_, rows, depth = (math.prod(values.shape[axis] for axis in group) for group in groups)
    matrices = values.transpose([*order, *units]).reshape(-1, rows, depth)
    whole, rest = divmod(rows, width)
    panels = np.zeros((len(matrices), whole + bool(rest), depth, width), values.dtype)
    by_row = panels.swapaxes(2, 3)
    by_row[:, :whole] = matrices[:, : whole * width].reshape(len(matrices), whole, width, depth)
    if rest:
        by_row[:, whole, :rest] = matrices[:, whole * width :]
    return panels
