"""PT2E's operators, with which torchao's quantizers mark a model that they have quantized.

Each is written as its definition. The stage quantize has a layer whose input and weight are both
dequantized multiply their integers.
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


@decomposes(f"{PREFIX}choose_qparams_symmetric")
def choose_qparams_symmetric(
    x: Tensor, low: int, high: int, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    scale = (widened(x).abs().amax() / ((high - low) / 2)).clamp(min=eps)
    return scale.double().view(1), torch.full([1], 128 if dtype == torch.uint8 else 0)


@decomposes(f"{PREFIX}choose_qparams_per_token")
def choose_qparams_per_token(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    largest = (x.float() if x.dtype == torch.float16 else x).abs().amax(-1, keepdim=True)
    scales = largest.clamp(min=1e-5) / torch.iinfo(dtype).max
    return scales, torch.zeros_like(scales)


@decomposes(f"{PREFIX}choose_qparams_per_token_asymmetric")
def choose_qparams_per_token_asymmetric(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Calls PyTorch's own definition, a composite operator that decomposes by itself."""
    return torch.ops.quantized_decomposed._choose_qparams_per_token_asymmetric_impl(x, dtype)


@decomposes(f"{PREFIX}quantize_per_token")
def quantize_per_token(
    x: Tensor, scales: Tensor, zeros: Tensor, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    return (x * (1.0 / scales) + zeros).round().clamp(low, high).to(dtype)


@decomposes(f"{PREFIX}dequantize_per_token")
def dequantize_per_token(x: Tensor, scales: Tensor, zeros: Tensor, *settings: Any) -> Tensor:
    *_range, out_dtype = settings
    return ((x - zeros) * scales).to(out_dtype)


@decomposes(f"{PREFIX}quantize_per_channel_group")
def quantize_per_channel_group(x: Tensor, scales: Tensor, zeros: Tensor, *settings: Any) -> Tensor:
    low, high, dtype, group = settings
    groups, scales, zeros = _groups(x, group), scales.reshape(-1, 1), zeros.reshape(-1, 1)
    return quantize_per_token(groups, scales, zeros, low, high, dtype).reshape(x.shape)


@decomposes(f"{PREFIX}dequantize_per_channel_group")
def dequantize_per_channel_group(
    x: Tensor, scales: Tensor, zeros: Tensor | None, *settings: Any
) -> Tensor:
    *_range, group, out_dtype = settings
    steps = _groups(x, group) if zeros is None else _groups(x, group) - zeros.reshape(-1, 1)
    return (steps * scales.reshape(-1, 1)).reshape(x.shape).to(out_dtype)


def _groups(x: Tensor, size: int) -> Tensor:
    """Makes a row of each group. A group that is longer than a channel is the whole channel."""
    return x.reshape(-1, min(size, x.shape[-1]))


def _single(number: Number) -> Number:
    """Makes a tensor of one element act as a Python number, which does not widen the result."""
    return number.float().view(()) if isinstance(number, Tensor) else number


def _along(values: Tensor, axis: int, x: Tensor) -> Tensor:
    return values.view([-1 if each == axis % x.dim() else 1 for each in range(x.dim())])
