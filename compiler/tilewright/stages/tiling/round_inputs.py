"""Under `precision="bf16"`, rounds the operands of contractions and convolutions to bf16.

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
from functools import partial

from tilewright.analysis.affinities import Affinities
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import arith, attributes, ir, ops, tags, tensors
from tilewright.mlir.structured import Operand, convert_float, generic, number_of
from tilewright.patterns.contraction import build_contraction, contractions
from tilewright.patterns.views import view_again, view_of
from tilewright.stages.tiling.layers import Layer, Windows, layers
from tilewright.stages.tiling.twins import LEAST_ELEMENTS, MaxPool, stand_in
from tilewright.stages.tiling.whole_words import padded_input, padded_weight
from tilewright.targets import Cpu, Gpu
from tilewright.weights.constants import Constants

# A dynamic side of an image counts as this long.
_TYPICAL_SIDE = 56


def round_inputs(unit: Unit, options: Options) -> None:
    if options.precision != "bf16":
        return
    affinities, constants, bf16 = Affinities(unit.op), Constants(unit), ir.BF16Type.get()

    def takes_pairs(op: ir.Operation) -> bool:
        is_native = bool(affinities.cpus(op)) and _rounded_type(affinities.processor(op)) == bf16
        return is_native and not options.excludes(op)

    for layer in list(layers(unit.op, constants)):
        if takes_pairs(layer.op) and not options.weights:
            _even_out_runs(layer, constants)
    roundings = {x: _Rounding(constants, x) for x in (bf16, ir.F32Type.get())}
    for each in contractions(unit.op):
        if not each.is_normal or tags.ATTENTION in each.op.attributes or options.excludes(each.op):
            continue
        rounding = roundings[_rounded_type(affinities.processor(each.op))]
        lhs, rhs = each.op.operands[:2]
        with ops.before(each.op):
            if (
                each.is_depthwise
                and takes_pairs(each.op)
                and _is_large_image(Windows.behind(lhs).source)
            ):
                lhs = rounding.of(lhs)
            elif each.is_depthwise or each.obstacle():
                continue
            else:
                lhs, rhs = rounding.of(lhs), rounding.of(rhs)
            operands = Operand(lhs, each.lhs.axes), Operand(rhs, each.rhs.axes)
            ops.replace(each.op, [build_contraction(*operands, each.init.axes, ir.F32Type.get())])
    twins = dict.fromkeys(roundings[bf16].twins)
    ops.erase_unused(unit.op, lambda op: twins.pop(op, None))
    for twin in twins:
        if takes_pairs(twin) and _is_large_image(twin.result):
            element = tensors.element_type(twin.operands[0])
            stand_in(twin.operands[0], twin, partial(_converted, twin.result, element), options)
    constants.drop_unused()


def _even_out_runs(layer: Layer, constants: Constants) -> None:
    if layer.run is None or layer.size((layer.run,)) % 2 == 0 or layer.obstacle(constants):
        return
    with ops.before(layer.op):
        values, loops = padded_weight(layer, layer.values(constants), 2)
        name, f32 = f"{constants.name(layer.weight.value)}.even", ir.F32Type.get()
        weight = Operand(constants.load(name, values, f32), loops)
        zero = tensors.zero(tensors.element_type(layer.source.value))
        padded = padded_input(layer, layer.source, zero, 2)
        ops.replace(layer.op, [build_contraction(padded, weight, layer.contraction.init.axes, f32)])


def _is_large_image(value: ir.Value) -> bool:
    """Of those that a kernel computes. A sequence is exempt, since its residual sums grow long."""
    sizes = [size or _TYPICAL_SIDE for size in tensors.static_shape(value)[1:]]
    return ops.producer(value) is not None and len(sizes) > 2 and math.prod(sizes) >= LEAST_ELEMENTS


def _converted(value: ir.Value, element: ir.Type) -> ir.Value:
    axes = tuple(range(value.type.rank))
    result = Operand(tensors.empty(tensors.shape(value), element), axes)
    return generic([Operand(value, axes)], result, lambda x, _: _round(x, element))


def _rounded_type(processor: Cpu | Gpu) -> ir.Type:
    is_native = isinstance(processor, Gpu) or processor.vectors.microkernel("bf16")
    return ir.BF16Type.get() if is_native else ir.F32Type.get()


class _Rounding:
    def __init__(self, constants: Constants, element: ir.Type) -> None:
        self.constants, self._element = constants, element
        self._done: dict[ir.Value, ir.Value] = {}
        self.twins: list[ir.Operation] = []
        """The operations that round an activation."""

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
            rounded = view_again(op, rounded, partial(_round, element=self._element))
        return rounded

    def _rounded(self, value: ir.Value) -> ir.Value:
        if value in self.constants:
            name = f"{self.constants.name(value)}.bf16"
            return self.constants.load(name, self.constants.values(value), ir.BF16Type.get())
        is_f32 = isinstance(tensors.element_type(value), ir.F32Type)
        pool = MaxPool.behind(value) if is_f32 and isinstance(self._element, ir.BF16Type) else None
        if pool and _is_large_image(pool.windows.source):
            with ops.before(pool.op.op):
                pooled = pool.of(self.of(pool.windows.source), -math.inf, ir.F32Type.get())
                narrow = _converted(pooled, self._element)
                value.replace_all_uses_with(wide := _converted(narrow, ir.F32Type.get()))
            return self._done.setdefault(wide, narrow)
        rounded = _converted(value, self._element)
        attributes.put(rounded.owner, tags.APPROXIMATES, True)
        self.twins.append(rounded.owner.operation)
        return rounded


def _round(scalar: ir.Value, element: ir.Type) -> ir.Value:
    if number_of(scalar) == 0:
        return arith.constant(element, 0.0)
    narrow = scalar
    if not isinstance(scalar.type, ir.BF16Type):
        narrow = convert_float(convert_float(scalar, ir.F32Type.get()), ir.BF16Type.get())
    return convert_float(narrow, element)
