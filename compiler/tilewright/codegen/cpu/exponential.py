"""Expands `math.exp` of f32 for the CPU. IREE's expansion gives zero for a subnormal result.

The operation stays whole until the kernels exist, since attention is recognized by it.
"""

import math as host

from tilewright.codegen.common import vectors
from tilewright.mlir import arith, ir, math, ops, tensors
from tilewright.mlir.scalars import integer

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
# Of exp(x) for |x| <= ln(2) / 2, from the highest power down. The relative error is about 1e-7.
_POLYNOMIAL = (1.38235092e-3, 8.37535318e-3, 4.16693389e-2, 0.166664481, 0.499999821, 1.0, 1.0)


def expand_exponentials(root: ir.Operation) -> None:
    for op in ops.walk(root, "math.exp"):
        if isinstance(tensors.element_type(op.result), ir.F32Type):
            with ops.before(op):
                ops.replace(op, [_exp(op.operands[0])])


def _exp(x: ir.Value) -> ir.Value:
    """Takes a scalar or a vector. A NaN passes the limits, and makes the polynomial NaN."""

    def number(value: float) -> ir.Value:
        return vectors.constant(value, x)

    def if_below(a: ir.Value, b: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
        return arith.select(arith.cmpf(arith.CmpFPredicate.OLT, a, b), then, otherwise)

    low, high, zero = number(_LOWEST), number(_HIGHEST), number(0)
    x = if_below(x, low, low, x)
    x = if_below(high, x, high, x)
    biases = _BIAS_IF_NEGATIVE, _BIAS_IF_POSITIVE
    rounder = if_below(x, zero, *(number(_ROUNDER + each) for each in biases))
    factor = if_below(x, zero, *(number(2.0 ** (_BIAS - each)) for each in biases))
    rounded = math.fma(x, number(host.log2(host.e)), rounder)
    n, rest = arith.subf(rounded, rounder), x
    for part in (_LN2_FIRST, host.log(2) - _LN2_FIRST):
        rest = math.fma(n, number(-part), rest)
    power = number(_POLYNOMIAL[0])
    for coefficient in _POLYNOMIAL[1:]:
        power = math.fma(power, rest, number(coefficient))
    bits = arith.bitcast(vectors.like(x, integer(32)), rounded)
    scale = arith.bitcast(x.type, arith.shli(bits, vectors.constant(_FRACTION_BITS, bits)))
    return arith.mulf(arith.mulf(power, factor), scale)
