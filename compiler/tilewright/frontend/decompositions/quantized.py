"""PT2E's operators, with which torchao's quantizers mark a model that they have quantized.

Each is written as its definition. `fold-dequantization` finds the integers again.
"""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from tilewright.frontend.decompositions.registry import decomposes, widened

PREFIX = "quantized_decomposed::"

Number: TypeAlias = Tensor | float


@decomposes(f"{PREFIX}quantize_per_tensor")
def quantize_per_tensor(
    x: Tensor, scale: Number, zero: Number, low: Number, high: Number, dtype: torch.dtype
) -> Tensor:
    steps = torch.round(widened(x) * _single(1.0 / scale)) + _single(zero)
    return steps.clamp(_single(low), _single(high)).to(dtype)


@decomposes(f"{PREFIX}dequantize_per_tensor")
def dequantize_per_tensor(
    x: Tensor, scale: Number, zero: Number, *_range: Any, out_dtype: torch.dtype | None = None
) -> Tensor:
    return (x.to(out_dtype or torch.float32) - _single(zero)) * _single(scale)


@decomposes(f"{PREFIX}quantize_per_channel")
def quantize_per_channel(
    x: Tensor, scales: Tensor, zeros: Tensor, axis: int, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    steps = torch.round(widened(x) * _along(1.0 / scales, axis, x)) + _along(zeros, axis, x)
    return steps.clamp(low, high).to(dtype)


@decomposes(f"{PREFIX}dequantize_per_channel")
def dequantize_per_channel(
    x: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    axis: int,
    *_range: Any,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    steps = x if zeros is None else x - _along(zeros, axis, x)
    return (steps * _along(scales, axis, x)).to(out_dtype or torch.float32)


@decomposes(f"{PREFIX}choose_qparams")
def choose_qparams(
    x: Tensor, low: int, high: int, eps: float, _dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    least, most = widened(x).amin().clamp(max=0), widened(x).amax().clamp(min=0)
    scale = ((most - least) / (high - low)).clamp(min=eps)
    zero = (low - torch.round(least / scale)).clamp(low, high)
    return scale.double().view(1), zero.long().view(1)


def _single(number: Number) -> Number:
    """A tensor of one element acts as a Python number does: it does not widen the result."""
    return number.float().view(()) if isinstance(number, Tensor) else number


def _along(values: Tensor, axis: int, x: Tensor) -> Tensor:
    return values.view([-1 if each == axis % x.dim() else 1 for each in range(x.dim())])
