"""Corrects the rules by which PyTorch finds the shapes of results while it traces.

A wrong rule leaves a guard or an assertion in the graph that refuses a valid call.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses import fake_impls
from torch.fx.experimental.symbolic_shapes import statically_known_true

_MASKED_SELECT = torch.ops.aten.masked_select.default
_SELECTED = fake_impls.op_implementations_dict[_MASKED_SELECT]
_HAS_OVERLAP = torch._debug_has_internal_overlap


@contextlib.contextmanager
def corrected() -> Iterator[None]:
    rules = fake_impls.op_implementations_dict
    with (
        mock.patch.dict(rules, {_MASKED_SELECT: _selected_after_broadcast}),
        mock.patch.object(torch, "_debug_has_internal_overlap", _has_overlap),
    ):
        yield


def _selected_after_broadcast(mode: Any, operator: Any, x: Tensor, mask: Tensor) -> Tensor:
    """Bounds `masked_select` by the broadcast shape. PyTorch's rule uses the shape of x alone."""
    with mode:
        stretched = x.new_empty(torch._refs._broadcast_shapes(x.shape, mask.shape))
    return _SELECTED(mode, operator, stretched, mask)


def _has_overlap(x: Tensor) -> int:
    """Replaces PyTorch's overlap test for written tensors: 1 if an axis is expanded, else 0.

    The original guards on the tensor being dense, so `buffer[:, :n] = y` excludes the full width.
    """
    if all(isinstance(each, int) for each in (*x.shape, *x.stride())):
        return _HAS_OVERLAP(x)
    axes = zip(x.shape, x.stride(), strict=True)
    return int(any(statically_known_true((size > 1) & (stride == 0)) for size, stride in axes))
