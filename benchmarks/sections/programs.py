"""Numerical programs of many kinds, beside eager PyTorch and Inductor."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from breadth_programs import PROGRAMS
from built_files import Files
from contests import Contest
from harness import Engine

CASES = PROGRAMS


def contests(case: str, files: Files) -> Iterator[Contest]:
    return CASES[case].contests(files, _inductor)


def _inductor(function: Callable[..., Any], arguments: Sequence[torch.Tensor]) -> dict[str, Engine]:
    """Gives Inductor a graph for each shape, which is its fastest, even where ours is dynamic."""
    torch.compiler.reset()
    engine = partial(torch.compile(function, dynamic=False), *arguments)
    engine()  # compiles it, into Inductor's own cache on disk
    return {"Inductor": engine}
