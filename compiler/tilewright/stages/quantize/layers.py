"""Selects the layers: the matmuls and convolutions that a scheme may take."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewright.mlir import ir, ops, tensors
from tilewright.mlir.structured import Axes, Operand, as_copy, number_of, splat_of
from tilewright.patterns.attention import Attention
from tilewright.patterns.contraction import Contraction, as_contraction, contractions
from tilewright.patterns.views import as_pad, is_window
from tilewright.schedule.roles import THIN
from tilewright.schedule.runs import LONGEST_CUT_RUN, MOST_CUT_RUNS
from tilewright.weights.channels import WORD
from tilewright.weights.constants import Constants
from tilewright.weights.statistics import Statistics

# With a shorter K, rounding the inputs and scaling the results cost more than is saved.
_LEAST_DEPTH = 16
# So many products of 255 and 128 still fit the accumulator.
_MAX_DEPTH = 2**31 // (255 * 128)


def select_layers(
    module: ir.Operation, constants: Constants, attention: Iterable[Attention]
) -> list[Layer]:
    """Lists the contractions that our kernels sum in f32, but for those of fused attention."""
    fused = {each.op for op in attention for each in (op.scores, op.value_product)}
    found = (x for x in contractions(module) if x.is_supported)
    return [Layer(each, constants) for each in found if each.op not in fused]


@dataclass(frozen=True)
class Windows:
    """A tensor that a window may slide over, after padding it with one value."""

    source: ir.Value
    views: list[ir.Operation]
    """The paddings and then the window, or nothing if no window slides."""

    @staticmethod
    def behind(value: ir.Value, padding: float = 0) -> Windows:
        views = [op] if is_window(op := ops.producer(value)) and op else []
        while views and (pad := as_pad(views[0].operands[0])):
            if number_of(splat_of(pad.operands[1])) != padding:
                break
            views.insert(0, pad)
        return Windows(views[0].operands[0] if views else value, views)


@dataclass(eq=False)
class Layer:
    """A contraction, seen as the product of an input with a weight.

    Its loops fall into `groups`, `features`, `taps` and `depth`, and the rows, which only the input
    has. If neither operand is constant, the right-hand side counts as the weight.
    """

    contraction: Contraction
    constants: Constants
    seen: Statistics | None = None
    """The statistics of `source` on the calibration examples. Only `Writer.choose` gets them."""

    @staticmethod
    def of(op: ir.Operation, constants: Constants) -> Layer:
        contraction = as_contraction(op)
        assert contraction is not None
        return Layer(contraction, constants)

    @property
    def op(self) -> ir.Operation:
        return self.contraction.op

    @cached_property
    def position(self) -> int:
        """The number of the operand that is the weight."""
        lhs, rhs = (each in self.constants for each in self.op.operands[:2])
        return int(rhs or not lhs)

    @property
    def weight(self) -> Operand:
        return (self.contraction.lhs, self.contraction.rhs)[self.position]

    @property
    def weight_name(self) -> str:
        return self.constants.name(self.weight.value)

    @property
    def input(self) -> Operand:
        """The other operand, which is read anew since rewriting an earlier layer replaces it."""
        other = (self.contraction.rhs, self.contraction.lhs)[self.position]
        return Operand(self.op.operands[1 - self.position], other.axes)

    @property
    def packs_weight(self) -> bool:
        """Whether the contraction kernel will read the weight from panels."""
        is_image = self.contraction.is_convolution and self.position == 0
        return not is_image and not self.contraction.is_depthwise

    @property
    def has_plain_weight(self) -> bool:
        """Whether a constant of 16 bits or more multiplies an activation, or its windows."""
        weight, other = self.weight.value, self.input.value
        if weight not in self.constants or other in self.constants or 0 in other.type.shape:
            return False
        is_plain = bool(self.windows.views) == self.contraction.is_convolution
        return is_plain and not tensors.is_float8(tensors.element_type(weight))

    @property
    def windows(self) -> Windows:
        return Windows.behind(self.input.value)

    @property
    def source(self) -> Operand:
        """The tensor to quantize: the input, or the image whose windows the input holds."""
        value = self.windows.source
        return Operand(value, self.input.axes[len(self.input.axes) - value.type.rank :])

    @cached_property
    def groups(self) -> Axes:
        """The loops that the source, the weight and the result all have."""
        return tuple(x for x in self._shared if x in self.contraction.init.axes)

    @cached_property
    def features(self) -> Axes:
        return tuple(x for x in self.contraction.init.moving if x not in self.input.axes)

    @cached_property
    def taps(self) -> Axes:
        return tuple(x for x in self.input.moving if x not in self.source.axes)

    @cached_property
    def depth(self) -> Axes:
        """The source's loops that are summed over."""
        return tuple(x for x in self._shared if x not in self.groups)

    @property
    def summed(self) -> Axes:
        return *self.taps, *self.depth

    @property
    def channels(self) -> tuple[int, ...]:
        """The source's axes that the weight has too."""
        return tuple(map(self.source.axes.index, (*self.groups, *self.depth)))

    @property
    def order(self) -> Axes:
        """The order of the source's axes as bytes. An image keeps its own; a matrix ends with K."""
        loops, last = self.source.axes, () if self.windows.views else self.depth
        return tuple(sorted(range(len(loops)), key=lambda axis: loops[axis] in last))

    @cached_property
    def run(self) -> int | None:
        """The loop of K along which the source's elements are neighbours, and so form words."""
        if not self.windows.views:
            return self.depth[-1] if self.depth else None
        last, copy = self.source.moving[-1:], as_copy(self.windows.views[-1])
        if copy is None or not last or last[0] in self.depth:
            return last[0] if last else None
        steps = copy[1][self.source.axes.index(last[0])]
        dense = [self.input.axes[axis] for axis, step in steps.items() if step == 1]
        tap = next((x for x in dense if x in self.taps), None)
        length, others = self.size((tap,)), self.size(self.summed)
        return tap if length <= LONGEST_CUT_RUN and others // length <= MOST_CUT_RUNS else None

    def size(self, loops: Axes) -> int:
        return math.prod(self.weight.static_size(x) or 1 for x in loops if x is not None)

    def values(self, dtype: type | None = np.float32, of: np.ndarray | None = None) -> np.ndarray:
        """Arranges the weight, or an array `of` its shape, as `[group, feature, tap, channel]`."""
        parts = self.groups, self.features, self.taps, self.depth
        arranged = self.constants.arranged(self.weight, sum(parts, ()), of)
        return np.asarray(arranged, dtype).reshape(list(map(self.size, parts)))

    def obstacle(self) -> str | None:
        """Says why a layer with a plain weight cannot multiply integers, or would not gain."""
        if self.contraction.is_depthwise:
            return "depthwise"
        if self.size(self.summed) < _LEAST_DEPTH or self.size(self.features) < THIN:
            return "too small to gain"
        if self.run is None or 2 * self.size((self.run,)) < WORD:
            return "its inputs do not lie side by side"
        if self.size(self.summed) > _MAX_DEPTH:
            return "its sums could overflow"
        return None if np.isfinite(self.constants.values(self.weight.value)).all() else "not finite"

    @property
    def _shared(self) -> list[int]:
        return [x for x in self.source.moving if x in self.weight.axes]
