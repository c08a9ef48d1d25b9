"""Pointwise operators, conversions, new tensors, and numbers that are read from tensors."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.frontend.decompositions.registry import (
    OURS,
    aten,
    decomposes,
    is_integral,
    prims,
    widened,
)
from tilewright.frontend.recording import primitives
from tilewright.frontend.recording.traced import CURRENT
from tilewright.numerics.pointwise import POINTWISE

# Each multiplication adds half a unit in the last place to the error of a power.
_LARGEST_EXPONENT = 16
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

for _name in POINTWISE:
    if hasattr(prims, _name):
        _dtype = torch.bool if _name in (*_COMPARISONS, "isfinite", "signbit") else None
        OURS[getattr(prims, _name)] = partial(primitives.pointwise, _name, dtype=_dtype)


def _promoted(a: Any, b: Any) -> list[Any]:
    """Promotes both operands to their common type, and broadcasts them to their common shape."""
    dtype = torch._prims_common.elementwise_dtypes(
        a, b, type_promotion_kind=torch._prims_common.ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    )[1]
    operands = [each.to(dtype) if isinstance(each, Tensor) else each for each in (a, b)]
    return list(torch._refs._maybe_broadcast(*operands))


def _compare(name: str, a: Any, b: Any) -> Tensor:
    """Compares in the promoted type. PyTorch's reference uses f32, where `half(0.1) != 0.1`."""
    return primitives.pointwise(name, *_promoted(a, b), dtype=torch.bool)


def _divide(name: str, a: Any, b: Any) -> Tensor:
    result = primitives.pointwise(name, a, b)
    if is_integral(result.dtype) and not (isinstance(b, int) and b):
        divisor = b if isinstance(b, Tensor) else torch.full_like(result, b)
        primitives.check(divisor.expand(result.shape) != 0, "integer division by zero")
    return result


def _divide_promoted(name: str, a: Any, b: Any) -> Tensor:
    """Divides in the promoted type. Eager PyTorch first rounds a number to the tensor's type."""
    return _divide(name, *_promoted(a, b))


OURS.update({getattr(aten, name): partial(_compare, name) for name in _COMPARISONS})
OURS.update({getattr(prims, name): partial(_divide, name) for name in ("div", "fmod", "remainder")})
for _name in ("floor_divide", "fmod", "remainder"):
    OURS[getattr(aten, _name)] = partial(_divide_promoted, _name)
OURS[aten.__lshift__], OURS[aten.__rshift__] = aten.bitwise_left_shift, aten.bitwise_right_shift


@decomposes(prims.pow)
def power(x: Any, exponent: Any) -> Tensor:
    """Computes a power, by multiplication if the exponent is a small constant multiple of 1/2."""
    is_short = isinstance(exponent, int | float) and 0 < abs(exponent) <= _LARGEST_EXPONENT
    if not is_short or 2 * exponent % 1 or not x.is_floating_point():
        return primitives.pointwise("pow", x, exponent)
    base, count = widened(x), abs(exponent)
    if count % 1:
        # `pow` treats -0 and -inf as positive. Exponents of +-0.5 are eager `sqrt`, which does not.
        base = base if count < 1 else (base + 0.0).masked_fill(base == -math.inf, math.inf)
        base, count = base.sqrt(), 2 * count
    if exponent < 0 and count > 2:  # so that no step overflows unless the result does
        base = base.reciprocal()
    result = base
    for bit in f"{int(count):b}"[1:]:
        result = result * result * base if bit == "1" else result * result
    return (result.reciprocal() if exponent < 0 and count <= 2 else result).to(x.dtype)


