"""The Python numbers among a graph's arguments. Each is a constant until it is seen to change."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tilewright_runtime.backends.limits import MAX_ELEMENTS


class Numbers:
    def __init__(self, positions: Sequence[int]) -> None:
        self.positions = positions
        self.may_be_dynamic = True
        """Whether numbers may become dynamic. False once the graph has needed their values."""
        self._first: dict[int, str] = {}
        self._dynamic: set[int] = set()

    def carriers(self, args: Sequence[Any]) -> dict[int, torch.Tensor]:
        """Returns a tensor, by position, to carry each number that has changed between calls.

        An integer travels as the size of an empty tensor, so each branch on it becomes a guard.
        """
        found = {}
        for at in self.positions if self.may_be_dynamic else ():
            value = args[at]
            if self._first.setdefault(at, repr(value)) != repr(value):
                self._dynamic.add(at)
            if at in self._dynamic and type(value) is int and abs(value) <= MAX_ELEMENTS:
                found[at] = torch.empty(abs(value), 0)
            elif at in self._dynamic and isinstance(value, float | np.float64):
                found[at] = torch.tensor(value, dtype=torch.float64)
        return found

    def fixed(self, args: Sequence[Any], carriers: dict[int, torch.Tensor]) -> tuple[Any, ...]:
        """Returns what a program specializes on: constants' values, and others' types and signs."""

        def part(at: int) -> Any:
            if at not in carriers:
                return repr(args[at])
            return ("int", args[at] < 0) if carriers[at].dim() else ("float",)

        return tuple(map(part, self.positions))


def carried(carrier: torch.Tensor, like: Any) -> Any:
    """Recovers a number from its carrier in a trace. A float that came as a tensor stays one."""
    if carrier.dim():
        return -carrier.shape[0] if like < 0 else carrier.shape[0]
    return carrier if isinstance(like, np.float64) else carrier.item()
