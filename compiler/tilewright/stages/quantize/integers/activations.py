"""Builds the operations that round an activation to bytes, and that read it back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.mlir import attributes, ir, linalg, math, ops, tags, tensors
from tilewright.mlir.scalars import Number, Scalar, integer, where
from tilewright.mlir.structured import Axes, Operand, generic
from tilewright.stages.quantize.integers.clamps import is_never_negative
from tilewright.stages.quantize.integers.parameters import ROW_SPAN, TOP, Parameters
from tilewright.targets import Targets
from tilewright.weights.constants import Constants

SIGN = 128
"""A CPU that multiplies signed bytes stores each this much lower."""

Term = Operand | float
"""A tensor that is broadcast over the loops that it lacks, or one number for all."""

# The scale of a row of zeros. Its inverse is finite.
_LEAST_SCALE = 1e-37


@dataclass(frozen=True)
class Bytes:
    """A quantized activation. Its operands are labelled with the axes of the original."""

    values: Operand
    params: Parameters
    is_unsigned: bool
    zero: Term
    """The zero point as an unsigned byte, whichever way the values are stored."""
    scale: Term = 1.0
    """A factor that is found at run time, on top of the scales in `params`."""

    def filling(self) -> ir.Value:
        """Builds the byte that stands for zero, with which a window pads the tensor."""
        assert not isinstance(self.zero, Operand)
        return Scalar.constant(self.zero - SIGN * (not self.is_unsigned), integer(8)).value


def takes_unsigned(targets: Targets) -> bool:
    """Tells whether activations are unsigned. A program's CPUs have one architecture, and agree."""
    return any(each.cpu.vectors.for_bytes().lhs == "u8" for each in targets.cpus)


def tabulate(
    like: Operand, element: ir.Type, terms: Sequence[Term], compute: Callable[..., Scalar]
) -> Operand:
    """Builds a tensor with the axes of `like`, and computes each element from the terms."""
    blank = Operand(tensors.empty(tensors.shape(like.value), element), like.axes)
    return _generic(blank, terms, lambda *values: compute(*values[:-1]))


def per_channel(
    values: np.ndarray,
    of: Operand,
    axes: Axes,
    constants: Constants,
    name: str = "scales",
    element: ir.Type | None = None,
) -> Term:
    """Adds a weight that runs along these axes of a tensor, or returns its only value."""
    if (values == values.flat[0]).all():
        return float(values.flat[0])
    shape = [of.static_size(axis) or 1 for axis in axes]
    return Operand(constants.load(name, values.reshape(shape), element or ir.F32Type.get()), axes)


@dataclass(frozen=True)
class Quantizer:
    """Rounds one activation to bytes, by fixed parameters or by those found at run time."""

    source: ir.Value
    channels: Axes
    order: Axes
    """The order in which the bytes have the source's axes."""
    params: Parameters
    is_unsigned: bool
    constants: Constants

    def fixed(self) -> Bytes:
        """Uses the fixed parameters. A value beyond their range saturates, and a NaN goes low."""
        zero = self.params.zero or 0

        def byte(x: Scalar, factor: Number, offset: Number) -> Scalar:
            rounded = x.to(ir.F32Type.get()) * factor
            rounded = rounded if offset == 0 else rounded + offset
            # A comparison and a choice make one instruction, which `max` does not.
            rounded = where(rounded > self._lowest, rounded, self._lowest)
            return self._byte(where(rounded < self._lowest + TOP, rounded, self._lowest + TOP))

        terms = self._terms(self._lowest + zero)
        return Bytes(self._bytes(terms, byte), self.params, self.is_unsigned, zero)

    def by_rows(self) -> Bytes:
        """Fits a scale and a zero point to each row. A NaN or an infinity shows in the scale."""
        f32, rows = ir.F32Type.get(), self._others(self.channels)
        units = self._smoothed()
        high, low = (_extreme(units, rows, is_low) for is_low in (False, True))

        def span(high: Scalar, low: Scalar) -> Scalar:
            size = high.reinterpret(f32) * (1 / ROW_SPAN) - low.reinterpret(f32) * (1 / ROW_SPAN)
            return size.max(_LEAST_SCALE)

        scale = tabulate(high, f32, [high, low], span)
        zero = tabulate(
            high, f32, [low, scale], lambda x, size: (-x.reinterpret(f32) / size).call(math.ceil)
        )
        for each in (scale, zero):
            attributes.put(each.value.owner, tags.ROW_SCALE, True)
        values = self._bytes(
            [units, scale, zero],
            lambda x, size, at: self._byte(x.to(f32) * (1 / size) + (at + self._lowest)),
        )
        return Bytes(values, self.params, self.is_unsigned, zero, scale)

    def by_images(self, batch: Axes) -> Bytes:
        """Fits a scale to each image. The zero point is the same for all, since it pads them."""
        f32, source = ir.F32Type.get(), self._operand
        zero = 0 if is_never_negative(self.source) else SIGN
        sizes = tabulate(source, f32, [source], lambda x: abs(x.to(f32)))
        # The rows of one image are reduced apart first, so that the workers can share it.
        rows = self._others((*batch, *self.channels))[:1]
        partial = _extreme(sizes, tuple(x for x in source.axes if x in (*batch, *rows)), False)
        largest = _extreme(partial, batch, False)

        def scale_of(bits: Scalar) -> Scalar:
            return (bits.reinterpret(f32) * (1 / (TOP - zero))).max(_LEAST_SCALE)

        scale = tabulate(largest, f32, [largest], scale_of)
        values = self._bytes(
            [source, scale],
            lambda x, size: self._byte(x.to(f32) * (1 / size) + (zero + self._lowest)),
        )
        return Bytes(values, self.params, self.is_unsigned, zero, scale)

    @property
    def _operand(self) -> Operand:
        return Operand(self.source, tuple(range(self.source.type.rank)))

    def _others(self, axes: Axes) -> Axes:
        return tuple(x for x in self._operand.moving if x not in axes)

    def _terms(self, zero: float) -> list[Term]:
        """Returns the source, and the factor and the offset that bring it to integer units."""
        arrays = 1 / self.params.scale, zero - np.rint(self.params.shift / self.params.scale)
        source = self._operand
        return [source, *(per_channel(x, source, self.channels, self.constants) for x in arrays)]

    def _smoothed(self) -> Operand:
        f32, terms = ir.F32Type.get(), self._terms(0)
        if terms[1:] == [1, 0]:
            return self._operand
        return tabulate(self._operand, f32, terms, lambda x, a, b: x.to(f32) * a + b)

    def _bytes(self, terms: Sequence[Term], compute: Callable[..., Scalar]) -> Operand:
        blank = tensors.empty([self._operand.size(x) for x in self.order], integer(8))
        return _generic(Operand(blank, self.order), terms, lambda *x: compute(*x[:-1]))

    @property
    def _lowest(self) -> int:
        return 0 if self.is_unsigned else -SIGN

    def _byte(self, units: Scalar) -> Scalar:
        return units.call(math.roundeven).to(integer(8), self.is_unsigned)


