"""The hook by which a wrapper decides what each attention of an unchanged model sees."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

Attention = Callable[..., tuple[Tensor, Any]]
"""An attention function of transformers. It takes the module, the queries, keys, values and mask,
and returns the result, by batch, query, head and feature, and the weights or None."""


def intercepted(attend: Attention) -> AbstractContextManager[Any]:
    """Inside, a model calls `attend` for attention, with its own function as the first argument."""
    find = ALL_ATTENTION_FUNCTIONS.get_interface

    def found(*names: Any) -> Attention:
        own = find(*names)
        return partial(attend, _sdpa if own is ALL_ATTENTION_FUNCTIONS["sdpa"] else own)

    return mock.patch.object(ALL_ATTENTION_FUNCTIONS, "get_interface", found)


def narrowed(mask: Tensor | None, visible: Tensor) -> Tensor:
    """Returns a mask, of truth values or of biases, that also hides what is not visible."""
    if mask is None:
        return visible
    return mask & visible if mask.dtype == torch.bool else mask.where(visible, -torch.inf)


def _sdpa(
    _module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Replaces the library's function, which cannot reshape an empty result. It is never causal."""
    if position_bias is not None and mask is not None:
        mask = narrowed(position_bias, mask) if mask.dtype == torch.bool else position_bias + mask
    mask = position_bias if mask is None else mask
    rows = scaled_dot_product_attention(query, key, value, mask, scale=scaling, enable_gqa=True)
    return rows.transpose(1, 2), None
