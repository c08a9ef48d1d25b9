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
    """PyTorch bounds the count by the elements of x, although the mask may stretch x."""
    with mode:
        stretched = x.new_empty(torch._refs._broadcast_shapes(x.shape, mask.shape))
    return _SELECTED(mode, operator, stretched, mask)


def _has_overlap(x: Tensor) -> int:
    """Gives 1 if a tensor that is written has a stretched axis, without a guard on its layout.

    PyTorch first asks whether it is dense, so `buffer[:, :n] = y` would rule out the full width.
    """
    if all(isinstance(each, int) for each in (*x.shape, *x.stride())):
        return _HAS_OVERLAP(x)
    axes = zip(x.shape, x.stride(), strict=True)
    return int(any(statically_known_true((size > 1) & (stride == 0)) for size, stride in axes))
