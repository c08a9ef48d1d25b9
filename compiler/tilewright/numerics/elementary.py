"""Elementary functions of f64, from arithmetic alone.

An embedded ELF file has no math library, and MLIR's approximations are for f32 and for moderate
arguments only. Each function here reduces its argument and sums a Taylor series, without branches,
so it vectorizes. Errors are a few units in the last place.
"""

import math as host
from collections.abc import Sequence

import mpmath

from tilewright.mlir import math
from tilewright.mlir.scalars import Scalar, integer, repeat, where

INF, NAN = host.inf, host.nan
_FRACTION_BITS, _BIAS = 52, 1023
_LN2 = host.log(2)
_LN2_REST = float(mpmath.fsub(mpmath.ln2(prec=128), _LN2, prec=128))
# Above this, x * x + 1 and x * x - 1 both round to x * x.
_HUGE = 2.0**28


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """Evaluates a polynomial by Horner's rule. The coefficients start with the constant term."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.call(math.fma, x, coefficient)
    return total


def with_sign(magnitude: Scalar, sign: Scalar) -> Scalar:
    return magnitude.call(math.copysign, sign)


def sqrt(x: Scalar) -> Scalar:
    return x.call(math.sqrt)


def nearest(x: Scalar) -> Scalar:
    return x.call(math.roundeven)


def split(x: Scalar) -> tuple[Scalar, Scalar]:
    """Splits a finite, nonzero x into `fraction * 2**exponent`, with 1 <= |fraction| < 2."""
    is_tiny = abs(x) < 2.0 ** (1 - _BIAS)
    bits, field = where(is_tiny, x * 2.0**64, x).bits, (2 * _BIAS + 1) << _FRACTION_BITS
    exponent = ((bits & field) >> _FRACTION_BITS) - where(is_tiny, bits.like(_BIAS + 64), _BIAS)
    return ((bits & ~field) | _BIAS << _FRACTION_BITS).reinterpret(x.type), exponent


def scale(x: Scalar, exponent: Scalar) -> Scalar:
    """Computes `x * 2**exponent` in two multiplications, to overflow and underflow correctly."""
    exponent = exponent.max(2 - 2 * _BIAS).min(2 * _BIAS)
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        x = x * ((part + _BIAS) << _FRACTION_BITS).reinterpret(x.type)
    return x


def _whole(x: Scalar) -> Scalar:
    return where(x.is_nan, 0, x).to(integer(32)).to(integer(64))


def _small_expm1(x: Scalar) -> Scalar:
    return x * polynomial(x, [1 / host.factorial(n) for n in range(1, 15)])


def exp(x: Scalar) -> Scalar:
    x = x.max(-800).min(800)
    n = nearest(x * (1 / _LN2))
    rest = n.call(math.fma, -_LN2_REST, n.call(math.fma, -_LN2, x))
    return scale(1 + _small_expm1(rest), _whole(n))


def exp2(x: Scalar) -> Scalar:
    x = x.max(-1200).min(1200)
    return scale(1 + _small_expm1((x - nearest(x)) * _LN2), _whole(nearest(x)))


def expm1(x: Scalar) -> Scalar:
    return where(abs(x) < _LN2 / 2, _small_expm1(x), exp(x) - 1)


def _logarithm(x: Scalar, of_two: float, of_e: float) -> Scalar:
    fraction, exponent = split(x)
    is_high = fraction > host.sqrt(2)
    fraction = where(is_high, fraction * 0.5, fraction)
    whole = where(is_high, exponent + 1, exponent).to(integer(32)).to(x.type)
    ratio = (fraction - 1) / (fraction + 1)
    natural = ratio * polynomial(ratio * ratio, [2 / n for n in range(1, 23, 2)])
    result = where(x < INF, whole * of_two + natural * of_e, x)
    return where(x > 0, result, where(x.equals(0), x.like(-INF), NAN))


def log(x: Scalar) -> Scalar:
    return _logarithm(x, _LN2, 1)


def log2(x: Scalar) -> Scalar:
    return _logarithm(x, 1, 1 / _LN2)


def log10(x: Scalar) -> Scalar:
    """Computes log10, exactly for powers of ten: models often floor it to count digits."""
    result = _logarithm(x, host.log10(2), host.log10(host.e))
    is_whole = abs(result - nearest(result)) <= abs(result) * 2.0**-52
    return where(is_whole, nearest(result), result)


def log1p(x: Scalar) -> Scalar:
    rounded = 1 + x
    return where(rounded.equals(1) | x.equals(INF), x, log(rounded) * (x / (rounded - 1)))


def power(x: Scalar, y: Scalar) -> Scalar:
    """Computes C's `pow`. A small whole exponent is multiplied out, so 3.0 ** 2.0 is exactly 9."""
    base, is_whole, bits = abs(x), nearest(y).equals(y), 6
    is_small = is_whole & (abs(y) < 1 << bits)
    count, product, square = _whole(where(is_small, abs(y), 0)), x.like(1), base
    for bit in range(bits):
        product = where((count & 1 << bit).differs(0), product * square, product)
        square = square * square
    is_exact = is_small & ((y >= 0) | (product < INF))
    magnitude = where(is_exact, where(y < 0, 1 / product, product), exp2(y * log2(base)))
    magnitude = where(y.equals(0.5), sqrt(base), magnitude)
    magnitude = where(base.equals(1) & ((x > 0) | ~y.is_nan), 1, magnitude)
    is_odd = is_whole & nearest(y * 0.5).differs(y * 0.5)
    result = where(is_odd, with_sign(magnitude, x), magnitude)
    return where((x < 0) & (x > -INF) & ~is_whole, NAN, result)


