"""Elementary functions of f32, computed in f32. Errors are up to about two units in the last place.

Each reduces its argument and evaluates a short polynomial. An argument for which that would not be
accurate, such as a subnormal or a huge one, takes the function of f64 instead, behind a branch.
"""

import math as host
from collections.abc import Callable
from functools import cache

import mpmath
import numpy as np

from tilewright.mlir import ir, math
from tilewright.mlir.scalars import Scalar, usually, where
from tilewright.numerics import elementary
from tilewright.numerics.elementary import INF, NAN, nearest, polynomial, sqrt, with_sign

_FRACTION_BITS, _BIAS = 23, 127
_LN2 = host.log(2)
# Adding this rounds to a whole number, and leaves that number in the lowest bits.
_ROUNDER = 1.5 * 2**_FRACTION_BITS
# Below this angle the count of quarter turns has 14 bits, so its product with a 10-bit part of pi/2
# is exact. The parts are given by their widths in bits.
_MODERATE_ANGLE, _ANGLE_PARTS = 25_000, (10, 10, 10, 24, 24)
# 2/pi is split into parts of 29 bits, whose products with an f32 are exact in f64. Seven reach 50
# bits below the binary point even for the largest f32.
_TURN_PARTS = (29,) * 7
# Each round of a long division takes this many bits off the quotient, whose product with an f32 is
# then exact in f64. The quotient of two f32 has at most 277 bits.
_QUOTIENT_BITS, _DIVISION_ROUNDS = 24, 12

# The polynomial approximations, as (function, start of interval, end of interval, degree).
_FITS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], float, float, int]] = {
    "log": (lambda x: (np.log1p(x) - x) / x**2, 0.5**0.5 - 1, 2**0.5 - 1, 8),
    "exp2": (lambda x: np.expm1(x * _LN2) / x, -0.5, 0.5, 5),
    "expm1": (lambda x: (np.expm1(x) - x) / x**2, -_LN2 / 2, _LN2 / 2, 5),
    "sin": (lambda x: (np.sin(x**0.5) / x**0.5 - 1) / x, 0, 0.63, 2),
    "cos": (lambda x: (np.cos(x**0.5) - 1) / x, 0, 0.63, 3),
    "asin": (lambda x: (np.arcsin(x**0.5) / x**0.5 - 1) / x, 0, 0.25, 4),
    "atan": (lambda x: (np.arctan(x**0.5) / x**0.5 - 1) / x, 0, 1, 8),
}


@cache
def _coefficients(name: str) -> list[float]:
    function, low, high, degree = _FITS[name]
    series = np.polynomial.Chebyshev.interpolate(function, degree, [low, high])
    return list(map(float, series.convert(kind=np.polynomial.Polynomial).coef))


def _fitted(name: str, x: Scalar) -> Scalar:
    return polynomial(x, _coefficients(name))


def _parts(number: Callable[[], mpmath.mpf], widths: tuple[int, ...]) -> list[float]:
    """Splits a number into floats that sum to it, with `widths[i]` significant bits in each."""
    with mpmath.workprec(sum(widths) + 64):
        rest, parts = number(), []
        for bits in widths:
            parts.append(float(mpmath.fadd(rest, 0, prec=bits)))
            rest -= parts[-1]
    return parts


def _fma(a: Scalar, b: Scalar | float, c: Scalar | float) -> Scalar:
    return a.call(math.fma, b, c)


def _unless(
    is_fine: Scalar, usual: Scalar, wide: Callable[..., Scalar], *operands: Scalar
) -> Scalar:
    """Returns `usual` where `is_fine`, and otherwise `wide(*operands)` computed in f64."""
    exact = wide(*(each.to(ir.F64Type.get()) for each in operands))
    return usually(is_fine, usual, exact.to(usual.type))


def _rounded(x: Scalar, factor: float) -> tuple[Scalar, Scalar]:
    """Rounds `x * factor`. Returns it as a float, and as an integer whose low bits hold it."""
    shifted = _fma(x, factor, _ROUNDER)
    return (shifted.bits - x.like(_ROUNDER).bits).to(x.type), shifted.bits


def _power_of_two(exponent: Scalar, like: Scalar) -> Scalar:
    return ((exponent + _BIAS) << _FRACTION_BITS).reinterpret(like.type)


def _is_normal(x: Scalar) -> Scalar:
    """Tells whether x is positive, finite and not subnormal, by one comparison of its bits."""
    above_least = (x.bits - (1 << _FRACTION_BITS)).reinterpret(x.bits.type, is_unsigned=True)
    return above_least < 2 * _BIAS << _FRACTION_BITS


