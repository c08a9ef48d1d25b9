"""Grouped convolutions, and transposed ones as ordinary convolutions of their phases.

With a stride of s, every s-th output of a transposed convolution meets the same taps. Each such
phase is an ordinary convolution of the input with those taps, so no zero is put between the inputs.
The phases that have equally many taps are the features of one convolution, whose results are then
interleaved.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tilewright.frontend.decompositions.registry import aten, widened
from tilewright.frontend.recording import model_scales, primitives
from tilewright.frontend.recording.primitives import Shape
from tilewright.frontend.recording.symbols import Size, static
from tilewright.frontend.recording.traced import CURRENT


def pad(x: Tensor, before: Shape, after: Shape, value: float = 0) -> Tensor:
    """Pads the last `len(before)` axes."""
    pairs = reversed(list(zip(before, after, strict=True)))
    return aten.constant_pad_nd(x, [width for pair in pairs for width in pair], value)


def convolve(
    x: Tensor, filters: Tensor, strides: Sequence[int], dilations: Sequence[int]
) -> Tensor:
    """Convolves x, without padding, by filters of shape `[groups, features, channels, ...]`."""
    if (groups := filters.shape[0]) == 1:
        return primitives.convolve(x, widened(filters.squeeze(0)), strides, dilations)
    grouped = x.view(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    return primitives.convolve(grouped, widened(filters), strides, dilations).flatten(1, 2)


@dataclass(frozen=True)
class _Phases:
    """A run of consecutive phases along one axis, which read the same inputs."""

    taps: list[list[int]]
    """The filter taps of each phase, in the order of the inputs that they multiply."""
    lag: int
    """The distance from a phase's own position back to the first input that it reads."""


@dataclass(frozen=True)
class TransposedAxis:
    """The geometry of one axis of a transposed convolution."""

    size: Size
    taps: Size
    given_stride: int
    padding: int
    dilation: int
    output_padding: int

    @property
    def length(self) -> Size:
        """The length of the result along this axis."""
        reach = (self.taps - 1) * self.dilation + 1
        return (self.size - 1) * self.given_stride + reach - 2 * self.padding + self.output_padding

    @property
    def stride(self) -> int:
        """The stride. With one input any will do, so we choose one that gives each tap a phase."""
        if static(self.size) == 1:
            return (int(self.taps) - 1) * self.dilation + 1
        return int(self.given_stride)

    @property
    def phase_dilation(self) -> int:
        """The distance between the inputs that one phase reads: its convolution's dilation."""
        return self.dilation // math.gcd(self.dilation, self.stride)

    @property
    def positions(self) -> Size:
        """The number of outputs of each phase, from the first that the padding does not crop."""
        return (self.padding % self.stride + self.length + self.stride - 1) // self.stride

    def phases(self) -> list[_Phases]:
        found: list[_Phases] = []
        for phase in range(self.stride):
            taps = [
                k
                for k in reversed(range(int(self.taps)))
                if k * self.dilation % self.stride == phase
            ]
            lag = taps[0] * self.dilation // self.stride if taps else 0
            if found and (len(found[-1].taps[0]), found[-1].lag) == (len(taps), lag):
                found[-1].taps.append(taps)
            else:
                found.append(_Phases([taps], lag))
        return found


def transposed_convolution(
    x: Tensor, filters: Tensor, bias: Tensor | None, groups: int, axes: Sequence[TransposedAxis]
) -> Tensor:
    """Convolves by phases and interleaves them channels-last, the layout of other convolutions."""
    if x.is_floating_point() or x.is_complex():
        _require_finite(filters)
    count = len(axes)

    def joined(chosen: list[_Phases]) -> Tensor:
        """Joins the phases into `[batch, position, phase, position, phase, ..., features]`."""
        if len(chosen) == count:
            return _convolve_phases(x, filters, bias, groups, axes, chosen)
        return torch.cat(
            [joined([*chosen, each]) for each in axes[len(chosen)].phases()], 2 * len(chosen) + 2
        )

    whole = joined([])
    whole = whole.view(
        x.shape[0], *(each.positions * each.stride for each in axes), whole.shape[-1]
    )
    for at, each in enumerate(axes, 1):
        whole = whole.narrow(at, each.padding % each.stride, each.length)
    return whole.movedim(-1, 1)


def _convolve_phases(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    groups: int,
    axes: Sequence[TransposedAxis],
    chosen: Sequence[_Phases],
) -> Tensor:
    count, features = len(axes), filters.shape[1]
    positions, phases = [each.positions for each in axes], [len(each.taps) for each in chosen]
    if not all(each.taps[0] for each in chosen):
        sums = x.new_zeros(x.shape[0], *positions, groups, *phases, features)
    else:
        before = [
            each.lag - axis.padding // axis.stride for axis, each in zip(axes, chosen, strict=True)
        ]
        after = [
            axis.positions + (len(each.taps[0]) - 1) * axis.phase_dilation - axis.size - width
            for axis, each, width in zip(axes, chosen, before, strict=True)
        ]
        own = _phase_filters(filters, groups, chosen)
        sums = convolve(
            pad(x, before, after), own, [1] * count, [each.phase_dilation for each in axes]
        )
        sums = sums.movedim(1, -1).unflatten(-1, (groups, *phases, features))
    if bias is not None:
        sums = sums + bias.view(groups, *[1] * count, features)
    pairs = itertools.chain(*((1 + at, 2 + count + at) for at in range(count)))
    return sums.permute(0, *pairs, 1 + count, -1).flatten(-2)


def _phase_filters(filters: Any, groups: int, chosen: Sequence[_Phases]) -> Tensor:
    """Rearranges filters to `[groups, phases * features, channels, ...]`, a weight right away."""

    def arranged(values: Tensor) -> Tensor:
        values, count = values.unflatten(0, (groups, -1)), len(chosen)
        for at, each in reversed(list(enumerate(chosen, 3))):
            taps = [values.select(at, k) for phase in each.taps for k in phase]
            values = torch.stack(taps, at).unflatten(at, (len(each.taps), -1))
        phases, taps_last = range(3, 3 + 2 * count, 2), range(4, 4 + 2 * count, 2)
        return values.permute(0, *phases, 2, 1, *taps_last).flatten(1, 1 + count)

    if not filters.is_constant:
        return arranged(filters)
    values, name = filters.read_constant(), CURRENT.get().name_of(filters)
    with _disable_current_modes():
        values = model_scales.rearranged(lambda x: arranged(x.detach()).contiguous(), values)
    return primitives.constant(values, f"{name}.phases")


def _require_finite(filters: Any) -> None:
    """Refuses infinite or NaN filters, which would turn the zeros that we pad with into NaN."""
    problem = "a weight of a transposed convolution is infinite or NaN; mend the weights"
    if not filters.is_constant:
        primitives.check(filters.isfinite(), problem)
        return
    values = filters.read_constant()
    with _disable_current_modes():
        if not values.isfinite().all():
            raise ValueError(problem)
