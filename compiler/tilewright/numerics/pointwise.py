"""What each pointwise primitive computes for one element, as eager PyTorch does on the CPU."""

import operator
from collections.abc import Callable

from tilewright.mlir import ir, math
from tilewright.mlir.scalars import Builder, Scalar, allow_reciprocal, integer, repeat, where
from tilewright.mlir.tensors import is_float8
from tilewright.numerics import bessel, elementary, elementary_f32, special
from tilewright.numerics.elementary import INF, NAN, with_sign
from tilewright.numerics.float8 import to_float8
from tilewright.numerics.threefry import threefry

Function = Callable[..., Scalar]


def convert(x: Scalar, of: ir.Type, is_unsigned: bool = False) -> Scalar:
    """Converts x to a type. An out-of-range float, poison in LLVM, converts as on x86-64."""
    if of == x.type:
        return x.to(of, is_unsigned)
    if is_float8(x.type):
        if isinstance(of, ir.FloatType) and not is_float8(of):
            return x.to(of)
        return convert(x.to(ir.F32Type.get()), of, is_unsigned)
    if is_float8(of):
        return to_float8(convert(x, ir.F32Type.get()), of)
    if of.width == 1:
        return x.differs(0)
    if _is_narrow(x.type) or _is_narrow(of):
        x = x.to(ir.F32Type.get())
    if x.is_float and not isinstance(of, ir.FloatType):
        width = 64 if is_unsigned else max(32, of.width)
        limit = 2.0 ** (width - 1)
        if is_unsigned and of.width == 64:
            x = where(x >= limit, x - 2 * limit, x)
        x = where(abs(x) < limit, x, -limit).to(integer(width))
    return x.to(of, is_unsigned)


def _is_narrow(of: ir.Type) -> bool:
    return isinstance(of, ir.F16Type | ir.BF16Type)


def _via(wide: Callable[[], ir.Type], function: Function, only_narrow: bool = False) -> Function:
    """Wraps `function` to compute in the type `wide()`, and to round its result back."""

    def apply(*operands: Scalar) -> Scalar:
        own = operands[0].type
        if only_narrow and not _is_narrow(own):
            return function(*operands)
        result = function(*(convert(each, wide()) for each in operands))
        return convert(result, own) if result.is_float else result

    return apply


def _in_f64(function: Function, in_f32: Function | None = None) -> Function:
    """Wraps `function` to compute in f64. Operands of f32 use the faster `in_f32`, if given."""
    wide = _via(ir.F64Type.get, function)
    return lambda *xs: in_f32(*xs) if in_f32 and xs[0].type.width == 32 else wide(*xs)


def _of_floats(build: Builder) -> Function:
    """Wraps a rounding operation so that it leaves integers unchanged."""
    return lambda x: x.call(build) if x.is_float else x


def _add(a: Scalar, b: Scalar) -> Scalar:
    return a | b if a.type.width == 1 else a + b


def _safe_divisor(b: Scalar) -> Scalar:
    """Replaces the divisors that can trap by 1: 0, which the frontend reports, and -1."""
    return where(b.equals(0) if b.is_unsigned else b.equals(0) | b.equals(-1), 1, b)


def _divide(a: Scalar, b: Scalar) -> Scalar:
    if a.is_float:
        return a / b
    quotient = a / _safe_divisor(b)
    return quotient if a.is_unsigned else where(b.equals(-1), -a, quotient)


def _fmod(a: Scalar, b: Scalar) -> Scalar:
    if not a.is_float:
        return a % _safe_divisor(b)
    return _in_f64(elementary.fmod, elementary_f32.fmod)(a, b)


