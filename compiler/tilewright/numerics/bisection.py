"""Binary search in scalar code, with the same number of iterations for every element."""

from collections.abc import Callable

from tilewright.mlir import math
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import Scalar, repeat, where


def bit_length(number: Scalar) -> Index:
    return (64 - number.call(math.ctlz)).to_index()


def bisect(rounds: Index, low: Scalar, high: Scalar, holds: Callable[[Scalar], Scalar]) -> Scalar:
    """Returns the first index in [low, high) at which `holds` is false, or else `high`."""

    def halve(_round: Scalar, low: Scalar, high: Scalar) -> list[Scalar]:
        middle = (low + high) >> 1
        is_above = (low < high) & holds(middle)
        return [where(is_above, middle + 1, low), where(is_above, high, middle)]

    return repeat(rounds, [low, high], halve)[0]
