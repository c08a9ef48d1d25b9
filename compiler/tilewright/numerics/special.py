"""The error and gamma functions of f64, from their series and continued fractions."""

import math as host

import mpmath

from tilewright.mlir import math
from tilewright.mlir.scalars import Scalar, repeat, where
from tilewright.numerics.elementary import (
    INF,
    NAN,
    exp,
    log,
    nearest,
    polynomial,
    power,
    sin,
    sqrt,
    tan,
    with_sign,
)

# The Bernoulli numbers B(2) to B(16), enough for the asymptotic series from `_SHIFT` upwards.
_BERNOULLI = [float(mpmath.bernoulli(2 * n)) for n in range(1, 9)]
_SHIFT = 10
# The series for erf serves below this, and the continued fraction for erfc above.
_ERF_SWITCH = 2.0
# The numerator and denominator of erf(x) / x, as polynomials in x * x. They are a minimax fit up to
# 3.92, beyond which erf is 1 in f32. The fit keeps rising, and is safely above 1 at the limit.
_ERF_ABOVE = (1.1283791, 0.19040696, 0.052748792, 0.0037656394, 0.00028488343, 2.0500863e-06)
_ERF_BELOW = (1.0, 0.5020765, 0.11410932, 0.014969261, 0.0011625413, 3.809174e-05)
_ERF_LIMIT = 5.0


def erf_of_f32(x: Scalar) -> Scalar:
    """Computes erf to within 4e-7, in a quarter of the instructions that MLIR's version takes."""
    x = _clamp(x, _ERF_LIMIT)
    square = x * x
    return _clamp(x * polynomial(square, _ERF_ABOVE) / polynomial(square, _ERF_BELOW), 1)


def _clamp(x: Scalar, limit: float) -> Scalar:
    """Clamps x to [-limit, limit], and preserves NaN."""
    x = where(x > limit, limit, x)
    return where(x < -limit, -limit, x)


def _erf_series(x: Scalar) -> Scalar:
    terms = [2**n / host.prod(range(1, 2 * n + 2, 2)) for n in range(32)]
    return x * polynomial(x * x, terms) * exp(-x * x) * (2 / host.sqrt(host.pi))


def _erfcx_fraction(x: Scalar) -> Scalar:
    """Evaluates erfcx's continued fraction, in a form that is right even if x * x overflows."""
    square, tail = x * x, x.like(0)
    for n in range(28, 0, -1):
        tail = n * (n - 0.5) / (square + (2 * n + 0.5) - tail)
    return 1 / ((x + (0.5 - tail) / x) * host.sqrt(host.pi))


def _erfc_fraction(x: Scalar) -> Scalar:
    return exp(-x * x) * _erfcx_fraction(x)


def erf(x: Scalar) -> Scalar:
    return where(abs(x) < _ERF_SWITCH, _erf_series(x), with_sign(1 - _erfc_fraction(abs(x)), x))


def erfc(x: Scalar) -> Scalar:
    tail = _erfc_fraction(abs(x))
    return where(abs(x) < _ERF_SWITCH, 1 - _erf_series(x), where(x < 0, 2 - tail, tail))


def erfcx(x: Scalar) -> Scalar:
    tail, growth = _erfcx_fraction(abs(x)), exp(x * x)
    far = where(x < 0, 2 * growth - tail, tail)
    return where(abs(x) < _ERF_SWITCH, growth * (1 - _erf_series(x)), far)


def ndtri(p: Scalar) -> Scalar:
    """Computes the inverse of the standard normal distribution function."""
    # In the tails 2p - 1 has lost the digits of p, so Newton's method solves for the logarithm.
    share = where(p < 0.5, p, 1 - p)
    depth = -log(2 * share)

    def refine(_round: Scalar, x: Scalar) -> list[Scalar]:
        scaled = _erfcx_fraction(x)
        return [x + (log(scaled) - x * x + depth) * scaled * (host.sqrt(host.pi) / 2)]

    tail = where(share.equals(0), INF, repeat(5, [sqrt(depth)], refine)[0])
    return where(share < 1e-3, with_sign(tail, p - 0.5), erfinv(2 * p - 1)) * host.sqrt(2)


