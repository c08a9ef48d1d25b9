"""Which element of a matrix each lane holds, from NVIDIA's PTX ISA and AMD's ISA manuals.

`a` is (row, k), `b` is (k, column) and `c` is (row, column), for a lane's element `i`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Instruction(NamedTuple):
    lanes: int
    m: int
    n: int
    k: int
    a: Callable
    b: Callable
    c: Callable


def _nvidia_rows(lane, i):
    return lane // 4 + i // 2 % 2 * 8, lane % 4 * 2 + i % 2 + i // 4 * 8


def _nvidia_columns(lane, i):
    return lane % 4 * 2 + i % 2 + i // 2 * 8, lane // 4


def _nvidia_byte_rows(lane, i):
    return lane // 4 + i // 4 % 2 * 8, lane % 4 * 4 + i % 4 + i // 8 * 16


def _nvidia_byte_columns(lane, i):
    return lane % 4 * 4 + i % 4 + i // 4 * 16, lane // 4


MMA_K16 = Instruction(32, 16, 8, 16, _nvidia_rows, _nvidia_columns, _nvidia_rows)
MMA_K8 = MMA_K16._replace(k=8)
MMA_BYTES = Instruction(32, 16, 8, 32, _nvidia_byte_rows, _nvidia_byte_columns, _nvidia_rows)
MMA_BYTES_M8 = MMA_BYTES._replace(m=8, k=16)
MFMA = Instruction(
    *(64, 16, 16, 16),
    a=lambda lane, i: (lane % 16, lane // 16 * 4 + i),
    b=lambda lane, i: (lane // 16 * 4 + i, lane % 16),
    c=lambda lane, i: (lane // 16 * 4 + i, lane % 16),
)
MFMA_BYTES = MFMA._replace(
    k=32,
    a=lambda lane, i: (lane % 16, lane // 16 * 8 + i),
    b=lambda lane, i: (lane // 16 * 8 + i, lane % 16),
)
WMMA_RDNA3 = Instruction(
    *(32, 16, 16, 16),
    a=lambda lane, i: (lane % 16, i),
    b=lambda lane, i: (i, lane % 16),
    c=lambda lane, i: (2 * i + lane // 16, lane % 16),
)
WMMA_RDNA4 = Instruction(
    *(32, 16, 16, 16),
    a=lambda lane, i: (lane % 16, lane // 16 * 8 + i),
    b=lambda lane, i: (lane // 16 * 8 + i, lane % 16),
    c=lambda lane, i: (lane // 16 * 8 + i, lane % 16),
)


def wgmma_rows(thread, i):
    """Of the accumulators, and of a left-hand side in registers, among 128 threads."""
    row, column = _nvidia_rows(thread % 32, i)
    return thread // 32 * 16 + row, column


def wgmma_addresses(descriptor, rows, is_transposed, size):
    """Of each element of `size` bytes in an operand of `rows` by 32 bytes in shared memory."""
    start, leading, stride = ((descriptor >> at & 0x3FFF) * 16 for at in (0, 16, 32))
    line = {1: 128, 2: 64, 3: 32}[descriptor >> 62 & 3]
    row, k = np.ogrid[:rows, : 32 // size]
    if is_transposed:
        plain = row * 2 % line + row * 2 // line * leading + k % 8 * line + k // 8 * stride
    else:
        plain = k * size + row % 8 * line + row // 8 * stride
    plain += start
    return plain ^ (plain >> 7) % (line // 16) << 4


def places(layout, lanes, elements):
    """Two arrays of lanes by elements."""
    return tuple(np.broadcast_arrays(*layout(*np.ogrid[:lanes, :elements])))
