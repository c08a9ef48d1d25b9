"""Bessel functions of orders 0 and 1 in f64, by power series or Hankel's asymptotic expansion."""

import math as host
from functools import partial

import mpmath

from tilewright.mlir.scalars import Scalar, where
from tilewright.numerics.elementary import INF, cos, exp, log, polynomial, sin, sqrt

# The asymptotic series take over here: sooner for J and Y, whose power series lose digits.
_FAR_I, _FAR_J = 20, 13
_NEAR_TERMS, _FAR_TERMS = range(40), range(24)


def _series(order: int, x: Scalar, sign: int, with_digammas: bool = False) -> Scalar:
    def coefficient(k: int) -> float:
        factor = float(mpmath.psi(0, k + 1) + mpmath.psi(0, k + order + 1)) if with_digammas else 1
        return factor * sign**k / (host.factorial(k) * host.factorial(k + order))

    total = polynomial(x * x * 0.25, list(map(coefficient, _NEAR_TERMS)))
    return total * x * 0.5 if order else total


def _hankel(order: int, k: int) -> float:
    product = host.prod(4 * order**2 - odd**2 for odd in range(1, 2 * k, 2))
    return product / (host.factorial(k) * 8**k)


def _with_parity(order: int, value: Scalar, x: Scalar) -> Scalar:
    return where(x < 0, -value, value) if order else value


def _modified(order: int, is_scaled: bool, x: Scalar) -> Scalar:
    a = abs(x)
    near = _series(order, a, 1)
    far = polynomial(-1 / a, [_hankel(order, k) for k in _FAR_TERMS]) / sqrt(a * host.tau)
    near, far = (near * exp(-a), far) if is_scaled else (near, far * exp(a))
    return _with_parity(order, where(a < _FAR_I, near, far), x)


def _wave(order: int, x: Scalar, phase: float) -> Scalar:
    """Evaluates the asymptotic expansion of J for a phase of 0, or of Y for a phase of pi/2."""
    terms = [_hankel(order, k) for k in _FAR_TERMS]
    even, odd = (polynomial(-1 / (x * x), terms[first::2]) for first in (0, 1))
    angle = x - (phase + host.pi * (2 * order + 1) / 4)
    return (even * cos(angle) - odd / x * sin(angle)) / sqrt(x * (host.pi / 2))


def _first_kind(order: int, x: Scalar) -> Scalar:
    a = abs(x)
    return _with_parity(order, where(a < _FAR_J, _series(order, a, -1), _wave(order, a, 0)), x)


def _second_kind(order: int, x: Scalar) -> Scalar:
    near = 2 * log(x * 0.5) * _series(order, x, -1) - _series(order, x, -1, with_digammas=True)
    near = (near - 2 / x if order else near) / host.pi
    return where(x.equals(0), -INF, where(x < _FAR_J, near, _wave(order, x, host.pi / 2)))


FUNCTIONS = {
    name: function
    for order in (0, 1)
    for name, function in {
        f"bessel_i{order}": partial(_modified, order, False),
        f"bessel_i{order}e": partial(_modified, order, True),
        f"bessel_j{order}": partial(_first_kind, order),
        f"bessel_y{order}": partial(_second_kind, order),
    }.items()
}
