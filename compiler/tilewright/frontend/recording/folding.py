"""Evaluates the steps of a decomposition that depend on weights alone, such as batch norm's."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tilewright.frontend.recording import model_scales
from tilewright.frontend.recording.traced import Traced


def evaluated(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Folds a view or pointwise operator on weights, unless they would grow. Else returns None."""
    if func._schema.is_mutable or not (func.is_view or torch.Tag.pointwise in func.tags):
        return None
    leaves = tree_leaves((args, kwargs))
    traced = [each for each in leaves if isinstance(each, Traced)]
    is_symbolic = any(isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool) for x in leaves)
    if not traced or not all(each.is_constant for each in traced) or is_symbolic:
        return None
    inputs = [each.read_constant() for each in traced]
    largest = max(inputs, key=lambda each: each.nbytes)
    # Whatever eager PyTorch refuses, such as a division by zero, is left to fail in the call.
    with torch.utils._python_dispatch._disable_current_modes(), suppress(RuntimeError):
        count = torch.broadcast_shapes(*(each.shape for each in inputs)).numel()
        if 1 < count <= largest.numel():
            args, kwargs = tree_map_only(Traced, lambda each: each.constant, (args, kwargs))
            result = model_scales.evaluate(func, args, kwargs)
            if isinstance(result, Tensor) and result.nbytes <= largest.nbytes:
                return result
    return None