def _remainder(a: Scalar, b: Scalar) -> Scalar:
    rest = _fmod(a, b)
    return where(rest.differs(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _divide_by_reciprocal(a: Scalar, b: Scalar) -> Scalar:
    allow_reciprocal((quotient := a / b).value.owner)
    return quotient


def _floor_divide(a: Scalar, b: Scalar) -> Scalar:
    """Computes Python's `a // b`, which can differ from the floor of the rounded `a / b`."""
    rest = _fmod(a, b)
    quotient = _divide(a - rest if a.is_float else a, b)
    quotient = where(rest.differs(0) & ((rest < 0) ^ (b < 0)), quotient - 1, quotient)
    if not a.is_float:
        return quotient
    floor = quotient.call(math.floor)
    floor = where(quotient - floor > 0.5, floor + 1, floor)
    return where(b.equals(0), a / b, where(quotient.equals(0), with_sign(floor, a / b), floor))


def _power(a: Scalar, b: Scalar) -> Scalar:
    if a.is_float:
        return _in_f64(elementary.power, elementary_f32.power)(a, b)

    def square(_round: Scalar, product: Scalar, base: Scalar, rest: Scalar) -> list[Scalar]:
        return [where((rest & 1).equals(0), product, product * base), base * base, rest >> 1]

    product = repeat(a.type.width, [a.like(1), a, b], square)[0]
    return where((b < 0) & abs(a).differs(1), 0, product)


def _gcd(a: Scalar, b: Scalar) -> Scalar:
    def euclid(_round: Scalar, a: Scalar, b: Scalar) -> list[Scalar]:
        return [where(b.equals(0), a, b), a % _safe_divisor(b)]

    # Euclid's algorithm is slowest on Fibonacci numbers, with 1.44 iterations for each bit.
    return repeat(a.type.width * 3 // 2, [abs(a), abs(b)], euclid)[0]


def _shift(a: Scalar, count: Scalar, left: bool) -> Scalar:
    last = a.type.width - 1
    fits = (count >= 0) & (count <= last)
    shifted = (operator.lshift if left else operator.rshift)(a, where(fits, count, last))
    return where(fits, shifted, 0) if left or a.is_unsigned else shifted


def _next_after(a: Scalar, b: Scalar) -> Scalar:
    stepped = where((a < b) ^ (a > 0), a.bits - 1, a.bits + 1)
    from_zero = (b.bits & 1 << a.type.width - 1) | 1
    result = where(a.equals(0), from_zero, stepped).reinterpret(a.type)
    return where(a.is_nan | b.is_nan, NAN, where(a.equals(b), b, result))


def _log_add_exp(a: Scalar, b: Scalar) -> Scalar:
    total = a.max(b) + _ARITHMETIC["log1p"](_ARITHMETIC["exp"](-abs(a - b)))
    return where(a.equals(b) & abs(a).equals(INF), a, total)


def _is_regular(x: Scalar) -> Scalar:
    return (abs(x) > 0) & (abs(x) < INF)


def _fraction(x: Scalar) -> Scalar:
    return where(_is_regular(x), elementary.split(x)[0] * 0.5, x)


def _exponent(x: Scalar) -> Scalar:
    return where(_is_regular(x), elementary.split(x)[1] + 1, 0).to(integer(32))


def _unless_nan(choose: Function) -> Function:
    return lambda a, b: where(a.is_nan, b, where(b.is_nan, a, choose(a, b)))


_ARITHMETIC: dict[str, Function] = {
    "add": _add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "div_by_reciprocal": _divide_by_reciprocal,
    "floor_divide": _floor_divide,
    "fmod": _fmod,
    "remainder": _remainder,
    "pow": _power,
    "gcd": _gcd,
    "abs": abs,
    "neg": operator.neg,
    "sign": lambda x: (x > 0).to(x.type) - (x < 0).to(x.type),
    "reciprocal": lambda x: 1 / x,
    "sqrt": elementary.sqrt,
    "rsqrt": lambda x: 1 / elementary.sqrt(x),
    "ceil": _of_floats(math.ceil),
    "floor": _of_floats(math.floor),
    "round": _of_floats(math.roundeven),
    "trunc": _of_floats(math.trunc),
    "maximum": Scalar.max,
    "minimum": Scalar.min,
    "fmax": _unless_nan(Scalar.max),
    "fmin": _unless_nan(Scalar.min),
    "eq": Scalar.equals,
    "ne": Scalar.differs,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "isfinite": lambda x: abs(x) < INF,
    "exp": _in_f64(elementary.exp, lambda x: x.call(math.exp)),
    "tanh": _in_f64(elementary.tanh, lambda x: x.call(math.tanh)),
    "erf": _in_f64(special.erf, special.erf_of_f32),
    "erf_inv": _in_f64(special.erfinv),
    "logaddexp": _log_add_exp,
    "frexp_fraction": _in_f64(_fraction),
    "frexp_exponent": _in_f64(_exponent),
    **{name: _in_f64(function) for name, function in bessel.FUNCTIONS.items()},
    **{
        function.__name__: _in_f64(function, getattr(elementary_f32, function.__name__, None))
        for function in (
            *(elementary.exp2, elementary.expm1, elementary.log, elementary.log2, elementary.log10),
            *(elementary.log1p, elementary.hypot, elementary.atan2),
            *(elementary.sin, elementary.cos, elementary.tan),
            *(elementary.asin, elementary.acos, elementary.atan),
            *(elementary.sinh, elementary.cosh),
            *(elementary.asinh, elementary.acosh, elementary.atanh),
            *(special.erfc, special.lgamma, special.digamma, special.zeta, special.erfcx),
            *(special.igamma, special.igammac, special.ndtri),
        )
    },
}

POINTWISE: dict[str, Function] = {
    # f16 and bf16 are computed in f32 and rounded once.
    **{name: _via(ir.F32Type.get, each, only_narrow=True) for name, each in _ARITHMETIC.items()},
    "where": where,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "shift_left": lambda a, count: _shift(a, count, left=True),
    "shift_right_arithmetic": lambda a, count: _shift(a, count, left=False),
    "signbit": lambda x: x.bits < 0 if x.is_float else x < 0,
    "nextafter": _next_after,
    "threefry": threefry,
}
"""The function of each pointwise primitive, under its name in `torch.ops.prims` if it has one."""
