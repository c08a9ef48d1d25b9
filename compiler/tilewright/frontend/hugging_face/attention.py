"""Lets a wrapper decide what each attention of an unchanged model sees."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

_POSITIONAL = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class Intercepted(TorchFunctionMode):
    """Inside, `attend` takes the place of PyTorch's attention, and gets its arguments by name."""

    def __init__(self, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        self._attend = attend

    def __torch_function__(
        self,
        func: Any,
        _types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is not scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        return self._attend(**dict(zip(_POSITIONAL, args, strict=False)), **kwargs or {})


def narrowed(mask: Tensor | None, visible: Tensor) -> Tensor:
    """A mask, of truth values or of biases, that also hides what is not visible."""
    if mask is None:
        return visible
    return mask & visible if mask.dtype == torch.bool else mask.where(visible, -torch.inf)
