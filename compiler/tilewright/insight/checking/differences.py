"""How far a result lies from eager's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright_runtime.tensors import as_pairs

EXACT = 1e-4
"""What `precision="exact"` promises for f32, as a share of the result's scale."""

# Eager rounds to a short float after every operation, and a fused kernel need not.
_ROUNDINGS = 8
# A mask's fill would hide every other error.
_LARGEST_SCALE = 1e30


@dataclass(frozen=True)
class Difference:
    error: float
    """The largest, as a share of the scale. It is infinite where no tolerance applies."""
    detail: str = ""

    def __str__(self) -> str:
        if math.isinf(self.error):
            return self.detail
        return f"{self.error:.1e} of its scale" + (f" ({self.detail})" if self.detail else "")


def tolerance_for(dtypes: set[torch.dtype]) -> float:
    """Of a model that computes in these types."""
    return max([EXACT, *(_ROUNDINGS * torch.finfo(x).eps for x in dtypes if x.is_floating_point)])


def largest(results: Sequence[Any], expected: Sequence[Any]) -> Difference:
    return max(map(compare, results, expected), key=lambda x: x.error, default=Difference(0))


def compare(result: Any, expected: Any) -> Difference:
    if not isinstance(expected, torch.Tensor | int | float):
        return (
            Difference(0)
            if result == expected
            else Difference(math.inf, f"{result!r}, not {expected!r}")
        )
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
    """The root mean square of the errors in the floats, as a share of that of their values."""
    errors = values = 0.0
    for result, wanted in zip(results, expected, strict=True):
        if isinstance(wanted, torch.Tensor) and wanted.is_floating_point():
            kept = wanted.double().abs() < _LARGEST_SCALE
            errors += (result.double() - wanted.double())[kept].square().sum().item()
            values += wanted.double()[kept].square().sum().item()
    return math.sqrt(errors / (values or 1))
