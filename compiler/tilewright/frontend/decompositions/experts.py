"""The grouped matmul of a mixture of experts, as a loop over the groups that have rows."""

from typing import Any

import torch
from torch import Tensor

from tilewright.frontend.decompositions.registry import aten, decomposes, positions
from tilewright.frontend.recording import control, primitives
from tilewright.frontend.recording.control import Carried


@decomposes(aten._grouped_mm, "transformers::grouped_mm_fallback")
def grouped_mm(
    x: Tensor, weights: Tensor, ends: Tensor | None = None, bias: Any = None, dtype: Any = None
) -> Tensor:
    """Multiplies the rows from `ends[i - 1]` to `ends[i]` by `weights[i]`. Later rows are zero."""
    if bias is not None or weights.dim() != 3 or (x.dim() == 2) == (ends is None):
        raise NotImplementedError("only the rows of a matrix can be grouped, and with no bias")
    if ends is None:
        return (x @ weights).to(dtype or x.dtype)
    starts = aten.constant_pad_nd(ends := ends.long(), [1, -1])
    primitives.check((starts <= ends) & (ends <= x.shape[0]), "the groups' ends must ascend")
    last = ends[-1].item()

    def multiply(state: Carried) -> Carried:
        start, result = state
        is_done = ends <= start
        end = ends.masked_fill(is_done, last).min().item()
        weight = primitives.row_of(weights, primitives.read_scalar(is_done.sum()).to_index())
        for condition in (start >= 0, end - start >= 0):
            torch._check(condition)
        rows = primitives.extract(x, [start, 0], [end - start, x.shape[1]], [1, 1])
        return end, primitives.insert(result, (rows @ weight).to(result), [start, 0], [1, 1])

    blank = primitives.empty([x.shape[0], weights.shape[2]], dtype or x.dtype)
    control.report_checks()
    result = control.repeat_while(lambda state: state[0] < last, multiply, [0, blank])[1]
    return result.masked_fill(positions(x.shape[0], 0, 2) >= ends[-1], 0)
