"""Lets the quantized copy of an activation replace it, so that only the copy is stored."""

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
from tilewright.stages.quantize.layers import Windows

LEAST_ELEMENTS = 1 << 16
"""The size from which a copy replaces its floats. Smaller ones stay in L2, and cost little."""


class QuantizedCopies:
    """Collects the copies that are precise enough for readers other than their layers."""

    def __init__(self) -> None:
        self._copies: dict[ir.Value, tuple[ir.Value, bool, Callable[[ir.Type], ir.Value]]] = {}

    def add(
        self, copy: ir.Value, decode: Callable[[ir.Type], ir.Value], floats: ir.Value | None = None
    ) -> None:
        """Notes a copy of `floats`, which by default are the first operand of its producer."""
        self._copies.setdefault(floats or copy, (copy, floats is not None, decode))

    def replace_floats(self, module: ir.Operation, options: Options) -> None:
        """Has the remaining readers of each tensor decode its copy, if all of them can."""
        ops.erase_unused(module, lambda op: [self._copies.pop(x, None) for x in op.results])
        for key, (copy, is_keyed_by_floats, decode) in self._copies.items():
            rounding = copy.owner.operation
            floats = key if is_keyed_by_floats else rounding.operands[0]
            uses = [(x.owner.operation, x.operand_number) for x in floats.uses]
            uses = [(user, position) for user, position in uses if user != rounding]
            is_computed = as_elementwise(ops.producer(floats)) or MaxPool.behind(floats)
            if is_computed and all(_can_decode(user, rounding, options) for user, _ in uses):
                for user, position in uses:
                    with ops.before(user):
                        user.operands[position] = decode(tensors.element_type(floats))


def _can_decode(user: ir.Operation, rounding: ir.Operation, options: Options) -> bool:
    is_fusion = as_structured(user) and not as_contraction(user) and not viewed(user)
    is_later = user.block == rounding.block and rounding.is_before_in_block(user)
    return bool(is_fusion) and is_later and not options.excludes(user)


@dataclass(frozen=True)
class MaxPool:
    """A max-pooling. Rounding keeps the order of values, so it can come before the pooling."""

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
        """Builds the same pooling of another image, whose elements it widens to `result`."""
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
