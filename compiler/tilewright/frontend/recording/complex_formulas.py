"""The pointwise functions of complex numbers that mix their real and imaginary parts."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tilewright.frontend.recording.traced import join, split


def _multiply(z: Tensor, w: Tensor) -> Tensor:
    (a, b), (c, d) = split(z), split(w)
    return join(a * c - b * d, a * d + b * c)


def _divide(z: Tensor, w: Tensor) -> Tensor:
    """Smith's method, which squares nothing and so does not overflow."""
    (a, b), (c, d) = split(z), split(w)
    is_flat, is_zero = c.abs() >= d.abs(), (c == 0) & (d == 0)
    large, small = c.where(is_flat, d), d.where(is_flat, c)
    ratio = (small / large).masked_fill(is_zero, 0)
    scale = (large + small * ratio).where(~is_zero, 0)
    real = torch.where(is_flat, a + b * ratio, a * ratio + b)
    imaginary = torch.where(is_flat, b - a * ratio, b * ratio - a)
    return join(real / scale, imaginary / scale)


def _scaled(factor: Tensor, x: Tensor) -> Tensor:
    """A zero stays one, although the factor has overflowed."""
    return torch.where(x == 0, x, factor * x)


def _exp(z: Tensor) -> Tensor:
    a, b = split(z)
    return join(a.exp() * b.cos(), _scaled(a.exp(), b.sin()))


def _expm1(z: Tensor) -> Tensor:
    a, b = split(z)
    return join(a.expm1() * b.cos() - 2 * (b / 2).sin().square(), _scaled(a.exp(), b.sin()))


def _log(z: Tensor, base: float = math.e) -> Tensor:
    a, b = split(z)
    return join(a.hypot(b).log() / math.log(base), b.atan2(a) / math.log(base))


def _log1p(z: Tensor) -> Tensor:
    a, b = split(z)
    near, far = (a * (a + 2) + b * b).log1p() / 2, (a + 1).hypot(b).log()
    return join(near.where(a.hypot(b) < 0.5, far), b.atan2(a + 1))


def _sqrt(z: Tensor) -> Tensor:
    a, b = split(z)
    large = (a.hypot(b) / 2 + a.abs() / 2).sqrt()
    small = (b.abs() / (2 * large)).masked_fill(large == 0, 0)
    return join(large.where(a >= 0, small), small.where(a >= 0, large).copysign(b))


def _power(z: Tensor, w: Tensor) -> Tensor:
    """In double precision, since the exponent multiplies the error of the angle."""
    power = (w.to(torch.complex128) * z.to(torch.complex128).log()).exp().to(z.dtype)
    return torch.where((z == 0) & (w.real > 0), 0, power).masked_fill(w == 0, 1)


def _sinh(z: Tensor) -> Tensor:
    a, b = split(z)
    return join(a.sinh() * b.cos(), _scaled(a.cosh(), b.sin()))


def _cosh(z: Tensor) -> Tensor:
    a, b = split(z)
    return join(a.cosh() * b.cos(), (a.sinh() * b.sin()).masked_fill(b == 0, 0))


def _tanh(z: Tensor) -> Tensor:
    """Kahan's form, in which nothing overflows."""
    a, b = split(z)
    t, u = a.tanh(), b.tan()
    divisor = 1 + (t * u).square()
    return join(t * (1 + u * u) / divisor, u / a.cosh().square() / divisor)


def _turned(z: Tensor, quarters: int) -> Tensor:
    """Times i or -i."""
    a, b = split(z)
    return join(-b, a) if quarters > 0 else join(b, -a)


def _equals(z: Tensor, w: Tensor) -> Tensor:
    (a, b), (c, d) = split(z), split(w)
    return (a == c) & (b == d)


FORMULAS: dict[str, Callable[..., Tensor]] = {
    "mul": _multiply,
    "div": _divide,
    "reciprocal": lambda z: _divide(z.new_ones([]), z),
    "pow": _power,
    "abs": lambda z: torch.hypot(*split(z)),
    "eq": _equals,
    "ne": lambda z, w: ~_equals(z, w),
    "isfinite": lambda z: z.real.isfinite() & z.imag.isfinite(),
    "sqrt": _sqrt,
    "rsqrt": lambda z: _sqrt(z).reciprocal(),
    "exp": _exp,
    "exp2": lambda z: _exp(join(*(each * math.log(2) for each in split(z)))),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda z: _log(z, 2),
    "log10": lambda z: _log(z, 10),
    "log1p": _log1p,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": lambda z: _turned(_sinh(_turned(z, 1)), -1),
    "cos": lambda z: _cosh(_turned(z, 1)),
    "tan": lambda z: _turned(_tanh(_turned(z, 1)), -1),
}
"""By the names of the real functions. Their operands are complex, and of one type."""
