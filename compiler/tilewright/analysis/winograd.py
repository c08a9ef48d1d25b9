"""Reads Winograd's transforms from the IR that `transform-convolutions` produces."""

import math

from tilewright.mlir import ir, ops
from tilewright.mlir.structured import as_structured
from tilewright.patterns.views import is_window

# Image networks halve the side as they double the channels, and have a side of 56 at 64 channels.
_SIDE_TIMES_CHANNELS = 3584


def estimated_side(channels: int) -> int:
    """Estimates an image's dynamic height or width from its channels."""
    return math.ceil(_SIDE_TIMES_CHANNELS / channels)


def cropped(transform: ir.Operation) -> list[ir.Operation]:
    """Lists the operations that assemble an output transform's tiles into the image. An input
    transform has none."""
    if is_window(ops.producer(transform.operands[0])):
        return []
    (direct,) = ops.users(transform.result)
    (merge,) = ops.users(direct.result)
    (crop,) = ops.users(merge.result)
    return [direct, merge, crop]


def first_point_axis(transform: ir.Operation) -> int:
    """Finds the first of the two axes that index a tile's points in the transformed domain.

    The axes before it count the tiles, and those after the two make up the channels.
    """
    op = as_structured(transform)
    assert op is not None
    source, matrix, _ = op.inputs
    is_output = bool(cropped(transform))
    return source.axes.index(matrix.axes[1]) if is_output else op.init.axes.index(matrix.axes[0])