def _high_product(a: Scalar, b: Scalar) -> Scalar:
    """Returns a product's upper 64 bits. IREE cannot lower `arith.mului_extended` on vectors."""
    half = (1 << 32) - 1
    middle = (a >> 32) * (b & half) + ((a & half) * (b & half) >> 32)
    other = (a & half) * (b >> 32) + (middle & half)
    return (a >> 32) * (b >> 32) + (middle >> 32) + (other >> 32)


def _quarter_turns(x: Scalar) -> tuple[Scalar, Scalar]:
    """Reduces any x >= 0 to `turns * pi/2 + rest`, with the turns modulo 4 (Payne and Hanek).

    x is an integer times a power of two, so only 128 bits of 2/pi affect the result.
    """
    words, lead = 20, 64  # words for the largest exponent; leading zero bits for the smallest
    with mpmath.workprec(64 * words):
        digits = int(mpmath.ldexp(2 / mpmath.pi, 64 * words - lead))
    table = [digits >> 64 * (words - 1 - i) & (1 << 64) - 1 for i in range(words)]
    bits = x.max(0.5).reinterpret(integer(64), is_unsigned=True)
    whole = (bits & (1 << _FRACTION_BITS) - 1) | 1 << _FRACTION_BITS
    first = (bits >> _FRACTION_BITS) - (_BIAS + _FRACTION_BITS + 2 - lead)
    three = [bits.like(word) for word in table[:3]]
    for i in range(1, words - 2):
        three = [where(first >= 64 * i, table[i + j], old) for j, old in enumerate(three)]
    shift = first & 63
    high, low = (three[j] << shift | three[j + 1] >> 1 >> (63 - shift) for j in (0, 1))
    # The product is fixed-point: its top two bits are the turns, and the others their fraction.
    above, below = whole * high + _high_product(whole, low), whole * low
    fraction = (above << 2).bits.to(x.type) * 2.0**-64 + (below >> 1).bits.to(x.type) * 2.0**-125
    turns, is_small = (above + (1 << 61)) >> 62, x < host.pi / 4
    rest = where(is_small, x, fraction * (host.pi / 2))
    return where(is_small, 0, turns), where(x < INF, rest, NAN)


