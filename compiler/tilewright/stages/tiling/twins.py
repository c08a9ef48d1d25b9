"""Lets the rounded twin of an activation replace it, so that only the twin is stored."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from tilewright.core.options import Options
from tilewright.mlir import arith, ir, linalg, ops, tensors
from tilewright.mlir.scalars import Scalar
from tilewright.mlir.structured import (
    Operand,
    Structured,
    as_elementwise,
    as_structured,
    convert_float,
    generic,
    number_of,
    splat_of,
)
from tilewright.patterns.contraction import as_contraction
from tilewright.patterns.views import view_again, viewed
from tilewright.stages.tiling.layers import Windows

LEAST_ELEMENTS = 1 << 16
"""A smaller activation stays in L2, where its floats cost little."""


def stand_in(
    source: ir.Value, rounding: ir.Operation, decode: Callable[[], ir.Value], options: Options
) -> None:
    """Has the readers of the floats decode the twin that `rounding` makes, if all of them can."""
    uses = [(x.owner.operation, x.operand_number) for x in source.uses if x.owner != rounding]

    def can_decode(user: ir.Operation) -> bool:
        is_fusion = as_structured(user) and not as_contraction(user) and not viewed(user)
        is_later = user.block == rounding.block and rounding.is_before_in_block(user)
        return bool(is_fusion) and is_later and not options.excludes(user)

    is_computed = as_elementwise(ops.producer(source)) or MaxPool.behind(source)
    if is_computed and all(can_decode(user) for user, _ in uses):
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
        self, image: ir.Value, lowest: float, result: ir.Type, is_unsigned: bool = False
    ) -> ir.Value:
        """The same pooling of another image, whose elements are widened to the `result`'s type."""
        padding, start = (Scalar.constant(lowest, x) for x in (tensors.element_type(image), result))
        for view in self.windows.views:
            image = view_again(view, image, lambda _: padding.value)

        def larger(x: ir.Value, so_far: ir.Value) -> ir.Value:
            if start.is_float:
                return arith.maximumf(convert_float(x, result), so_far)
            return Scalar(so_far, is_unsigned).max(Scalar(x)).value

        blank = linalg.fill(
            start.value, outs=[tensors.empty(tensors.shape(self.op.op.result), result)]
        )
        windows = Operand(image, self.op.inputs[0].axes)
        return generic([windows], Operand(blank, self.op.init.axes), larger)