def erfinv(y: Scalar) -> Scalar:
    """Computes the inverse of erf from Winitzki's estimate, refined by Halley's method."""
    a, shape = abs(y), 0.147
    spread = log((1 - a) * (1 + a))
    middle = 2 / (host.pi * shape) + spread * 0.5
    estimate = where(a < 0.1, a, sqrt(sqrt(middle * middle - spread / shape) - middle))

    def refine(_round: Scalar, x: Scalar) -> list[Scalar]:
        error = where(a < 0.5, erf(x) - a, 1 - a - erfc(x))
        step = error * exp(x * x) * (host.sqrt(host.pi) / 2)
        return [x - step / (1 + x * step)]

    return with_sign(where(a.equals(1), INF, repeat(3, [estimate], refine)[0]), y)


def lgamma(x: Scalar) -> Scalar:
    """Sums Stirling's series, after shifting a small argument up and reflecting a negative one."""
    z = where(x < 0, 1 - x, x)
    product = z
    for n in range(1, _SHIFT):
        product = product * (z + n)
    w = where(z < _SHIFT, z + _SHIFT, z)
    terms = [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)]
    result = (w - 0.5) * log(w) - w + host.log(host.tau) / 2 + polynomial(1 / (w * w), terms) / w
    result = result - log(where(z < _SHIFT, product, 1))
    sine = abs(sin((x - nearest(x)) * host.pi))  # pi / sine could overflow, so logs are subtracted
    result = where(x < 0, host.log(host.pi) - log(sine) - result, result)
    return where(abs(x).equals(INF), INF, where(x.equals(1) | x.equals(2), 0, result))


def digamma(x: Scalar) -> Scalar:
    z = where(x < 0, 1 - x, x)
    w = z + _SHIFT
    terms = [0, *(b / (2 * n) for n, b in enumerate(_BERNOULLI, 1))]
    result = log(w) - 0.5 / w - polynomial(1 / (w * w), terms) - 1 / z
    for n in range(1, _SHIFT):
        result = result - 1 / (z + n)
    reflected = result - host.pi / tan((x - nearest(x)) * host.pi)
    return where(x < 0, where(x.equals(nearest(x)), NAN, reflected), result)


def zeta(s: Scalar, q: Scalar) -> Scalar:
    """Computes Hurwitz's zeta by Euler-Maclaurin. Like PyTorch, it first shifts q above zero."""
    steps = where(q < 0, (-q).min(2.0**31).call(math.ceil), 0) + 2 * _SHIFT

    def add_term(n: Scalar, total: Scalar) -> list[Scalar]:
        return [total + power(q + n.to(q.type), -s)]

    is_pole = s.equals(1) | (q <= 0) & q.equals(nearest(q))
    (total,) = repeat(where(is_pole, 0, steps).to(q.bits.type).to_index(), [q.like(0)], add_term)
    w = q + steps
    last = power(w, -s)
    total, factor = total + power(w, 1 - s) / (s - 1) + last * 0.5, last * s / w
    for n, b in enumerate(_BERNOULLI, 1):
        total = total + factor * (b / host.factorial(2 * n))
        factor = factor * (s + (2 * n - 1)) * (s + 2 * n) / (w * w)
    return where(s < 1, NAN, where(is_pole, INF, total))


def _incomplete_gammas(a: Scalar, x: Scalar) -> tuple[Scalar, Scalar]:
    """Returns the regularized lower and upper incomplete gamma functions."""
    # A series serves for x < a + 1, and a continued fraction otherwise.
    is_plain = (a > 0) & (x > 0) & (a < INF) & (x < INF)
    # The terms fall like a Gaussian whose width is the root of a.
    count = where(is_plain, sqrt(a.min(2.0**40)) * 10 + 200, 0).call(math.floor)

    def add_term(done: Scalar, series: Scalar, tail: Scalar) -> list[Scalar]:
        n = count - done.to(a.type)
        return [1 + series * x / (a + n), n * (n - a) / (x + 2 * n + 1 - a - tail)]

    series, tail = repeat(count.to(a.bits.type).to_index(), [a.like(1), a.like(0)], add_term)
    factor, is_left = exp(a * log(x) - x - lgamma(a)), x < a + 1
    near = where(is_left, factor * series / a, factor / (x + 1 - a - tail))
    near = where(is_plain, near, 0)
    is_left = where(is_plain, is_left, x < a)
    is_undefined = ~((a >= 0) & (x >= 0)) | ~is_plain & a.equals(x)
    lower, upper = where(is_left, near, 1 - near), where(is_left, 1 - near, near)
    return where(is_undefined, NAN, lower), where(is_undefined, NAN, upper)


def igamma(a: Scalar, x: Scalar) -> Scalar:
    return _incomplete_gammas(a, x)[0]


def igammac(a: Scalar, x: Scalar) -> Scalar:
    return _incomplete_gammas(a, x)[1]
