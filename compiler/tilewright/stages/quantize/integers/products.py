"""Repositions a layer by a contraction of bytes, and one operation that scales its sums."""

from dataclasses import dataclass

import numpy as np

from tilewright.analysis.affine_tails import affine_tail
from tilewright.mlir import ir, tensors
from tilewright.mlir.scalars import Number, Scalar, integer
from tilewright.mlir.structured import Operand
from tilewright.patterns.contraction import build_quantized
from tilewright.stages.quantize.integers.activations import SIGN, Bytes, Term, per_channel, tabulate
from tilewright.stages.quantize.integers.parameters import Parameters
from tilewright.stages.quantize.layers import Layer
from tilewright.stages.quantize.whole_words import padded_input, padded_weight
from tilewright.weights.channels import WORD, quantize_features
from tilewright.weights.statistics import Statistics


@dataclass(frozen=True)
class IntegerWeights:
    """A weight for inputs in integer units. The arrays start with the axes `[group, feature]`."""

    integers: np.ndarray
    """The bytes, whose further axes are `[tap, channel]`."""
    scales: np.ndarray
    bias: np.ndarray

    @staticmethod
    def rounding(
        layer: Layer,
        exact: np.ndarray,
        params: Parameters,
        seen: Statistics | None,
        may_saturate: bool,
    ) -> "IntegerWeights":
        """Folds the input's scales into the weight, and quantizes that for each feature."""
        groups, features, *_ = exact.shape
        scaled = _along_runs(layer, exact * _by_group(params.scale, exact))
        runs_are_channels = layer.run in layer.depth and scaled.shape[-1] == exact.shape[-1]
        moments = seen.covariances(params.scale) if seen and runs_are_channels else None
        runs, scales = quantize_features(
            scaled.reshape(groups * features, *scaled.shape[2:]), may_saturate, moments
        )
        values, scales = _from_runs(layer, runs, exact.shape), scales.reshape(groups, features)
        bias = (exact * _by_group(params.shift, exact)).sum((2, 3), np.float64)
        weights = IntegerWeights(values, scales, bias)
        if seen:  # the mean input times the weights' error is the same in every result
            errors = (exact - weights.decoded(params)) * _by_group(seen.mean - params.shift, exact)
            bias += errors.sum((2, 3), np.float64)
        return weights

    def decoded(self, params: Parameters) -> np.ndarray:
        return self.integers * self.scales[..., None, None] / _by_group(params.scale, self.integers)


def multiply_bytes(layer: Layer, inputs: Bytes, weights: IntegerWeights) -> None:
    """Rewrites the layer. A scaling and a bias that follow it join those of the integers."""
    constants, name = layer.constants, layer.weight_name
    tail, f32 = affine_tail(layer.contraction, layer.weight, constants), ir.F32Type.get()
    own = (*layer.groups, *layer.features)

    def by_feature(values: np.ndarray) -> np.ndarray:
        """Rearranges an array over the tail's features as `[group, feature]`."""
        return values.transpose(list(map(tail.features.index, own))).reshape(weights.scales.shape)

    sums = weights.integers.sum((2, 3), np.int32)
    scales = weights.scales * by_feature(tail.scale)
    bias = weights.bias * by_feature(tail.scale) + by_feature(tail.shift)
    zero, scale = (_in_loops(each, layer) for each in (inputs.zero, inputs.scale))
    if scale == 1 and not isinstance(zero, Operand):
        bias, zero = bias - zero * sums * scales, 0

    def value(total: Scalar, sign: Number, sums: Number, at: Number, *rest: Number) -> Scalar:
        own_scale, row_scale, shift = rest
        exact = (total if inputs.is_unsigned else total + sign).to(f32)
        exact = exact if zero == 0 else exact - exact.like(sums) * at
        scaled = exact * (own_scale if scale == 1 else exact.like(own_scale) * row_scale)
        return scaled + shift if bias.any() else scaled

    with ir.InsertionPoint(tail.value.owner), layer.op.location:
        source = _in_loops(inputs.values, layer)
        padded, loops = padded_weight(layer, weights.integers, WORD)
        assert isinstance(source, Operand)
        filling = inputs.filling() if layer.windows.views else tensors.zero(integer(8))
        weight = Operand(constants.load(f"{name}.int8", padded, integer(8)), loops)
        operands = padded_input(layer, source, filling, WORD), weight
        totals = Operand(build_quantized(*operands, tail.axes, inputs.is_unsigned), tail.axes)

        def stored(suffix: str, values: np.ndarray, element: ir.Type = f32) -> Term:
            return per_channel(values, layer.weight, own, constants, f"{name}.{suffix}", element)

        terms = [
            0 if inputs.is_unsigned else stored("signs", SIGN * sums, integer(32)),
            0 if zero == 0 else stored("sums", sums),
            *(zero, stored("scales", scales), scale, stored("bias", bias)),
        ]
        tail.value.replace_all_uses_with(tabulate(totals, f32, [totals, *terms], value).value)


def _in_loops(term: Term, layer: Layer) -> Term:
    """Relabels a term from the axes of the layer's source to the layer's loops."""
    if not isinstance(term, Operand):
        return term
    return Operand(term.value, tuple(map(dict(enumerate(layer.source.axes)).get, term.axes)))


def _by_group(channels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return channels.reshape(len(weights), 1, 1, -1)


def _along_runs(layer: Layer, weights: np.ndarray) -> np.ndarray:
    """Rearranges a weight as `[group, feature, run, byte]`, the order that the kernel reads."""
    loops = layer.summed
    split = weights.reshape(*weights.shape[:2], *(layer.size((each,)) for each in loops))
    moved = np.moveaxis(split, 2 + loops.index(layer.run), -1)
    length = moved.shape[-1] if layer.windows.views else weights.shape[-1]
    return moved.reshape(*weights.shape[:2], -1, length)


def _from_runs(layer: Layer, runs: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    positions = _along_runs(layer, np.arange(shape[2] * shape[3]).reshape(1, 1, *shape[2:]))
    return runs.reshape(*shape[:2], -1)[..., np.argsort(positions.ravel())].reshape(shape)
