"""Finds the checks of indices that a fusion can make while it reads those indices."""

import math
from collections.abc import Iterator

from tilewright.loops.bodies import SHORT
from tilewright.loops.coordinates import AxisSizes, Subscript, size_of
from tilewright.mlir import ir, ops
from tilewright.mlir.extents import ONE, shape_of
from tilewright.patterns.checks import as_range_check

KernelAxes = tuple[int | None, ...]
"""Holds the kernel's axis that runs along each axis of the indices, if there is one."""


def checks_of(indices: ir.Value, root: ir.Operation) -> Iterator[ir.Operation]:
    """Lists those whose flags are not read until after the fusion that ends with the root."""
    for op in (each for each in ops.users(indices) if each.operands[0] == indices):
        if as_range_check(op) and op.block == root.block and op.is_before_in_block(root):
            readers = ops.users(op.result)
            if all(x.block == root.block and root.is_before_in_block(x) for x in readers):
                yield op


def kernel_axes(indices: ir.Value, subscript: Subscript, sizes: AxisSizes) -> KernelAxes | None:
    """Tells how a kernel that reads the indices at this place can visit them all.

    The check loops over an axis by itself if that is short, or if a reduction runs along it. Any
    other axis of the kernel must be static, or else an empty result would leave indices unchecked.
    """
    found: list[int | None] = []
    for each, size in zip(subscript, shape_of(indices), strict=True):
        is_whole = each.axis is not None and size_of(each.axis, sizes) == size
        if size != ONE and is_whole and isinstance(each.axis, int) and each.axis not in found:
            found.append(each.axis)
        elif (is_whole and each.axis not in sizes) or (size.static or math.inf) <= SHORT:
            found.append(None)
        else:
            return None
    are_static = all(size.static for axis, size in sizes.items() if axis not in found)
    return tuple(found) if are_static else None
