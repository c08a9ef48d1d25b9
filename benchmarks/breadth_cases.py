"""A case of `breadth.py`, and the decorator with which a suite collects its cases."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Call = tuple[Callable[..., Any], tuple[Tensor, ...]]
Maker = Callable[[int], Call]


@dataclass(frozen=True)
class Case:
    make: Maker
    sizes: tuple[int, int]
    """A small one and a large one."""
    dynamic: tuple[tuple[int, ...], ...] = ()
    """Lists the dynamic axes of each argument. With any, one compiled file serves both sizes."""


def collector(cases: dict[str, Case]) -> Callable[..., Callable[[Maker], Maker]]:
    """Makes a decorator that adds a maker to `cases`, under its own name."""

    def case(small: int, large: int, *dynamic: tuple[int, ...]) -> Callable[[Maker], Maker]:
        def add(make: Maker) -> Maker:
            cases[make.__name__] = Case(make, (small, large), dynamic)
            return make

        return add

    return case
