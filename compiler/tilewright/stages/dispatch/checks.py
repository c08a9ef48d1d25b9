"""Finds the range checks of indices that can be fused into a kernel that reads those indices."""

import math
from collections.abc import Iterator

from tilewright.loops.bodies import SHORT
from tilewright.loops.coordinates import AxisSizes, Subscript, size_of
from tilewright.mlir import ir, ops
from tilewright.mlir.extents import ONE, shape_of
from tilewright.patterns.checks import as_range_check
from tilewright.stages.dispatch.fusable import all_follow

KernelAxes = tuple[int | None, ...]
"""The kernel's axis for each axis of the indices, or None where the check needs its own loop."""


def checks_of(indices: ir.Value, root: ir.Operation) -> Iterator[ir.Operation]:
    """Yields the range checks of `indices` before `root` whose flags are read only after it."""
    for op in (each for each in ops.users(indices) if each.operands[0] == indices):
        if as_range_check(op) and all_follow([root], op) and all_follow(ops.users(op.result), root):
            yield op


def kernel_axes(indices: ir.Value, subscript: Subscript, sizes: AxisSizes) -> KernelAxes | None:
    """Maps the axes of the indices to those of a kernel that reads them at this subscript. Returns
    None if the kernel could not check them all.

    The check gets its own loop over an axis that is short or that a reduction runs along. Kernel
    axes that the indices lack must be static, or an empty result would leave the indices unchecked.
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
