"""Expands `math.exp` of f32 for the CPU. IREE's expansion gives zero for a subnormal result.

The operation stays whole until the kernels exist, since attention is recognized by it.
"""

import math as host

from tilewright.codegen.common import vectors
from tilewright.mlir import arith, ir, math, ops, tensors
from tilewright.mlir.scalars import integer
from tilewright.targets.table import AVX512, VectorUnit

_VSCALEFPS = "llvm.x86.avx512.mask.scalef.ps.512"

# exp(x) = 2**n * exp(rest). At these limits n is -151 and 129, which give zero and infinity.
_LOWEST, _HIGHEST = -104.6, 89.3
# A normal number cannot hold every 2**n, so it is made with an exponent field of n plus one of
# these, and a second factor makes up for the difference from f32's own bias. The limits of n then
# fall on the fields of zero and infinity.
_BIAS_IF_NEGATIVE, _BIAS_IF_POSITIVE, _BIAS = 151, 126, 127
_FRACTION_BITS = 23
# Adding this rounds to a whole number, and leaves that number in the lowest bits.
_ROUNDER = 1.5 * 2**_FRACTION_BITS
# The first part of ln(2) has few enough digits that its product with n is exact.
_LN2_FIRST = 0.693359375
# The coefficients of exp(x) for |x| <= ln(2) / 2, highest power first, good to about 1e-7.
_POLYNOMIAL = (1.38235092e-3, 8.37535318e-3, 4.16693389e-2, 0.166664481, 0.499999821, 1.0, 1.0)


def expand_exponentials(root: ir.Operation, unit: VectorUnit | None = None) -> None:
    """Expands each `math.exp` of f32 into arithmetic for the vector unit, or for any CPU."""
    for op in ops.walk(root, "math.exp"):
        of = op.result.type
        if isinstance(tensors.element_type(op.result), ir.F32Type):
            width = of.shape[0] if isinstance(of, ir.VectorType) else 1
            are_registers = width >= AVX512.lanes and width.bit_count() == 1
            can_scale = are_registers and unit is not None and unit.lanes == AVX512.lanes
            with ops.before(op):
                ops.replace(op, [(_exp_by_scaling if can_scale else _exp)(op.operands[0])])


def _exp(x: ir.Value) -> ir.Value:
    """Computes exp of a scalar or a vector. A NaN passes the clamps and reaches the result."""
    low, high, zero = (vectors.constant(each, x) for each in (_LOWEST, _HIGHEST, 0))
    x = _if_below(x, low, low, x)
    x = _if_below(high, x, high, x)
    biases = _BIAS_IF_NEGATIVE, _BIAS_IF_POSITIVE
    rounder = _if_below(x, zero, *(vectors.constant(_ROUNDER + each, x) for each in biases))
    factor = _if_below(x, zero, *(vectors.constant(2.0 ** (_BIAS - each), x) for each in biases))
    rounded, _, power = _reduced(x, rounder)
    bits = arith.bitcast(vectors.like(x, integer(32)), rounded)
    scale = arith.bitcast(x.type, arith.shli(bits, vectors.constant(_FRACTION_BITS, bits)))
    return arith.mulf(arith.mulf(power, factor), scale)


def _exp_by_scaling(x: ir.Value) -> ir.Value:
    """Computes exp with AVX-512's instruction for scaling by 2**n."""
    low, high = vectors.constant(_LOWEST, x), vectors.constant(_HIGHEST, x)
    _, n, power = _reduced(_if_below(high, x, high, x), vectors.constant(_ROUNDER, x))

    def scaled(a: ir.Value, exponent: ir.Value) -> ir.Value:
        every = arith.constant(integer(AVX512.lanes), -1)
        rounding = arith.constant(integer(32), vectors.CURRENT_ROUNDING)
        return vectors.intrinsic(_VSCALEFPS, a, exponent, a, every, rounding)

    parts = map(scaled, *(vectors.split(each, AVX512.lanes) for each in (power, n)))
    return _if_below(x, low, vectors.constant(0, x), vectors.joined(list(parts)))


def _reduced(x: ir.Value, rounder: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Splits x into n * ln(2) and a rest. Returns n plus the rounder, n, and exp(rest)."""
    rounded = math.fma(x, vectors.constant(host.log2(host.e), x), rounder)
    n, rest = arith.subf(rounded, rounder), x
    for part in (_LN2_FIRST, host.log(2) - _LN2_FIRST):
        rest = math.fma(n, vectors.constant(-part, x), rest)
    power = vectors.constant(_POLYNOMIAL[0], x)
    for coefficient in _POLYNOMIAL[1:]:
        power = math.fma(power, rest, vectors.constant(coefficient, x))
    return rounded, n, power


def _if_below(a: ir.Value, b: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    return arith.select(arith.cmpf(arith.CmpFPredicate.OLT, a, b), then, otherwise)
