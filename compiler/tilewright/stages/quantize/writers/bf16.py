"""Rounds the operands of contractions and convolutions to bf16.

    %y = linalg.generic ins(%x, %w : tensor<8x4xf32>, tensor<2x4xf32>)

becomes

    %r = linalg.generic ins(%x) { truncf }
    %y = linalg.generic ins(%r, %w.bf16 : tensor<8x4xbf16>, tensor<2x4xbf16>)

The rounding follows the operand's producer, and so joins its kernel. Attention rounds its operands
as it packs them. On a CPU without a dot product of bf16, the rounded activations stay in f32, where
a tile reads them fastest. On the others, a large image is stored in bf16 alone: a residual sum, a
max-pooling and a depthwise convolution read that too.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from tilewright.analysis.affinities import Affinities
from tilewright.mlir import arith, attributes, ir, ops, tags, tensors
from tilewright.mlir.structured import Operand, convert_float, converted, number_of
from tilewright.patterns.contraction import build_contraction
from tilewright.patterns.views import view_again, view_of
from tilewright.stages.quantize.copies import LEAST_ELEMENTS, MaxPool, QuantizedCopies
from tilewright.stages.quantize.layers import Layer, Windows
from tilewright.stages.quantize.whole_words import padded_input, padded_weight
from tilewright.stages.quantize.writer import Assigned, Choice, Writer
from tilewright.weights.constants import Constants

# A dynamic side of an image counts as this long.
_TYPICAL_SIDE = 56


class Bf16(Writer):
    def slow_targets(self) -> list[str]:
        cpus = [] if self.targets.gpu else self.targets.cpus
        return [each.name for each in cpus if each.cpu.vectors.for_pairs().products == 1]

    def choose(self, layers: Sequence[Layer]) -> Iterator[Choice]:
        affinities = Affinities(self.unit.op)
        for layer in layers:
            cpus = affinities.cpus(layer.op)
            in_pairs = bool(cpus and cpus[0].vectors.microkernel("bf16"))
            reads_image = in_pairs and _is_large_image(Windows.behind(layer.op.operands[0]).source)
            if reads_image or not layer.contraction.is_depthwise:
                kind = "pairs" if in_pairs else "f32" if cpus else "bf16"
                is_padded = in_pairs and not self.options.weights and _has_odd_runs(layer)
                yield Choice(layer.op, {"activations": kind, "is_padded": is_padded})

    def write(self, assigned: Assigned) -> None:
        copies, bf16, f32 = QuantizedCopies(), ir.BF16Type.get(), ir.F32Type.get()
        roundings = {
            "pairs": _Rounding(self.constants, bf16, copies),
            "bf16": _Rounding(self.constants, bf16),
            "f32": _Rounding(self.constants, f32),
        }
        for op, fields in assigned:
            layer, rounding = Layer.of(op, self.constants), roundings[fields["activations"]]
            old = layer.contraction
            with ops.before(op):
                lhs, rhs = _with_even_runs(layer) if fields["is_padded"] else (old.lhs, old.rhs)
                lhs = Operand(rounding.of(lhs.value), lhs.axes)
                rhs = rhs if old.is_depthwise else Operand(rounding.of(rhs.value), rhs.axes)
                ops.replace(op, [build_contraction(lhs, rhs, old.init.axes, f32)])
        copies.replace_floats(self.unit.op, self.options)


def _has_odd_runs(layer: Layer) -> bool:
    return layer.has_plain_weight and not layer.obstacle() and layer.size((layer.run,)) % 2 == 1


def _with_even_runs(layer: Layer) -> tuple[Operand, Operand]:
    """Returns the layer's input and weight, padded along K so that each word holds a whole pair."""
    values, loops = padded_weight(layer, layer.values(), 2)
    weight = layer.constants.load(f"{layer.weight_name}.even", values, ir.F32Type.get())
    zero = tensors.zero(tensors.element_type(layer.source.value))
    return padded_input(layer, layer.source, zero, 2), Operand(weight, loops)


def _is_large_image(value: ir.Value) -> bool:
    """Matches a large computed image, but no sequence, whose long residual sums need f32."""
    sizes = [size or _TYPICAL_SIDE for size in tensors.static_shape(value)[1:]]
    return ops.producer(value) is not None and len(sizes) > 2 and math.prod(sizes) >= LEAST_ELEMENTS


@dataclass
class _Rounding:
    """Rounds each tensor once, to values of bf16 that an activation holds in the type `element`."""

    constants: Constants
    element: ir.Type
    copies: QuantizedCopies | None = None
    """The collector of large images' copies, where those may replace the floats."""
    _done: dict[ir.Value, ir.Value] = field(default_factory=dict)

    def of(self, value: ir.Value) -> ir.Value:
        bf16 = ir.BF16Type.get()
        if tensors.element_type(value) == bf16 or tensors.is_float8(tensors.element_type(value)):
            return value
        # A slice may be a small part of its base, so the rounding moves up no further than that.
        chain = list(view_of(value, ()).chain)
        while slices := [at for at, op in enumerate(chain) if op.name == "tensor.extract_slice"]:
            del chain[: slices[0] + 1]
        base = chain[0].operands[0] if chain else value
        if base not in self._done:
            with ops.after(base):
                self._done[base] = self._rounded(base)
        rounded = self._done[base]
        for op in chain:
            rounded = view_again(op, rounded, partial(_round, element=self.element))
        return rounded

    def _rounded(self, value: ir.Value) -> ir.Value:
        if value in (constants := self.constants):
            name = f"{constants.name(value)}.bf16"
            copy = constants.load(name, constants.values(value), ir.BF16Type.get())
            if scheme := constants.declaration(value).attributes.get(tags.SCHEME):  # of `weights`
                constants.declaration(copy).attributes[tags.SCHEME] = scheme
            return copy
        is_f32 = isinstance(tensors.element_type(value), ir.F32Type)
        pool = MaxPool.behind(value) if is_f32 and isinstance(self.element, ir.BF16Type) else None
        if pool and _is_large_image(pool.windows.source):
            with ops.before(pool.op.op):
                pooled = pool.of(self.of(pool.windows.source), -math.inf, ir.F32Type.get())
                narrow = converted(pooled, self.element)
                value.replace_all_uses_with(wide := converted(narrow, ir.F32Type.get()))
            return self._done.setdefault(wide, narrow)
        rounded = converted(value, self.element, _round)
        attributes.put(rounded.owner, tags.APPROXIMATES, True)
        if self.copies and _is_large_image(rounded):
            self.copies.add(rounded, partial(converted, rounded))
        return rounded


def _round(scalar: ir.Value, element: ir.Type) -> ir.Value:
    if number_of(scalar) == 0:
        return arith.constant(element, 0.0)
    narrow = scalar
    if not isinstance(scalar.type, ir.BF16Type):
        narrow = convert_float(convert_float(scalar, ir.F32Type.get()), ir.BF16Type.get())
    return convert_float(narrow, element)
