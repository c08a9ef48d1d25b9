"""The pointwise functions of complex numbers that mix their real and imaginary parts."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tilewright.frontend.recording.traced import join, split

_LARGE_EXPONENT = 60
"""A threshold below 88.7, where exp overflows in f32, at which sinh and cosh grow as exp does."""
_LARGE_LENGTH = 1e30
"""A threshold below the largest f32, yet so far from 1 that adding log(4) cancels no digits."""


def _multiply(z: Tensor, w: Tensor) -> Tensor:
    (a, b), (c, d) = split(z), split(w)
    return join(a * c - b * d, a * d + b * c)


def _divide(z: Tensor, w: Tensor) -> Tensor:
    """Divides by Smith's method, which squares nothing and so does not overflow."""
    (a, b), (c, d) = split(z), split(w)
    is_flat, is_zero = c.abs() >= d.abs(), (c == 0) & (d == 0)
    large, small = c.where(is_flat, d), d.where(is_flat, c)
    ratio = (small / large).masked_fill(is_zero, 0)
    scale = (large + small * ratio).where(~is_zero, 0)
    real = torch.where(is_flat, a + b * ratio, a * ratio + b)
    imaginary = torch.where(is_flat, b - a * ratio, b * ratio - a)
    return join(real / scale, imaginary / scale)


def _scaled(factor: Tensor, x: Tensor) -> Tensor:
    """Returns `factor * x`, in which a zero `x` stays zero even if the factor has overflowed."""
    return torch.where(x == 0, x, factor * x)


def _reduce_exponent(a: Tensor, growth: Tensor) -> tuple[Tensor, Tensor]:
    """Moves `a` towards zero where `growth` is large, and returns the factor that makes up for it.

    The function of `a` grows as exp(growth). Its product with a sine or a cosine can be finite
    although it overflows itself, so the caller applies the factor last.
    """
    is_large = growth > _LARGE_EXPONENT
    reduced = torch.where(is_large, (growth - 2).copysign(a), a)
    return reduced, torch.ones_like(a).masked_fill(is_large, math.exp(2))


def _quarter_if_large(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the parts, divided by 4 where their `hypot` could overflow, and a mask of where."""
    a, b = split(z)
    is_large = a.abs() + b.abs() > _LARGE_LENGTH
    return torch.where(is_large, a * 0.25, a), torch.where(is_large, b * 0.25, b), is_large


def _without_lost_angle(angle: Tensor, at_limit: Tensor) -> Tensor:
    """Replaces an infinite or NaN angle by zero where the result no longer depends on it."""
    return angle.masked_fill(at_limit & ~angle.isfinite(), 0)


def _exp(z: Tensor) -> Tensor:
    a, factor = _reduce_exponent(z.real, z.real)
    b = _without_lost_angle(z.imag, a == -math.inf)
    return join(a.exp() * b.cos() * factor, _scaled(a.exp(), b.sin()) * factor)


def _expm1(z: Tensor) -> Tensor:
    a, b = split(z)
    return join(a.expm1() * b.cos() - 2 * (b / 2).sin().square(), _scaled(a.exp(), b.sin()))


def _log(z: Tensor, base: float = math.e) -> Tensor:
    a, b, is_large = _quarter_if_large(z)
    real = a.hypot(b).log()
    real = torch.where(is_large, real + math.log(4), real)
    return join(real / math.log(base), z.angle() / math.log(base))


def _log1p(z: Tensor) -> Tensor:
    a, b = split(z)
    near, far = (a * (a + 2) + b * b).log1p() / 2, _log(join(a + 1, b))
    return join(near.where(a.hypot(b) < 0.5, far.real), far.imag)


def _sqrt(z: Tensor) -> Tensor:
    (a, b), (x, y, is_quartered) = split(z), _quarter_if_large(z)
    root = (x.hypot(y) / 2 + x.abs() / 2).sqrt()
    large = torch.where(is_quartered, 2 * root, root)
    small = (b.abs() / (2 * large)).masked_fill(large == 0, 0).masked_fill(b.isinf(), math.inf)
    return join(large.where(a >= 0, small), small.where(a >= 0, large).copysign(b))


def _power(z: Tensor, w: Tensor) -> Tensor:
    """Computes in double precision, since the exponent multiplies the error of the angle."""
    length, angle = split(z.to(torch.complex128).log())
    logarithm = join(length, _without_lost_angle(angle, length.isinf()))
    return (w.to(torch.complex128) * logarithm).exp().to(z.dtype)


def _sinh(z: Tensor) -> Tensor:
    (a, factor), b = _reduce_exponent(z.real, z.real.abs()), z.imag
    return join(a.sinh() * b.cos() * factor, _scaled(a.cosh(), b.sin()) * factor)


def _cosh(z: Tensor) -> Tensor:
    (a, factor), b = _reduce_exponent(z.real, z.real.abs()), z.imag
    return join(a.cosh() * b.cos() * factor, (a.sinh() * b.sin() * factor).masked_fill(b == 0, 0))


def _tanh(z: Tensor) -> Tensor:
    """Computes tanh by Kahan's formula, in which nothing overflows."""
    a, b = split(z)
    t, u = a.tanh(), _without_lost_angle(b, a.isinf()).tan()
    divisor = 1 + (t * u).square()
    return join(t * (1 + u * u) / divisor, u / a.cosh().square() / divisor)


def _turned(z: Tensor, quarters: int) -> Tensor:
    """Multiplies by i if `quarters` is positive, and otherwise by -i."""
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
"""The complex version of each pointwise primitive, by name. All operands have one complex type."""
