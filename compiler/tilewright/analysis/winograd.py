"""Winograd's transforms, as `transform-convolutions` leaves them."""

from tilewright.mlir import ir, ops
from tilewright.mlir.views import is_window

WINOGRAD = "tilewright.winograd"

RECOMPUTES = "tilewright.recomputes"
"""Marks the operation that convolves directly wherever the output transform is not finite."""


def cropped(transform: ir.Operation) -> list[ir.Operation]:
    """The operations that make an image of a transform's tiles: none for the input's transform."""
    if is_window(ops.producer(transform.operands[0])):
        return []
    (direct,) = ops.users(transform.result)
    (merge,) = ops.users(direct.result)
    (crop,) = ops.users(merge.result)
    return [direct, merge, crop]
