"""Makes a program's results the tensors that the code after the graph expects."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from tilewright.dynamo.resizing import make_resizable
from tilewright_runtime.calls import gradients


class Results:
    """Gives results the devices, memory layouts and `requires_grad` that eager PyTorch would."""

    def __init__(self, examples: Sequence[Any]) -> None:
        """Takes Dynamo's fake values of the results."""
        tensors = {at: each for at, each in enumerate(examples) if torch.is_tensor(each)}
        self._layouts = [(at, each.device, _axis_order(each)) for at, each in tensors.items()]
        self._differentiable = [at for at, each in tensors.items() if each.requires_grad]

    def adapt(self, results: list[Any], args: Sequence[Any], changed: Sequence[Any]) -> None:
        """Replaces each item of `results` by a tensor as eager PyTorch would have returned it.

        `changed` are the arguments whose new values autograd would have recorded.
        """
        for at, device, order in self._layouts:
            result = torch.as_tensor(results[at], device=device)
            if order is not None:
                dense = torch.empty_permuted(result.shape, order, dtype=result.dtype, device=device)
                result = dense.copy_(result)
            make_resizable(result)
            results[at] = result
        if self._differentiable or changed:
            sources = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
            # The graph may have turned gradients on, and may have made a leaf of its own.
            was_enabled = torch.is_grad_enabled()
            try:
                torch._C._set_grad_enabled(True)
                gradients.block(
                    sources or [torch.empty(0, requires_grad=True)],
                    [results[at] for at in self._differentiable],
                    changed,
                )
            finally:
                torch._C._set_grad_enabled(was_enabled)


def _axis_order(example: torch.Tensor) -> list[int] | None:
    """Returns the axes from outermost to innermost in memory, or None for row-major order."""
    strides = [optimization_hint(stride) for stride in example.stride()]
    if strides == sorted(strides, reverse=True):
        return None
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])