def _exponent(x: Scalar) -> Scalar:
    """Returns the exponent e for which `x / 2**e` lies between sqrt(1/2) and sqrt(2)."""
    return (x.bits - int(np.float32(0.5**0.5).view(np.int32))) >> _FRACTION_BITS


def _small_log1p(x: Scalar) -> Scalar:
    return _fma(x * x, _fitted("log", x), x)


def _log_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """Returns (whole, rest) with `log(x) = whole * log(2) + rest`, for a normal x."""
    exponent = _exponent(x)
    fraction = (x.bits - (exponent << _FRACTION_BITS)).reinterpret(x.type)
    return exponent.to(x.type), _small_log1p(fraction - 1)


def log(x: Scalar) -> Scalar:
    whole, rest = _log_parts(x)
    return _unless(_is_normal(x), _fma(whole, _LN2, rest), elementary.log, x)


def log2(x: Scalar) -> Scalar:
    whole, rest = _log_parts(x)
    return _unless(_is_normal(x), _fma(rest, 1 / _LN2, whole), elementary.log2, x)


def log10(x: Scalar) -> Scalar:
    # The large term is rounded only once, so that a power of ten gives a whole number.
    (whole, rest), (high, low) = _log_parts(x), _parts(lambda: mpmath.log10(2), (16, 24))
    result = _fma(whole, high, _fma(whole, low, rest * host.log10(host.e)))
    return _unless(_is_normal(x), result, elementary.log10, x)


def log1p(x: Scalar) -> Scalar:
    # 1 + x has lost the low bits of x, so only its exponent is used.
    exponent = _exponent(x + 1)
    scale = _power_of_two(-exponent, x)
    result = _fma(exponent.to(x.type), _LN2, _small_log1p(_fma(x, scale, scale - 1)))
    return _unless((x > -1) & (x < 2.0**100), where(x.equals(0), x, result), elementary.log1p, x)


def _small_exp2(x: Scalar) -> Scalar:
    return _fma(x, _fitted("exp2", x), 1)


def exp2(x: Scalar) -> Scalar:
    # The result is scaled twice, to overflow and underflow correctly. The clamps preserve NaN.
    x = where(x < -160, -160, x)
    x = where(x > 160, 160, x)
    whole, bits = _rounded(x, 1)
    exponent = bits << 10 >> 10
    halves = exponent >> 1, exponent - (exponent >> 1)
    return _small_exp2(x - whole) * _power_of_two(halves[0], x) * _power_of_two(halves[1], x)


def expm1(x: Scalar) -> Scalar:
    rest = where(x < -20, -20, x)
    whole, bits = _rounded(rest, 1 / _LN2)
    for part in _parts(lambda: mpmath.log(2), (16, 24)):
        rest = _fma(whole, -part, rest)
    scale = _power_of_two(bits, x)
    result = _fma(scale, _fma(rest * rest, _fitted("expm1", rest), rest), scale - 1)
    return _unless(x < 88, where(x.equals(0), x, result), elementary.expm1, x)


def power(x: Scalar, y: Scalar) -> Scalar:
    """Computes `exp2(y * log2(x))`, multiplying y by the logarithm's whole part without rounding.

    A base with few significant bits may have an exact power, as in 10.0 ** 3.0, and is left to f64.
    """
    exponent, rest = _log_parts(x)
    small = y * (rest * (1 / _LN2))
    whole, bits = _rounded(_fma(y, exponent, small), 1)
    result = _small_exp2(_fma(y, exponent, -whole) + small) * _power_of_two(bits, x)
    is_short = (x.bits & 0xFFF).equals(0) & nearest(y + y).equals(y + y)
    is_fine = _is_normal(x) & (abs(small) < 8) & (abs(_fma(y, exponent, small)) < _BIAS - 2)
    is_same = (x.bits.equals(0) & (y > 0)) | y.equals(1)
    return _unless(
        (is_fine & ~is_short) | is_same, where(is_same, x, result), elementary.power, x, y
    )


def _quarter_turns(x: Scalar) -> tuple[Scalar, Scalar]:
    """Reduces a moderate x to `turns * pi/2 + rest` (Cody and Waite)."""
    whole, turns = _rounded(x, 2 / host.pi)
    for part in _parts(lambda: mpmath.pi / 2, _ANGLE_PARTS):
        x = _fma(whole, -part, x)
    return turns, x