def decoded(byte: Scalar, of: Bytes) -> Scalar:
    """Returns a byte minus its zero point, which must be fixed, as an f32."""
    assert not isinstance(of.zero, Operand)
    whole = Scalar(byte.value, of.is_unsigned).to(ir.F32Type.get())
    zero = of.zero - SIGN * (not of.is_unsigned)
    return whole - zero if zero else whole


def dequantize(of: Bytes, channels: Axes, constants: Constants, element: ir.Type) -> ir.Value:
    scale, shift = (
        per_channel(x, of.values, channels, constants) for x in (of.params.scale, of.params.shift)
    )

    def value(byte: Scalar, scale: Number, shift: Number) -> Scalar:
        scaled = decoded(byte, of) * scale
        return (scaled + shift if of.params.shift.any() else scaled).to(element)

    return tabulate(of.values, element, [of.values, scale, shift], value).value


def with_values(of: Bytes, values: ir.Value) -> Bytes:
    return replace(of, values=Operand(values, tuple(range(values.type.rank))))


def _extreme(source: Operand, kept: Axes, is_low: bool) -> Operand:
    """Reduces to the bits of the highest float or of the lowest, with zero among them.

    As integers, positive floats are ordered with a sign and negative ones without. A NaN beats all
    others of its sign, at one instruction where `maximumf` takes four.
    """
    i32, sizes = integer(32), [source.size(axis) for axis in kept]
    start = Scalar.constant(1 << 31 if is_low else 0, i32).value
    init = Operand(linalg.fill(start, outs=[tensors.empty(sizes, i32)]), kept)

    def farther(x: Scalar, so_far: Scalar) -> Scalar:
        bits = x.to(ir.F32Type.get()).bits if x.is_float else x
        return Scalar(so_far.value, is_low).max(bits)

    result = _generic(init, [source], farther)
    # `split-reductions` would take a dynamic side of an image to be worth a second kernel.
    if result.value.type.has_static_shape and not source.value.type.has_static_shape:
        combiner = ops.terminator(ops.body(result.value.owner)).operands[0].owner
        attributes.put(combiner, tags.SHORT_IN_PRACTICE, True)
    return result


def _generic(init: Operand, terms: Sequence[Term], compute: Callable[..., Scalar]) -> Operand:
    def body(*elements: ir.Value) -> ir.Value:
        read = map(Scalar, elements)
        arguments = [next(read) if isinstance(each, Operand) else each for each in terms]
        return compute(*arguments, next(read)).value

    operands = [x for x in terms if isinstance(x, Operand)]
    loops = {*init.axes, *(loop for each in operands for loop in each.moving)}
    operands = [
        Operand(x.value, tuple(y if y in loops else None for y in x.axes)) for x in operands
    ]
    return Operand(generic(operands, init, body), init.axes)
