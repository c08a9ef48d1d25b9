"""Has a layer of a model that is already quantized multiply its bytes.

    %x = (uitofp(%q) - 7.0) * 0.02
    %y = linalg.generic ins(%x, %w : tensor<8x64xf32>, tensor<32x64xf32>)

becomes, if the frontend has recorded the scales from which %w was dequantized,

    %acc = linalg.generic {tilewright.int8} ins(%q, %w.int8 : tensor<8x64xi8>, tensor<32x64xi8>)
    %y = linalg.generic ins(%acc, %w.scales, %w.bias) { acc * scale + bias }
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.mlir import attributes, ir, ops, tags, tensors
from tilewright.mlir.scalars import integer
from tilewright.mlir.structured import Operand, as_elementwise, generic, number_of
from tilewright.patterns.views import RESHAPES, is_window, view_again, viewed
from tilewright.stages.quantize.integers.activations import (
    SIGN,
    Bytes,
    Term,
    tabulate,
    takes_unsigned,
)
from tilewright.stages.quantize.integers.parameters import TOP, Parameters
from tilewright.stages.quantize.integers.products import IntegerWeights, multiply_bytes
from tilewright.stages.quantize.layers import Layer
from tilewright.stages.quantize.writer import Assigned, Choice, Writer


@dataclass(frozen=True)
class _Decoding:
    """A tensor that is `(views(bytes) - zero) * scale`."""

    bytes: ir.Value
    is_unsigned: bool
    views: tuple[ir.Operation, ...] = ()
    zero: Term = 0
    scale: Term = 1


class Prequantized(Writer):
    def choose(self, layers: Sequence[Layer]) -> Iterator[Choice]:
        for layer in layers:
            decoding = _decoding(layer.source.value) if layer.has_plain_weight else None
            is_suited = decoding and _can_pad(layer, decoding) and not layer.obstacle()
            if is_suited and (weights := _own_integers(layer)):
                yield Choice(layer.op, weights, "int8, with the model's own scales")

    def write(self, assigned: Assigned) -> None:
        flipped: dict[ir.Value, ir.Value] = {}
        for op, fields in assigned:
            layer = Layer.of(op, self.constants)
            decoding, scales = _decoding(layer.source.value), fields["scales"]
            assert decoding is not None
            scales = scales if isinstance(decoding.scale, Operand) else scales * decoding.scale
            weights = IntegerWeights(fields["integers"], scales, np.zeros(scales.shape))
            multiply_bytes(
                layer, _bytes(layer, decoding, takes_unsigned(self.targets), flipped), weights
            )


def _own_integers(layer: Layer) -> dict[str, np.ndarray] | None:
    """Divides the weight by the model's scales, if each feature has one and bytes result."""
    if (recorded := layer.constants.model_scales(layer.weight.value)) is None:
        return None
    values, scales = layer.values(), layer.values(of=recorded)[:, :, :1, :1]
    integers = np.rint(values / np.where(scales == 0, 1, scales)).clip(-SIGN, SIGN - 1)
    # The model may have multiplied in f64, and so have rounded once less.
    if not np.allclose(integers * scales, values, rtol=2**-22, atol=0):
        return None
    return {"integers": integers.astype(np.int8), "scales": scales[:, :, 0, 0]}


def _decoding(value: ir.Value) -> _Decoding | None:
    op = ops.producer(value)
    if op and viewed(op) and not is_window(op):
        inner = _decoding(op.operands[0])
        return inner and replace(inner, views=(*inner.views, op))
    outer = as_elementwise(op)
    step = outer and outer.only_op("arith.uitofp", "arith.sitofp", "arith.subf", "arith.mulf")
    source = outer.source(step.operands[0]) if outer and step else None
    if not outer or not step or not source or source.axes != outer.init.axes:
        return None
    if step.name.endswith("itofp"):
        is_byte = tensors.element_type(source.value) == integer(8)
        return _Decoding(source.value, step.name == "arith.uitofp") if is_byte else None
    term: Term | None = number_of(step.operands[1])
    if (read := outer.source(step.operands[1])) and not read.moving:
        term = Operand(read.value, (None,) * len(read.axes))
    inner = _decoding(source.value)
    if term is None or inner is None or inner.scale != 1 or step.result.type != ir.F32Type.get():
        return None
    if step.name == "arith.mulf":
        return replace(inner, scale=term)
    return replace(inner, zero=term) if inner.zero == 0 else None


def _can_pad(layer: Layer, decoding: _Decoding) -> bool:
    """Tells whether a constant byte stands for zero, which a window needs for its padding."""
    if not layer.windows.views:
        return True
    zero, lowest = decoding.zero, -SIGN * (not decoding.is_unsigned)
    return not isinstance(zero, Operand) and zero in range(lowest, lowest + TOP + 1)


def _bytes(
    layer: Layer, decoding: _Decoding, is_unsigned: bool, flipped: dict[ir.Value, ir.Value]
) -> Bytes:
    """Builds the layer's input from the model's bytes, with the sign and the order it needs."""
    values, zero, i8 = decoding.bytes, decoding.zero, integer(8)
    if decoding.is_unsigned != is_unsigned:
        if values not in flipped:
            with ops.after(values), layer.op.location:
                own = Operand(values, tuple(range(values.type.rank)))
                flipped[values] = tabulate(own, i8, [own], lambda x: x ^ SIGN).value
        values = flipped[values]
    with ops.before(layer.op):
        for view in decoding.views:
            values = view_again(view, values)
        stored = Operand(values, tuple(range(values.type.rank)))
        if layer.order != stored.axes or any(x.name not in RESHAPES for x in decoding.views):
            blank = tensors.empty([stored.size(axis) for axis in layer.order], i8)
            copy = generic([stored], Operand(blank, layer.order), lambda x, _: x)
            attributes.put(copy.owner, tags.STORED, "its user reads four bytes along K at a time")
            stored = Operand(copy, layer.order)
        if not decoding.is_unsigned and isinstance(zero, Operand):
            own = Operand(zero.value, tuple(range(len(zero.axes))))
            zero = replace(
                zero, value=tabulate(own, ir.F32Type.get(), [own], lambda x: x + SIGN).value
            )
        elif not isinstance(zero, Operand):
            zero += SIGN * (not decoding.is_unsigned)
    scale = decoding.scale if isinstance(decoding.scale, Operand) else 1
    return Bytes(stored, Parameters.plain(1), is_unsigned, zero, scale)
