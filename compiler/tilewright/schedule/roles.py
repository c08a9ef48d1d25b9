"""Sorts the loops of a contraction into batch, M, N and K, and decides which operand is which."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.mlir.structured import Operand
from tilewright.patterns.contraction import Contraction

THIN = 4
"""A side with at most this many rows or columns is too thin to fill vector lanes."""


@dataclass(frozen=True)
class Roles:
    """The loops of `result[batch, m, n] = sum over k of lhs[batch, m, k] * rhs[batch, n, k]`.

    Each role lists its loops from the outermost in. Loops of size 1 have no role.
    """

    lhs: Operand
    rhs: Operand
    result: Operand
    batch: list[int]
    m: list[int]
    n: list[int]
    k: list[int]


def assign_roles(contraction: Contraction, quantized: Operand | None = None) -> Roles:
    """Makes N, along which vectors run, the result's contiguous side, unless that is thin.

    An operand that is to be quantized has to be the right-hand side.
    """
    result = contraction.init
    plain = _roles(contraction.lhs, contraction.rhs, result)
    if contraction.is_convolution or quantized == contraction.rhs:
        return plain
    swapped = _roles(contraction.rhs, contraction.lhs, result)
    if quantized == contraction.lhs:
        return swapped
    preferred, other = (swapped, plain) if innermost(result) in plain.m else (plain, swapped)
    rows, columns = extent(result, preferred.m), extent(result, preferred.n)
    is_thin = columns is not None and columns <= THIN and (rows is None or rows > columns)
    return other if is_thin else preferred


def extent(operand: Operand, loops: Sequence[int]) -> int | None:
    """Returns the product of the loops' sizes, or None if it is dynamic."""
    sizes = [operand.static_size(loop) for loop in loops]
    return None if None in sizes else math.prod(size for size in sizes if size is not None)


def innermost(operand: Operand) -> int | None:
    """Returns the loop along which the operand is contiguous."""
    return next(reversed(_moving(operand)), None)


def _moving(operand: Operand) -> list[int]:
    return [loop for loop in operand.loops if operand.static_size(loop) != 1]


def _roles(lhs: Operand, rhs: Operand, result: Operand) -> Roles:
    kept = _moving(result)
    return Roles(
        lhs,
        rhs,
        result,
        batch=[loop for loop in kept if loop in lhs.axes and loop in rhs.axes],
        m=[loop for loop in kept if loop not in rhs.axes],
        n=[loop for loop in kept if loop not in lhs.axes],
        k=[loop for loop in _moving(lhs) if loop not in kept],
    )
