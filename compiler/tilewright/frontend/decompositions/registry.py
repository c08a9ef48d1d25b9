"""The table of our decompositions, and what several of them share."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tilewright.frontend.recording import primitives
from tilewright.frontend.recording.symbols import Size

aten, prims = torch.ops.aten, torch.ops.prims

OURS: dict[Any, Callable[..., Any]] = {}
"""Our decompositions, keyed by overload, by overload packet, or by name if PyTorch may lack it."""

Function = TypeVar("Function", bound=Callable[..., Any])


def decomposes(*operators: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OURS.update(dict.fromkeys(operators, function))
        return function

    return register


def computing_type(dtype: torch.dtype) -> torch.dtype:
    """Returns the type that eager PyTorch computes in: f32 for narrower floats, else `dtype`."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def widened(x: Tensor) -> Tensor:
    return x if x.dtype == computing_type(x.dtype) else x.float()


def is_integral(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def doubled(x: Tensor) -> Tensor:
    """Converts a float or complex tensor to double precision, and leaves integers unchanged."""
    return x if is_integral(x.dtype) else x.to(torch.promote_types(x.dtype, torch.float64))


def axis_of(x: Tensor, dim: int) -> int:
    """Makes a negative `dim` positive. A tensor of rank 0 counts as having one axis."""
    return dim % max(x.dim(), 1)


def positions(length: Size, axis: int, rank: int) -> Tensor:
    """Returns 0, 1, 2, ... along `axis`, in a tensor of `rank` whose other sizes are 1."""
    return primitives.iota(length).view([length if each == axis else 1 for each in range(rank)])


def take_along(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """Like `torch.gather`, but without a check, for indices that are known to be in range."""
    picks = [index if each == axis else each for each in range(x.dim())]
    return primitives.gather(x, picks, index.shape)
