"""Carries the scales of a weight that PT2E dequantizes through constant folding, to the table."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_DEQUANTIZING = ("dequantize_per_tensor", "dequantize_per_channel")
_MOVING = ("clone", "_unsafe_view")


def scales_of(values: object) -> Tensor | None:
    """Returns each element's scale, if the tensor is a dequantized weight or a view of one."""
    return getattr(values, "model_scales", None)


def rearranged(move: Callable[[Tensor], Any], values: Tensor) -> Any:
    """Applies a function that only moves elements to a weight, and to its scales as well."""
    result, scales = move(values), scales_of(values)
    if scales is not None and isinstance(result, Tensor):
        result.model_scales = move(torch.empty_like(values).copy_(scales))
    return result


def evaluate(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls an operator on weights. The result remembers any scales that it was dequantized by."""
    name = func.overloadpacket.__name__
    if func.is_view or name in _MOVING:
        return rearranged(lambda values: func(values, *args[1:], **kwargs), args[0])
    result = func(*args, **kwargs)
    if name in _DEQUANTIZING:
        scales, shape = torch.as_tensor(args[1], dtype=torch.float32), [1] * result.dim()
        if scales.numel() > 1:
            shape[args[3]] = -1
        result.model_scales = scales.view(shape).expand(result.shape)
    return result
