"""Matmuls of many shapes in f32, beside ONNX Runtime and OpenVINO."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

import peers
import tilewright as tw
from built_files import Files
from contests import Contest, exact_contest
from harness import Engine
from results import OURS


@dataclass(frozen=True)
class Shape:
    m: int
    n: int
    k: int
    batch: tuple[int, ...] = ()
    """The batch dimensions, which both operands have."""
    constant: bool = True
    """Whether the right-hand side is a weight."""

    def __str__(self) -> str:
        sizes = "x".join(map(str, (*self.batch, self.m, self.n, self.k)))
        return sizes if self.constant else f"{sizes}, arguments"


_SHAPES = [
    *(Shape(size, size, size) for size in (64, 128, 256, 512, 1000, 2048)),
    Shape(4096, 16, 4096),
    Shape(16384, 256, 64),
    Shape(4096, 4096, 32),
    Shape(1, 4096, 4096),
    Shape(32, 8192, 1024),
    Shape(64, 64, 16384),
    Shape(3, 11008, 4096),
    Shape(128, 3072, 768),
    Shape(3136, 64, 576),
    Shape(37, 1009, 523),
    Shape(509, 1021, 769),
    Shape(128, 1024, 512, batch=(8,)),
    Shape(128, 128, 64, batch=(96,), constant=False),
    Shape(512, 64, 512, batch=(12,), constant=False),
    Shape(16, 16, 16, batch=(4096,), constant=False),
    Shape(1024, 1024, 1024, constant=False),
    Shape(1, 4096, 4096, constant=False),
    Shape(16, 4096, 4096, constant=False),
]
CASES = {str(each): each for each in _SHAPES}


def contests(case: str, files: Files) -> Iterator[Contest]:
    shape = CASES[case]
    a, b = torch.randn(*shape.batch, shape.m, shape.k), torch.randn(*shape.batch, shape.k, shape.n)
    arguments = (a,) if shape.constant else (a, b)
    function = (lambda a: a @ b) if shape.constant else torch.matmul
    program = files.program(f"matmul {case}", partial(tw.compile, function, arguments))
    model = peers.onnx_matmul(a.shape, b.numpy() if shape.constant else b.shape)
    others = peers.engines(model, [each.numpy() for each in arguments])
    engines: dict[str, Engine] = {OURS: partial(program, *arguments), **others}
    yield exact_contest(case, engines, lambda: a.double() @ b.double())
