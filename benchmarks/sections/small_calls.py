"""Calls so short that what launches the kernels matters, beside ONNX Runtime and OpenVINO."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import nn

import peers
import tilewright as tw
from built_files import Files
from contests import Contest, exact_contest
from harness import Engine
from results import OURS


class Recurrent(nn.LSTM):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x)[0]


def mlp(*widths: int) -> nn.Module:
    layers = [each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def cnn() -> nn.Module:
    first, second = (
        [nn.Conv2d(*x, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)] for x in ((1, 16), (16, 32))
    )
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


CASES: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "MLP 24-64-64-6, one row": (partial(mlp, 24, 64, 64, 6), (1, 24)),
    "MLP 200-256-128-1, 50 rows": (partial(mlp, 200, 256, 128, 1), (50, 200)),
    "CNN of two layers, 28x28": (cnn, (1, 1, 28, 28)),
    "LSTM of 96, 30 steps": (partial(Recurrent, 96, 96), (30, 1, 96)),
}


def contests(case: str, files: Files) -> Iterator[Contest]:
    """Passes every engine the same numpy array, with whatever alignment numpy gives it."""
    make, shape = CASES[case]
    module, x = make().eval(), torch.randn(shape)
    program, array = files.program(case, partial(tw.compile, module, (x,))), np.array(x.numpy())
    others = peers.engines(peers.onnx_module(module, [x]), [array])
    engines: dict[str, Engine] = {OURS: partial(program, array), **others}
    yield exact_contest(case, engines, lambda: module.double()(x.double()))