def _sin_and_cos(x: Scalar) -> tuple[Scalar, Scalar]:
    turns, rest = _quarter_turns(abs(x))
    sine, cosine = (
        polynomial(rest * rest, [(-1) ** n / host.factorial(2 * n + odd) for n in range(9)])
        for odd in (1, 0)
    )

    def turned(count: Scalar) -> Scalar:
        value = where((count & 1).equals(0), rest * sine, cosine)
        return where((count & 2).equals(0), value, -value)

    return turned(turns) * with_sign(x.like(1), x), turned(turns + 1)


def sin(x: Scalar) -> Scalar:
    return _sin_and_cos(x)[0]


def cos(x: Scalar) -> Scalar:
    return _sin_and_cos(x)[1]


def tan(x: Scalar) -> Scalar:
    sine, cosine = _sin_and_cos(x)
    return sine / cosine


def atan2(y: Scalar, x: Scalar) -> Scalar:
    a, b = abs(y), abs(x)
    slope = where(a.equals(b), a.differs(0).to(x.type), a.min(b) / a.max(b))
    is_steep = slope > host.tan(host.pi / 8)
    small = where(is_steep, (slope - 1) / (slope + 1), slope)
    angle = small * polynomial(small * small, [(-1) ** n / (2 * n + 1) for n in range(21)])
    angle = where(is_steep, angle + host.pi / 4, angle)
    angle = where(a > b, host.pi / 2 - angle, angle)
    return with_sign(where(x.bits < 0, host.pi - angle, angle), y)


def atan(x: Scalar) -> Scalar:
    return atan2(x, x.like(1))


def asin(x: Scalar) -> Scalar:
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Scalar) -> Scalar:
    return atan2(sqrt((1 - x) * (1 + x)), x)


def cosh(x: Scalar) -> Scalar:
    root = exp(abs(x) * 0.5)  # exp(x) would overflow where exp(x) / 2 does not
    return root * 0.5 * root + 0.5 / root / root


def sinh(x: Scalar) -> Scalar:
    grown = expm1(abs(x))
    return with_sign(where(abs(x) < 32, (grown + grown / (grown + 1)) * 0.5, cosh(x)), x)


def tanh(x: Scalar) -> Scalar:
    shrunk = expm1(abs(x) * -2)
    return with_sign(shrunk / (shrunk + 2), x)


def asinh(x: Scalar) -> Scalar:
    a = abs(x)
    result = log1p(where(a > _HUGE, a, a + a * a / (1 + sqrt(1 + a * a))))
    return with_sign(where(a > _HUGE, log(a) + _LN2, result), x)


def acosh(x: Scalar) -> Scalar:
    result = log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))
    return where(x > _HUGE, log(x) + _LN2, result)


def atanh(x: Scalar) -> Scalar:
    return with_sign(log1p(2 * abs(x) / (1 - abs(x))) * 0.5, x)


def hypot(x: Scalar, y: Scalar) -> Scalar:
    large, small = abs(x).max(abs(y)), abs(x).min(abs(y))
    unit = where(large > 2.0**500, 2.0**600, where(large < 2.0**-500, x.like(2.0**-600), 1))
    large, small = large / unit, small / unit
    result = sqrt(large * large + small * small) * unit
    return where(abs(x).equals(INF) | abs(y).equals(INF), INF, result)


def fmod(x: Scalar, y: Scalar) -> Scalar:
    """Computes the exact remainder by long division, `step` bits of the quotient at a time."""
    divisor, step = abs(y), 48
    is_plain = (abs(x) < INF) & (divisor > 0) & (divisor < INF)
    fraction, lowest = split(divisor)
    rounds = where(is_plain, (split(x)[1] - lowest).max(0) / step + 1, 0)

    def reduce(done: Scalar, rest: Scalar) -> list[Scalar]:
        multiple = scale(fraction, lowest + (rounds - 1 - done) * step)
        rest = (-(rest / multiple).call(math.floor)).call(math.fma, multiple, rest)
        return [where(rest < 0, rest + multiple, rest)]

    (rest,) = repeat(rounds.to_index(), [abs(x)], reduce)
    return where((abs(x) < INF) & (divisor > 0), with_sign(rest, x), NAN)
