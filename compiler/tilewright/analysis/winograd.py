"""Winograd's transforms, as `transform-convolutions` leaves them."""

import math

from tilewright.mlir import ir, ops
from tilewright.mlir.structured import as_structured
from tilewright.patterns.views import is_window

# Image networks halve the side when they double the channels: it is 56 at 64 of them.
_SIDE_TIMES_CHANNELS = 3584


def estimated_side(channels: int) -> int:
    """Stands in for a dynamic height or width."""
    return math.ceil(_SIDE_TIMES_CHANNELS / channels)


def cropped(transform: ir.Operation) -> list[ir.Operation]:
    """The operations that make an image of a transform's tiles: none for the input's transform."""
    if is_window(ops.producer(transform.operands[0])):
        return []
    (direct,) = ops.users(transform.result)
    (merge,) = ops.users(direct.result)
    (crop,) = ops.users(merge.result)
    return [direct, merge, crop]


def first_point_axis(transform: ir.Operation) -> int:
    """Finds the first of the two axes of a tile's points, in the transformed domain.

    The axes before it count the tiles, and those after the two make up the channels.
    """
    op = as_structured(transform)
    assert op is not None
    source, matrix, _ = op.inputs
    is_output = bool(cropped(transform))
    return source.axes.index(matrix.axes[1]) if is_output else op.init.axes.index(matrix.axes[0])
