"""Rebuilds the `init` operand of a linalg operation whose result changes its shape or layout."""

from collections.abc import Sequence

from tilewright.mlir import ir, linalg, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.structured import Operand, is_blank, splat_of


def resized(blank: ir.Value, sizes: Sequence[Index]) -> ir.Value:
    """Returns a tensor of new sizes that is empty or filled with one value, as `blank` is."""
    scalar, empty = splat_of(blank), tensors.empty(sizes, tensors.element_type(blank))
    return empty if scalar is None else linalg.fill(scalar, outs=[empty])


def reordered(start: ir.Value, order: Sequence[int]) -> ir.Value:
    if list(order) == sorted(order) or not is_blank(start):
        return tensors.transpose(start, order)
    return resized(start, [tensors.size(start, axis) for axis in order])


def restart(init: Operand, loops: Sequence[int]) -> Operand:
    """Returns `init` with its axes transposed into the order of `loops`."""
    return Operand(reordered(init.value, [init.axes.index(loop) for loop in loops]), tuple(loops))
