"""Evaluates the steps of a decomposition that depend on weights alone, such as batch norm's."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tilewright.frontend.recording import primitives
from tilewright.frontend.recording.traced import CURRENT, Traced


def evaluated(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """A weight for the result of a view or a pointwise operator, if it is no larger than one input."""
    if (not func.is_view and torch.Tag.pointwise not in func.tags) or func._schema.is_mutable:
        return None
    leaves = tree_leaves((args, kwargs))
    inputs = [each for each in leaves if isinstance(each, Traced)]
    # Reading the value first brings a view up to date with writes to its base.
    if not inputs or any(each.value is None or each.constant is None for each in inputs):
        return None
    if any(isinstance(each, torch.SymInt | torch.SymFloat | torch.SymBool) for each in leaves):
        return None
    largest = max((each.constant for each in inputs), key=Tensor.numel)
    if largest.numel() <= 1 or not largest.is_floating_point():
        return None
    with torch.utils._python_dispatch._disable_current_modes():
        if (
            torch.broadcast_shapes(*(each.constant.shape for each in inputs)).numel()
            > largest.numel()
        ):
            return None
        args, kwargs = tree_map_only(Traced, lambda each: each.constant, (args, kwargs))
        result = func(*args, **kwargs)
    if (
        not isinstance(result, Tensor)
        or result.dtype != largest.dtype
        or result.numel() > largest.numel()
    ):
        return None
    return primitives.constant(result, CURRENT.get().name_of(largest))