@decomposes(aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return torch.true_divide(a, b)
    if rounding_mode == "floor":
        return _divide_promoted("floor_divide", a, b)
    return _divide_promoted("div", a, b).trunc()


@decomposes(aten.relu)
def relu(x: Tensor) -> Tensor:
    # PyTorch's reference decomposition would turn -0.0 into 0.0.
    return x.masked_fill(x < 0, 0)


@decomposes(aten.clamp.default)
def clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    # With constant bounds, a compare and select preserves NaN and becomes one instruction.
    bounds = [each for each in (low, high) if each is not None]
    are_plain = all(isinstance(each, int | float) and not math.isnan(each) for each in bounds)
    if not bounds or not are_plain or x.dtype not in (torch.float32, torch.float64):
        return torch._refs.clamp(x, low, high)
    x = x if low is None else x.masked_fill(x < low, low)
    return x if high is None else x.masked_fill(x > high, high)


@decomposes(aten.copysign)
def copysign(x: Tensor, sign: Any) -> Tensor:
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    return torch._refs.copysign(x, sign if isinstance(sign, Tensor) else x.new_full([], sign))


@decomposes(aten.angle)
def angle(x: Tensor) -> Tensor:
    if x.is_complex():
        return x.imag.atan2(x.real)
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    return torch.where(x.isnan(), x, torch.zeros_like(x).masked_fill(x < 0, torch.pi))


@decomposes(aten.ldexp)
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    dtype = torch.result_type(x, exponent)
    dtype = torch.get_default_dtype() if is_integral(dtype) else dtype
    wide = torch.promote_types(dtype, torch.float64)
    return (x.to(wide) * torch.exp2(exponent.to(wide))).to(dtype)


@decomposes(prims.frexp)
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    exponent = primitives.pointwise("frexp_exponent", x, dtype=torch.int32)
    return primitives.pointwise("frexp_fraction", x), exponent


@decomposes(aten.round.decimals)
def round_decimals(x: Tensor, *, decimals: int) -> Tensor:
    scale, wide = 10.0 ** abs(decimals), widened(x)
    rounded = (wide * scale).round() / scale if decimals >= 0 else (wide / scale).round() * scale
    return rounded.to(x.dtype)


@decomposes(aten.polygamma)
def polygamma(order: int, x: Tensor) -> Tensor:
    if order == 0:
        return x.digamma()
    dtype = x.dtype if x.is_floating_point() else torch.get_default_dtype()
    factor = torch.lgamma(x.new_full([], order + 1, dtype=torch.float64)).exp()
    return ((-1) ** (order + 1) * factor * torch.special.zeta(order + 1, x.double())).to(dtype)


def _bessel(name: str, x: Tensor) -> Tensor:
    return primitives.pointwise(name, x.to(torch.result_type(x, 1.0)))


for _name in ("bessel_y0", "bessel_y1"):
    OURS[getattr(aten, f"special_{_name}").default] = partial(_bessel, _name)
for _name in ("bessel_i0", "bessel_i1"):
    OURS[getattr(aten, f"special_modified_{_name}").default] = partial(_bessel, _name)


@decomposes(prims.spherical_bessel_j0)
def spherical_bessel_j0(x: Tensor) -> Tensor:
    return (x.sin() / x).masked_fill(x == 0, 1).masked_fill(x.isinf(), 0)


decomposes(prims.convert_element_type)(primitives.convert)


@decomposes(aten._to_copy, aten.to.dtype_layout)
def to(x: Tensor, *, dtype: Any = None, device: Any = None, layout: Any = None, **_: Any) -> Tensor:
    if (device is not None and device.type != "cpu") or layout not in (None, torch.strided):
        raise NotImplementedError(
            f"only dense tensors on the CPU exist here, not {device or layout}"
        )
    return primitives.convert(x, dtype or x.dtype)


@decomposes(aten.view.dtype)
def view_as_type(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.itemsize != x.dtype.itemsize:
        raise NotImplementedError("the two types differ in width")
    if torch.bool in (dtype, x.dtype):
        return x.to(dtype)
    return primitives.reinterpret(x, dtype)


@decomposes(aten.copy.default)
def copy(target: Tensor, source: Any, _non_blocking: bool = False) -> Tensor:
    if not isinstance(source, Tensor):
        return fill(target, source)
    return source.to(target.dtype).expand(target.shape)


@decomposes(aten.fill, prims.fill)
def fill(x: Tensor, value: Any) -> Tensor:
    return copy(x, value) if isinstance(value, Tensor) else full(x.shape, value, dtype=x.dtype)


@decomposes(aten.full.default)
def full(shape: Any, value: Any, *, dtype: Any = None, **_: Any) -> Tensor:
    default = torch._prims_common.type_to_dtype(torch._prims_common.number_type(value))
    return primitives.full(shape, value, dtype or default)


@decomposes(aten.scalar_tensor, prims.scalar_tensor)
def scalar_tensor(value: Any, *, dtype: Any = None, **_: Any) -> Tensor:
    return primitives.full([], value, dtype or torch.get_default_dtype())


@decomposes(
    *(aten.empty.memory_format, aten.empty_strided, aten.empty_permuted),
    *(prims.empty_strided, prims.empty_permuted, aten._efficientzerotensor),
)
def empty(shape: Any, _order: Any = None, *, dtype: Any = None, **_: Any) -> Tensor:
    return primitives.full(shape, 0, dtype or torch.get_default_dtype())


@decomposes(aten.empty_like, aten.full_like)
def full_like(x: Tensor, value: Any = 0, *, dtype: Any = None, **_: Any) -> Tensor:
    return primitives.full(x.shape, value, dtype or x.dtype)


@decomposes(prims.iota)
def iota(length: Any, *, start: Any, step: Any, dtype: torch.dtype, **_: Any) -> Tensor:
    return (primitives.iota(length) * step + start).to(dtype)


def _spacing_type(*ends: Any) -> torch.dtype:
    is_complex = any(x.is_complex() if torch.is_tensor(x) else type(x) is complex for x in ends)
    return torch.get_default_dtype().to_complex() if is_complex else torch.get_default_dtype()


@decomposes(aten.linspace)
def linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, **_: Any) -> Tensor:
    # For an integer result, eager PyTorch truncates the ends and then spaces the values in f64.
    dtype = dtype or _spacing_type(start, end)
    if not is_integral(dtype):
        return torch._refs.linspace(start, end, steps, dtype=dtype, device="cpu")
    start, end = (x.to(dtype).double() if isinstance(x, Tensor) else int(x) for x in (start, end))
    return torch._refs.linspace(start, end, steps, dtype=torch.float64, device="cpu").to(dtype)


@decomposes(aten._local_scalar_dense, aten.item, prims.item)
def item(x: Any) -> Any:
    if x.is_constant:
        with torch.utils._python_dispatch._disable_current_modes():
            return x.read_constant().item()
    if x.is_complex():
        raise NotImplementedError("it takes no complex numbers")
    wide = x.double() if x.is_floating_point() else x.long()
    number = CURRENT.get().symbols.unknown(primitives.read_scalar(wide))
    return number == 1 if x.dtype == torch.bool else number


@decomposes(aten._assert_async.msg)
def assert_tensor(holds: Tensor, message: str) -> None:
    primitives.check(holds != 0, message)


@decomposes(aten._assert_scalar)
def assert_scalar(holds: Any, message: str) -> None:
    torch._check(holds, lambda: message)


@decomposes(
    aten._assert_tensor_metadata, aten.sym_constrain_range_for_size, aten.sym_constrain_range
)
def already_checked(*_args: Any, **_kwargs: Any) -> None:
    """Does nothing, since export has checked the types and asserts each range separately."""
