"""Measures how far a result is from eager PyTorch's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright_runtime.tensors import as_pairs

EXACT = 1e-4
"""The error that `precision="exact"` allows in f32, relative to a result's largest magnitude."""

# The epsilons of error that are allowed in a short float. Eager PyTorch rounds to it after every
# operation, and a fused kernel need not.
_ROUNDINGS = 8
# A larger value is taken for a mask's fill. As the scale, it would hide every error.
_LARGEST_SCALE = 1e30


@dataclass(frozen=True)
class Difference:
    error: float
    """The largest error over the result's scale, or infinity if no tolerance excuses it."""
    detail: str = ""

    def __str__(self) -> str:
        if math.isinf(self.error):
            return self.detail
        return f"{self.error:.1e} of its scale" + (f" ({self.detail})" if self.detail else "")


def tolerance_for(dtypes: set[torch.dtype]) -> float:
    """Returns the default tolerance for a model that computes in these types."""
    return max([EXACT, *(_ROUNDINGS * torch.finfo(x).eps for x in dtypes if x.is_floating_point)])


def largest(results: Sequence[Any], expected: Sequence[Any]) -> Difference:
    return max(map(compare, results, expected), key=lambda x: x.error, default=Difference(0))


def compare(result: Any, expected: Any) -> Difference:
    if not isinstance(expected, torch.Tensor | int | float):
        if result == expected:
            return Difference(0)
        return Difference(math.inf, f"{result!r}, not {expected!r}")
    result, expected = torch.as_tensor(result), torch.as_tensor(expected)
    if (result.dtype, result.shape) != (expected.dtype, expected.shape):
        got, wanted = (f"{x.dtype} {list(x.shape)}" for x in (result, expected))
        return Difference(math.inf, f"{got}, not {wanted}")
    if expected.is_complex():
        result, expected = as_pairs(result), as_pairs(expected)
    if expected.is_floating_point():
        result, expected = result.double(), expected.double()
    wrong = (result != expected) & ~(result.isnan() & expected.isnan())
    if not wrong.any():
        return Difference(0)
    if expected.is_floating_point():
        scale = expected.abs().where(expected.abs() < _LARGEST_SCALE, 0).max().item() or 1
        errors = (result - expected).abs() / expected.abs().clamp(min=scale)
        errors = errors.nan_to_num(math.inf, math.inf).where(wrong, 0)
    else:
        errors = torch.where(wrong, math.inf, 0)
    worst = tuple(int(x) for x in torch.unravel_index(errors.argmax(), errors.shape))
    values = (
        format(x[worst].item(), ".9g" if x.is_floating_point() else "") for x in (result, expected)
    )
    return Difference(errors.max().item(), f"at {list(worst)} it is {', not '.join(values)}")


def relative_norm(results: Sequence[Any], expected: Sequence[Any]) -> float:
    """Returns the L2 norm of the error in the float results, over that of the expected values."""
    errors = values = 0.0
    for result, wanted in zip(results, expected, strict=True):
        if isinstance(wanted, torch.Tensor) and wanted.is_floating_point():
            kept = wanted.double().abs() < _LARGEST_SCALE
            errors += (result.double() - wanted.double())[kept].square().sum().item()
            values += wanted.double()[kept].square().sum().item()
    return math.sqrt(errors / (values or 1))
