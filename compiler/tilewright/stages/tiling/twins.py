"""Lets the rounded twin of an activation replace it, so that only the twin is stored."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from tilewright.core.options import Options
from tilewright.mlir import ir, linalg, ops, tensors
from tilewright.mlir.contraction import as_contraction
from tilewright.mlir.scalars import Scalar
from tilewright.mlir.structured import (
    Operand,
    Structured,
    as_elementwise,
    as_structured,
    generic,
    number_of,
    splat_of,
)
from tilewright.mlir.views import view_again, viewed
from tilewright.stages.tiling.layers import Windows

LEAST_ELEMENTS = 1 << 16
"""A smaller activation stays in L2, where its floats cost little."""


def stand_in(rounding: ir.Operation, decode: Callable[[], ir.Value], options: Options) -> None:
    """Has the other readers of a rounding's input decode its result, if all of them can."""
    source = rounding.operands[0]
    uses = [(x.owner.operation, x.operand_number) for x in source.uses if x.owner != rounding]

    def can_decode(user: ir.Operation) -> bool:
        is_fusion = as_structured(user) and not as_contraction(user) and not viewed(user)
        is_later = user.block == rounding.block and rounding.is_before_in_block(user)
        return bool(is_fusion) and is_later and not options.excludes(user)

    if as_elementwise(ops.producer(source)) and all(can_decode(user) for user, _ in uses):
        for user, position in uses:
            with ops.before(user):
                user.operands[position] = decode()


@dataclass(frozen=True)
class MaxPool:
    """Rounding keeps the order of values, so it can come before a maximum."""

    op: Structured
    windows: Windows

    @staticmethod
    def behind(value: ir.Value) -> MaxPool | None:
        pool = as_structured(ops.producer(value))
        if pool is None or pool.is_elementwise or not pool.only_op("arith.maximumf"):
            return None
        (read, *others), start = pool.inputs, number_of(splat_of(pool.init.value))
        windows = Windows.behind(read.value, -math.inf)
        is_plain = not others and read.axes[-value.type.rank :] == pool.init.axes
        return MaxPool(pool, windows) if windows.views and is_plain and start == -math.inf else None

    def of(
        self, image: ir.Value, lowest: Scalar, larger: Callable[[Scalar, Scalar], Scalar]
    ) -> ir.Value:
        """The same pooling of another image."""
        for view in self.windows.views:
            image = view_again(view, image, lambda _: lowest.value)
        blank = tensors.empty(tensors.shape(self.op.op.result), lowest.type)
        return generic(
            [Operand(image, self.op.inputs[0].axes)],
            Operand(linalg.fill(lowest.value, outs=[blank]), self.op.init.axes),
            lambda x, so_far: larger(Scalar(so_far, lowest.is_unsigned), Scalar(x)).value,
        )