def _many_quarter_turns(x: Scalar) -> tuple[Scalar, Scalar]:
    """Reduces any x to `turns * pi/2 + rest`, by exact products with parts of 2/pi, modulo 4."""
    wide = x.to(ir.F64Type.get())
    turns = rest = wide.like(0)
    for part in _parts(lambda: 2 / mpmath.pi, _TURN_PARTS):
        term = wide * part
        rest = rest + _fma(nearest(term * 0.25), -4, term)
        turns, rest = turns + nearest(rest), rest - nearest(rest)
    return (turns.to(x.type) + _ROUNDER).bits, (rest * (host.pi / 2)).to(x.type)


def _of_angle(x: Scalar, function: Callable[[Callable[[int], Scalar]], Scalar]) -> Scalar:
    """Reduces the angle x, and returns `function(sine)`, where `sine(n)` is sin(x + n * pi/2)."""

    def reduced(turns: Scalar, rest: Scalar) -> Scalar:
        square = rest * rest
        sine = _fma(rest * square, _fitted("sin", square), rest)
        cosine = _fma(square, _fitted("cos", square), 1)

        def turned(more: int) -> Scalar:
            value = where((turns & 1).equals(more), sine, cosine)
            return (value.bits ^ ((turns + more) >> 1 << 31)).reinterpret(x.type)

        return function(turned)

    huge, moderate = reduced(*_many_quarter_turns(x)), reduced(*_quarter_turns(x))
    return usually(abs(x) < _MODERATE_ANGLE, moderate, huge)


def sin(x: Scalar) -> Scalar:
    return where(x.equals(0), x, _of_angle(x, lambda sine: sine(0)))


def cos(x: Scalar) -> Scalar:
    return _of_angle(x, lambda sine: sine(1))


def tan(x: Scalar) -> Scalar:
    return where(x.equals(0), x, _of_angle(x, lambda sine: sine(0) / sine(1)))


def atan2(y: Scalar, x: Scalar) -> Scalar:
    a, b = abs(y), abs(x)
    is_steep = a > b
    slope = where(is_steep, b, a) / where(is_steep, a, b)
    slope = where(a.equals(b), where(a.equals(0), a, 1), slope)
    angle = _fma(slope * (slope * slope), _fitted("atan", slope * slope), slope)
    angle = where(is_steep, host.pi / 2 - angle, angle)
    return with_sign(where(x.bits < 0, host.pi - angle, angle), y)


def atan(x: Scalar) -> Scalar:
    return atan2(x, x.like(1))


def _small_asin(x: Scalar) -> tuple[Scalar, Scalar]:
    """Returns whether |x| > 1/2, and an angle: acos(|x|) / 2 if it is, and else asin(|x|)."""
    is_large = abs(x) > 0.5
    square = where(is_large, _fma(abs(x), -0.5, 0.5), x * x)
    root = where(is_large, sqrt(square), abs(x))
    return is_large, _fma(root * square, _fitted("asin", square), root)


def asin(x: Scalar) -> Scalar:
    is_large, angle = _small_asin(x)
    return with_sign(where(is_large, _fma(angle, -2, host.pi / 2), angle), x)


def acos(x: Scalar) -> Scalar:
    is_large, angle = _small_asin(x)
    far = where(x > 0, angle + angle, _fma(angle, -2, host.pi))
    return where(is_large, far, host.pi / 2 - with_sign(angle, x))


def hypot(x: Scalar, y: Scalar) -> Scalar:
    square = _fma(x, x, y * y)
    is_fine = ((square > 2.0**-100) & (square < INF)) | (x.equals(0) & y.equals(0))

    def wide(a: Scalar, b: Scalar) -> Scalar:
        return where(abs(a).equals(INF) | abs(b).equals(INF), INF, sqrt(_fma(a, a, b * b)))

    return _unless(is_fine, sqrt(square), wide, x, y)


def fmod(x: Scalar, y: Scalar) -> Scalar:
    """Computes the exact remainder by long division in f64. Most need only the last iteration."""
    f64 = ir.F64Type.get()
    dividend, divisor = abs(x).to(f64), abs(y).to(f64)

    def reduced(rest: Scalar, shift: int) -> Scalar:
        multiple = divisor * 2.0**shift
        rest = _fma(-(rest * (1 / divisor * 2.0**-shift)).call(math.floor), multiple, rest)
        rest = where(rest < 0, rest + multiple, rest)
        return where(rest >= multiple, rest - multiple, rest)

    rest = dividend
    for number in reversed(range(_DIVISION_ROUNDS)):
        rest = reduced(rest, number * _QUOTIENT_BITS)
    whole = where(abs(y).equals(INF), where(abs(x) < INF, x, NAN), rest.to(x.type))
    is_fine = (abs(x) < abs(y) * 2.0**_QUOTIENT_BITS) & (abs(y) < INF)
    return with_sign(usually(is_fine, reduced(dividend, 0).to(x.type), whole), x)
