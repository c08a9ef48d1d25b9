"""Under `precision="bf16"`, rounds the operands of contractions and convolutions to bf16.

    %y = linalg.generic ins(%x, %w : tensor<8x4xf32>, tensor<2x4xf32>)

becomes

    %r = linalg.generic ins(%x) { truncf }
    %y = linalg.generic ins(%r, %w.bf16 : tensor<8x4xbf16>, tensor<2x4xbf16>)

The rounding follows the operand's producer, and so joins its kernel. On a CPU without a dot product
of bf16, the rounded activations stay in f32, where a tile reads them fastest. Attention rounds its
operands as it packs them. Depthwise convolutions would gain nothing, and stay exact.
"""

from functools import partial

from tilewright.analysis.affinities import Affinities
from tilewright.analysis.attention import ATTENTION
from tilewright.core.constants import Constants
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import arith, ir, linalg, ops, tensors
from tilewright.mlir.contraction import build_contraction, contractions
from tilewright.mlir.structured import Operand, convert_float, generic, number_of, splat_of
from tilewright.mlir.views import view_again, view_of
from tilewright.targets import Cpu, Gpu


def round_inputs(unit: Unit, options: Options) -> None:
    if options.precision != "bf16":
        return
    affinities, constants = Affinities(unit.op), Constants(unit)
    roundings = {x: _Rounding(constants, x) for x in (ir.BF16Type.get(), ir.F32Type.get())}
    for contraction in contractions(unit.op):
        is_exempt = ATTENTION in contraction.op.attributes or contraction.is_depthwise
        is_exempt |= options.excludes(contraction.op)
        if contraction.is_normal and not contraction.obstacle() and not is_exempt:
            rounding = roundings[_rounded_type(affinities.processor(contraction.op))]
            with ops.before(contraction.op):
                lhs, rhs = (
                    Operand(rounding.of(x.value), x.axes)
                    for x in (contraction.lhs, contraction.rhs)
                )
                sums = build_contraction(lhs, rhs, contraction.init.axes, ir.F32Type.get())
                ops.replace(contraction.op, [sums])
    constants.drop_unused()


def _rounded_type(processor: Cpu | Gpu) -> ir.Type:
    is_native = isinstance(processor, Gpu) or processor.vectors.microkernel("bf16")
    return ir.BF16Type.get() if is_native else ir.F32Type.get()


class _Rounding:
    def __init__(self, constants: Constants, element: ir.Type) -> None:
        self.constants, self._element = constants, element
        self._done: dict[ir.Value, ir.Value] = {}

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
        axes = tuple(range(value.type.rank))
        result = Operand(tensors.empty(tensors.shape(value), self._element), axes)
        return generic([Operand(value, axes)], result, lambda x, _: _round(x, self._element))


def _round(scalar: ir.Value, element: ir.Type) -> ir.Value:
    if number_of(scalar) == 0:
        return arith.constant(element, 0.0)
    narrow = convert_float(convert_float(scalar, ir.F32Type.get()), ir.BF16Type.get())
    return convert_float(narrow, element)
