"""A program or a network at two sizes, the decorator that collects such cases, and their races."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from built_files import Files
from contests import Contest, exact_contest
from harness import Engine
from results import OURS

Call = tuple[Callable[..., Any], tuple[Tensor, ...]]
Maker = Callable[[int], Call]
Peers = Callable[[Any, Sequence[Tensor]], dict[str, Engine]]
"""Takes a function or a module with its arguments, and returns the peers' engines by name."""


@dataclass(frozen=True)
class Case:
    make: Maker
    sizes: tuple[int, int]
    """A small size and a large one."""
    dynamic: tuple[tuple[int, ...], ...] = ()
    """Lists the dynamic axes of each argument. With any, one compiled file serves both sizes."""

    def contests(self, files: Files, peers: Peers) -> Iterator[Contest]:
        name = self.make.__name__
        for size in self.sizes:
            traced = self.sizes[0] if self.dynamic else size
            program = files.program(f"{name} {traced}", partial(self._compile, traced))
            function, arguments = self._call(size)
            eager = partial(function, *arguments)
            engines = {OURS: partial(program, *arguments), "eager": eager}
            title = f"`{name}`, {size:,}{', dynamic' if self.dynamic else ''}"
            yield exact_contest(title, {**engines, **peers(function, arguments)}, eager)

    def _call(self, size: int) -> Call:
        """Draws the same weights at every size, so that one dynamic build serves them all."""
        torch.manual_seed(0)
        return self.make(size)

    def _compile(self, size: int) -> tw.Program:
        shapes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in self.dynamic]
        return tw.compile(*self._call(size), dynamic_shapes=shapes or None)


def collector(cases: dict[str, Case]) -> Callable[..., Callable[[Maker], Maker]]:
    """Makes a decorator that adds a maker to `cases`, under its own name."""

    def case(small: int, large: int, *dynamic: tuple[int, ...]) -> Callable[[Maker], Maker]:
        def add(make: Maker) -> Maker:
            cases[make.__name__] = Case(make, (small, large), dynamic)
            return make

        return add

    return case
