"""Emits a scalar operation of the `arith` or `math` dialect on scalars or on vectors."""

from collections.abc import Mapping, Sequence

from tilewright.codegen.common import narrowing, vectors
from tilewright.codegen.common.bindings import Bindings
from tilewright.loops.cost_model import has_cheap_reciprocal
from tilewright.loops.expressions import FENCE
from tilewright.mlir import arith, ir, math, ops, tensors
from tilewright.mlir.memo import spelling
from tilewright.mlir.structured import convert_float, number_of

_CONVERSIONS = {
    f"arith.{name}" for name in ("truncf", "extf", "fptoui", "fptosi", "sitofp", "uitofp")
}
_EXTREMES = {"arith.maximumf": arith.CmpFPredicate.OGT, "arith.minimumf": arith.CmpFPredicate.OLT}


def apply(
    bindings: Bindings,
    name: str,
    of: ir.Type,
    operands: Sequence[ir.Value],
    settings: Mapping[str, ir.Attribute] | None = None,
    location: ir.Location | None = None,
) -> ir.Value:
    """Emits the operation. `of` is the result's element type; any vector operand makes a vector."""
    if name == FENCE:
        return vectors.fence(operands[0])
    if name in _CONVERSIONS and (converted := _convert(bindings, name, of, operands[0])):
        return converted
    divisor = number_of(operands[1]) if name == "arith.divf" and bindings.unit else None
    widths = [each.type.shape[0] for each in operands if isinstance(each.type, ir.VectorType)]
    if widths:
        operands = [vectors.spread(x, widths[0]) for x in operands]
        of = vectors.vector_of(widths[0], of)
    if has_cheap_reciprocal(divisor, tensors.element_type(operands[0])):
        return _divide(operands[0], divisor or 1)
    if name in _EXTREMES and not bindings.has_cheap_extremes:
        return _extreme(_EXTREMES[name], *operands)
    return ir.Operation.create(
        name, [of], list(operands), dict(settings or {}), loc=location
    ).result


def _divide(x: ir.Value, divisor: float) -> ir.Value:
    """Divides by a constant: multiplies by its reciprocal, then corrects that (Markstein).

    The remainder is zero or a NaN where the product is right already, as for -0 or an infinity.
    """
    reciprocal = vectors.constant(1 / divisor, x)
    rough = arith.mulf(x, reciprocal)
    rest = math.fma(rough, vectors.constant(-divisor, x), x)
    is_rough = arith.cmpf(arith.CmpFPredicate.ONE, rest, vectors.constant(0, x))
    return arith.select(is_rough, math.fma(rest, reciprocal, rough), vectors.fence(rough))


def _extreme(predicate: arith.CmpFPredicate, a: ir.Value, b: ir.Value) -> ir.Value:
    """Emits a maximum or minimum that keeps NaN. Like PyTorch, it does not order the two zeros.

    Ordering them would cost double. The first selection is x86's own instruction, which returns its
    second operand if either is a NaN.
    """
    chosen = arith.select(arith.cmpf(predicate, b, a), b, a)
    if number_of(ops.origin(b, "vector.broadcast")) is None:
        chosen = vectors.fence(chosen)  # LLVM would merge the selections, and lose that instruction
    return arith.select(arith.cmpf(arith.CmpFPredicate.UNO, b, b), b, chosen)


def _convert(bindings: Bindings, name: str, of: ir.Type, value: ir.Value) -> ir.Value | None:
    """Emits the conversions that IREE or LLVM would do slowly or not at all."""
    sides = spelling(tensors.element_type(value)), spelling(of)
    if name == "arith.truncf" and sides == ("f32", "bf16"):
        return bindings.to_bf16(value)
    if name.startswith("arith.fpto") and sides == ("f32", "i8") and bindings.unit:
        rounding = ops.producer(value, "math.roundeven")
        if rounding and isinstance(value.type, ir.VectorType):
            return narrowing.to_bytes(rounding.operands[0], name.endswith("ui"), bindings.unit)
    if name.endswith("itofp") and sides[1] == "bf16":  # IREE's SPIR-V cannot do it at once
        wide = vectors.like(value, ir.F32Type.get())
        return vectors.round_to_bf16(ir.Operation.create(name, [wide], [value]).result)
    if name == "arith.extf" and tensors.is_float8(tensors.element_type(value)):
        return convert_float(vectors.to_f32(value), of)
    return None
