"""Brings the next block into L2 while the current one is multiplied.

A burst of prefetches would stall on the few misses that a core can have in flight. So the block's
cache lines are dealt out evenly over all the rounds of the inner loop that run before it is needed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tilewright.kernels.blocks import Block
from tilewright.mlir import ir, memref, tensors
from tilewright.mlir.emit import Index
from tilewright.targets.table import CACHE_LINE

_L2 = 2  # as LLVM counts locality
_FIXED_POINT = 1 << 16


def prefetch(buffer: ir.Value, address: Index) -> None:
    memref.prefetch(buffer, [address.value], False, _L2, True)


def line_elements(buffer: ir.Value) -> int:
    return CACHE_LINE // tensors.byte_width(buffer.type.element_type)


@dataclass(frozen=True)
class Lookahead:
    """A cursor over a block that is made of equally spaced stretches of memory."""

    buffer: ir.Value
    start: Index
    stride: Index
    """From one stretch to the next."""
    lines: int
    """In a stretch."""
    burst: int
    """Lines fetched in each round."""
    rate: Index
    """Lines passed for each step along K, in fixed point."""
    position: Index

    def after(self, steps: Index) -> Lookahead:
        return replace(self, position=self.position + steps * self.rate)

    def fetch(self) -> None:
        line, width = self.position // _FIXED_POINT, line_elements(self.buffer)
        address = self.start + line // self.lines * self.stride + line % self.lines * width
        for extra in range(self.burst):
            prefetch(self.buffer, address + extra * width)


def look_ahead(
    block: Block, capacity: tuple[int, int], steps: Index, rounds: int
) -> list[Lookahead]:
    """Plans to fetch `block` during `steps` steps along K, or nothing if its strides do not allow.

    `capacity` bounds the block's rows and depth, and a block of that size has `rounds` rounds.
    """
    matrix, (max_rows, max_depth) = block.matrix, capacity
    (*outer, (tile, row_stride)), (*_, (_, k_stride)) = matrix.rows.axes, matrix.columns.axes
    if matrix.rows.is_tiled:
        count, stride = block.rows.length.ceildiv(tile.factor), outer[0][1]
        length = max_depth * tile.factor
    elif matrix.columns.is_contiguous(max_depth):
        count, stride, length = block.rows.length, row_stride, max_depth
    elif matrix.rows.is_contiguous(max_rows):
        count, stride, length = block.depth.length, k_stride, max_rows
    else:
        return []
    width = line_elements(matrix.buffer)
    lines = math.ceil(length / width)
    return [
        Lookahead(
            matrix.buffer,
            start=matrix.row(block.rows.start).address(block.depth.start),
            stride=stride.evaluate(matrix.sizes),
            lines=lines,
            burst=math.ceil(max_rows * max_depth / width / rounds),
            rate=(count * (lines * _FIXED_POINT)) // steps.max(1),
            position=Index(0),
        )
    ]
