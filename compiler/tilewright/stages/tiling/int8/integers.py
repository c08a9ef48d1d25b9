"""Replaces a layer by a contraction of bytes, and one operation that scales its sums."""

from dataclasses import dataclass

import numpy as np

from tilewright.analysis.affine_tails import affine_tail
from tilewright.core.constants import Constants
from tilewright.core.statistics import Statistics
from tilewright.core.storage.channels import WORD, quantize_features
from tilewright.mlir import attributes, extents, ir, tensors
from tilewright.mlir.contraction import build_quantized
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import Number, Scalar, integer
from tilewright.mlir.structured import Operand, as_copy
from tilewright.mlir.views import STORED, build_window, channels_of
from tilewright.stages.tiling.int8.activations import SIGN, Bytes, Term, per_channel, tabulate
from tilewright.stages.tiling.int8.grids import Grid
from tilewright.stages.tiling.int8.layers import Layer


@dataclass(frozen=True)
class IntegerWeights:
    """For inputs in a grid's steps. The arrays start with the axes `[group, feature]`."""

    values: np.ndarray
    """Then `[tap, channel]`."""
    scales: np.ndarray
    bias: np.ndarray

    @staticmethod
    def rounding(
        layer: Layer, exact: np.ndarray, grid: Grid, seen: Statistics | None
    ) -> "IntegerWeights":
        groups, features, *_ = exact.shape
        scaled = _along_runs(layer, exact * _by_group(grid.step, exact))
        moments = seen.moments if seen and layer.run in layer.depth else None
        if seen and moments and scaled.shape[-1] == exact.shape[-1]:
            moments = moments.of_scaled(seen.mean, grid.step)
        else:
            moments = None
        runs, scales = quantize_features(scaled.reshape(groups * features, *scaled.shape[2:]), moments)
        values, scales = _from_runs(layer, runs, exact.shape), scales.reshape(groups, features)
        bias = (exact * _by_group(grid.shift, exact)).sum((2, 3), np.float64)
        weights = IntegerWeights(values, scales, bias)
        if seen:  # the mean input times the weights' error is the same in every result
            errors = (exact - weights.decoded(grid)) * _by_group(seen.mean - grid.shift, exact)
            bias += errors.sum((2, 3), np.float64)
        return weights

    def decoded(self, grid: Grid) -> np.ndarray:
        return self.values * self.scales[..., None, None] / _by_group(grid.step, self.values)


def multiply_bytes(
    layer: Layer, inputs: Bytes, weights: IntegerWeights, constants: Constants
) -> None:
    """A scaling and a bias that follow the layer join those of the integers."""
    tail, f32 = affine_tail(layer.contraction, layer.weight, constants), ir.F32Type.get()
    own = (*layer.groups, *layer.features)

    def by_feature(values: np.ndarray) -> np.ndarray:
        """From the order of the tail's axes."""
        return values.transpose(list(map(tail.features.index, own))).reshape(weights.scales.shape)

    sums = weights.values.sum((2, 3), np.int32)
    scales = weights.scales * by_feature(tail.scale)
    bias = weights.bias * by_feature(tail.scale) + by_feature(tail.shift)
    zero, scale = (_in_loops(each, layer) for each in (inputs.zero, inputs.scale))
    if scale == 1 and not isinstance(zero, Operand):
        bias, zero = bias - zero * sums * scales, 0

    def value(
        total: Scalar, sign: Number, sums: Number, at: Number, *rest: Number
    ) -> Scalar:
        own_scale, row_scale, shift = rest
        exact = (total if inputs.is_unsigned else total + sign).to(f32)
        exact = exact if zero == 0 else exact - exact.like(sums) * at
        scaled = exact * (own_scale if scale == 1 else exact.like(own_scale) * row_scale)
        return scaled + shift if bias.any() else scaled

    with ir.InsertionPoint(tail.value.owner), layer.op.location:
        name = constants.name(layer.weight.value)
        operands = _input(layer, inputs), _weight(layer, weights, f"{name}.int8", constants)
        totals = Operand(build_quantized(*operands, tail.axes, inputs.is_unsigned), tail.axes)

        def stored(suffix: str, values: np.ndarray, element: ir.Type = f32) -> Term:
            return per_channel(values, layer.weight, own, constants, f"{name}.{suffix}", element)

        terms = [
            0 if inputs.is_unsigned else stored("signs", SIGN * sums, integer(32)),
            0 if zero == 0 else stored("sums", sums),
            *(zero, stored("scales", scales), scale, stored("bias", bias)),
        ]
        tail.value.replace_all_uses_with(tabulate(totals, f32, [totals, *terms], value).value)


