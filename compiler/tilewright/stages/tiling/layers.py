"""A layer: a contraction of an activation, or of its windows, with a constant weight."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewright.core.statistics import Probe, Statistics
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ir, ops, tags, tensors
from tilewright.mlir.structured import Axes, Operand, as_copy, number_of, splat_of
from tilewright.patterns.contraction import Contraction, contractions
from tilewright.patterns.views import as_pad, is_window
from tilewright.schedule.roles import THIN
from tilewright.schedule.runs import LONGEST_CUT_RUN, MOST_CUT_RUNS
from tilewright.weights.channels import WORD
from tilewright.weights.constants import Constants

# With fewer steps of K, rounding the inputs and scaling the results cost more than is saved.
_LEAST_DEPTH = 16
# So many products of 255 and 128 still fit the accumulator.
_MAX_DEPTH = 2**31 // (255 * 128)


@dataclass(frozen=True)
class Windows:
    """A tensor that a window may slide over, after padding it with one value."""

    source: ir.Value
    views: list[ir.Operation]
    """The paddings and then the window, or nothing."""

    @staticmethod
    def behind(value: ir.Value, padding: float = 0) -> Windows:
        views = [op] if is_window(op := ops.producer(value)) and op else []
        while views and (pad := as_pad(views[0].operands[0])):
            if number_of(splat_of(pad.operands[1])) != padding:
                break
            views.insert(0, pad)
        return Windows(views[0].operands[0] if views else value, views)


@dataclass(frozen=True)
class Layer:
    contraction: Contraction
    position: int
    """Of the weight among the operands."""

    @property
    def op(self) -> ir.Operation:
        return self.contraction.op

    @property
    def weight(self) -> Operand:
        return (self.contraction.lhs, self.contraction.rhs)[self.position]

    @property
    def input(self) -> Operand:
        """As it is now, since rewriting an earlier layer replaces it."""
        other = (self.contraction.rhs, self.contraction.lhs)[self.position]
        return Operand(self.op.operands[1 - self.position], other.axes)

    @property
    def windows(self) -> Windows:
        return Windows.behind(self.input.value)

    @property
    def source(self) -> Operand:
        """The tensor to quantize. The axes of a window are its taps, and then its image's."""
        value = self.windows.source
        return Operand(value, self.input.axes[len(self.input.axes) - value.type.rank :])

    @cached_property
    def groups(self) -> Axes:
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
    def channels(self) -> tuple[int, ...]:
        """The source's axes that the weight has too."""
        return tuple(map(self.source.axes.index, (*self.groups, *self.depth)))

    @property
    def order(self) -> Axes:
        """Of the source's axes among its bytes. An image keeps its own; a matrix ends with K."""
        loops, last = self.source.axes, () if self.windows.views else self.depth
        return tuple(sorted(range(len(loops)), key=lambda axis: loops[axis] in last))

    @cached_property
    def run(self) -> int | None:
        """The loop of K whose bytes make up the words, or None if the image has none in a row."""
        if not self.windows.views:
            return self.depth[-1] if self.depth else None
        last, copy = self.source.moving[-1:], as_copy(self.windows.views[-1])
        if copy is None or not last or last[0] in self.depth:
            return last[0] if last else None
        steps = copy[1][self.source.axes.index(last[0])]
        dense = [self.input.axes[axis] for axis, step in steps.items() if step == 1]
        tap = next((x for x in dense if x in self.taps), None)
        length, others = self.size((tap,)), self.size((*self.taps, *self.depth))
        return tap if length <= LONGEST_CUT_RUN and others // length <= MOST_CUT_RUNS else None

    def size(self, loops: Axes) -> int:
        return math.prod(self.weight.static_size(x) or 1 for x in loops if x is not None)

    def probe(self, with_samples: bool) -> Probe:
        return Probe(self.source.value, self.channels, not self.groups, with_samples)

    def values(self, constants: Constants) -> np.ndarray:
        """The weight, as `[group, feature, tap, channel]`."""
        parts = self.groups, self.features, self.taps, self.depth
        arranged = constants.arranged(self.weight, sum(parts, ()))
        return arranged.astype(np.float32).reshape(list(map(self.size, parts)))

    def obstacle(self, constants: Constants) -> str | None:
        """Why it would not gain from integers, or cannot take them."""
        depth = self.size((*self.taps, *self.depth))
        if self.contraction.is_depthwise:
            return "depthwise"
        if depth < _LEAST_DEPTH or self.size(self.features) < THIN:
            return "too small to gain"
        if self.run is None or 2 * self.size((self.run,)) < WORD:
            return "its inputs do not lie side by side"
        if depth > _MAX_DEPTH:
            return "its sums could overflow"
        return None if np.isfinite(constants.values(self.weight.value)).all() else "not finite"

    @property
    def _shared(self) -> list[int]:
        return [x for x in self.source.moving if x in self.weight.axes]


def layers(module: ir.Operation, constants: Constants) -> Iterator[Layer]:
    for op in contractions(module):
        are_weights = [each.value in constants for each in (op.lhs, op.rhs)]
        if not op.is_normal or op.obstacle() or tags.ATTENTION in op.op.attributes:
            continue
        if sum(are_weights) == 1 and not (op.is_convolution and are_weights[0]):
            layer = Layer(op, are_weights.index(True))
            is_float8 = tensors.is_float8(tensors.element_type(layer.weight.value))
            is_plain = bool(layer.windows.views) == op.is_convolution
            if is_plain and not is_float8 and 0 not in layer.input.value.type.shape:
                yield layer


def statistics_of(op: ir.Operation, unit: Unit) -> Statistics | None:
    """None also if the layer's input never varied, since no range can be fixed from that."""
    seen = unit.observation(attributes.get(op, tags.OBSERVED))
    return seen if seen and not seen.is_idle.all() else None
