"""Packs constant weights now, so that no call has to.

    %w = util.global.load @w : tensor<8640x3200xf16>
    %rhs = linalg.pack %w inner_tiles = [16, 1]

becomes

    %rhs = util.global.load @w.packed : tensor<540x3200x16x1xf16>
"""

import math

import numpy as np

from tilewright.constants import Constants
from tilewright.mlir import attributes, ir, ops, tensors
from tilewright.options import Options
from tilewright.tiling.relayout import Groups, source_of
from tilewright.tiling.schedule import Schedule
from tilewright.unit import Unit


def pack_weights(unit: Unit, _options: Options) -> None:
    constants = Constants(unit)
    packed: dict[tuple[str, str, ir.Type], ir.Operation] = {}
    for pack in ops.walk(unit.op, "linalg.pack"):
        source = source_of(pack.operands[0])
        if source.value not in constants or not _feeds_our_kernel(pack):
            continue
        name, (width, together) = (
            constants.name(source.value),
            attributes.get(pack, "static_inner_tiles"),
        )
        key = (name, str(source.groups), pack.result.type)
        with ops.before(pack):
            if key in packed:
                load = packed[key].clone().operation
            else:
                panels = _panels(constants.values(source.value), source.groups, width, together)
                load = packed[key] = constants.load(
                    f"{name}.packed",
                    panels.reshape(pack.result.type.shape),
                    tensors.element_type(pack.result),
                    layout=f"panels of {width}, from {source.value.type}",
                ).owner.operation
            ops.replace(pack, [load.result])
    constants.drop_unused()


def _feeds_our_kernel(pack: ir.Operation) -> bool:
    return any(Schedule.of(user) for user in ops.users(pack.result))


def _panels(values: np.ndarray, groups: Groups, width: int, together: int) -> np.ndarray:
    """From [batch, rows, K] to [batch, panel, K / together, row, together], padded with zeros."""
    order = [axis for group in groups for axis in group]
    units = [axis for axis in range(values.ndim) if axis not in order]
    *_, rows, depth = (math.prod(values.shape[axis] for axis in group) for group in groups)
    steps = depth // together, together
    matrices = values.transpose([*order, *units]).reshape(-1, rows, *steps)
    whole, rest = divmod(rows, width)
    panels = np.zeros((len(matrices), whole + bool(rest), steps[0], width, together), values.dtype)
    by_row = panels.swapaxes(2, 3)
    by_row[:, :whole] = matrices[:, : whole * width].reshape(len(matrices), whole, width, *steps)
    if rest:
        by_row[:, whole, :rest] = matrices[:, whole * width :]
    return panels