def _input(layer: Layer, inputs: Bytes) -> Operand:
    """The bytes, or their windows, with the run lengthened to whole words."""
    values, views, run = _in_loops(inputs.values, layer), layer.windows.views, layer.run
    assert isinstance(values, Operand) and run is not None
    extra, sizes = -layer.size((run,)) % WORD, tensors.shape(values.value)
    if not views:
        sizes[values.axes.index(run)] += extra
        padded = extra and tensors.pad(values.value, tensors.zero(integer(8)), [0] * len(sizes), sizes)
        return Operand(padded or values.value, values.axes)
    *pads, window = views
    copy, axis, image = as_copy(window), layer.input.axes.index(run), values.value
    assert copy is not None
    offsets, sizes = [Index(0)] * len(sizes), tensors.shape(window.operands[0])
    for pad in pads:
        starts = (each.evaluate(extents.value_of) for each in extents.window(pad)[0])
        offsets = [a + b for a, b in zip(offsets, starts, strict=True)]
    along = next(at for at, terms in enumerate(copy[1]) if axis in terms)
    if extra and run in layer.depth:
        image = _with_channels(image, along, extra)
    sizes[along] += extra
    if pads or (extra and run in layer.taps):
        image = tensors.pad(image, inputs.filling(), offsets, sizes)
    shape = tensors.shape(window.result)
    shape[axis] += extra
    return Operand(build_window(image, copy[1], shape, channels_of(window)), layer.input.axes)


def _with_channels(image: ir.Value, axis: int, extra: int) -> ir.Value:
    """In memory, since a window that sees the padding would cut each of its runs."""
    sizes = tensors.shape(image)
    sizes[axis] += extra
    padded = tensors.pad(image, tensors.zero(integer(8)), [0] * len(sizes), sizes)
    attributes.put(padded.owner, STORED, "the channels are padded to whole words")
    return padded


def _weight(layer: Layer, weights: IntegerWeights, name: str, constants: Constants) -> Operand:
    loops = (*layer.groups, *layer.features, *layer.taps, *layer.depth)
    values = weights.values.reshape([layer.size((each,)) for each in loops])
    padding = [(0, -size % WORD * (x == layer.run)) for x, size in zip(loops, values.shape, strict=True)]
    return Operand(constants.load(name, np.pad(values, padding), integer(8)), loops)


def _in_loops(term: Term, layer: Layer) -> Term:
    """From the axes of the layer's source to its loops."""
    if not isinstance(term, Operand):
        return term
    return Operand(term.value, tuple(map(dict(enumerate(layer.source.axes)).get, term.axes)))


def _by_group(channels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return channels.reshape(len(weights), 1, 1, -1)


def _along_runs(layer: Layer, weights: np.ndarray) -> np.ndarray:
    """As `[group, feature, run, step]`, in the order in which the kernel reads them."""
    loops = (*layer.taps, *layer.depth)
    split = weights.reshape(*weights.shape[:2], *(layer.size((each,)) for each in loops))
    moved = np.moveaxis(split, 2 + loops.index(layer.run), -1)
    length = moved.shape[-1] if layer.windows.views else weights.shape[-1]
    return moved.reshape(*weights.shape[:2], -1, length)


def _from_runs(layer: Layer, runs: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    places = _along_runs(layer, np.arange(shape[2] * shape[3]).reshape(1, 1, *shape[2:]))
    return runs.reshape(*shape[:2], -1)[..., np.argsort(places.ravel())].reshape(shape)
