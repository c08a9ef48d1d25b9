"""Sorting, scans, scatters and FFTs beside eager PyTorch, and an LSTM beside the other runtimes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import peers
import tilewright as tw
from built_files import Files
from contests import Contest, exact_contest
from harness import Engine
from results import OURS
from sections.small_calls import Recurrent

Case = tuple[Callable[..., Any], tuple[Tensor, ...]]


def log_mel() -> Case:
    """Returns Whisper's front end, with random filters."""
    window, filters = torch.hann_window(400), torch.rand(80, 201)

    def spectrogram(sound: Tensor) -> Tensor:
        power = torch.stft(sound, 400, 160, window=window, return_complex=True)[:, :-1].abs() ** 2
        levels = (filters @ power).clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.max() - 8) + 4) / 4

    return spectrogram, (torch.randn(30 * 16_000),)


def beam_step() -> Case:
    head = nn.Linear(512, 32128).requires_grad_(False)
    return lambda h: head(h).log_softmax(-1).flatten().topk(8), (torch.randn(4, 512),)


def index_add(*width: int) -> Case:
    table, index = torch.randn(5000, *width), torch.randint(5000, (100_000,))
    return lambda t, i, rows: t.index_add(0, i, rows), (table, index, torch.randn(100_000, *width))


def on_noise(function: Callable[[Tensor], Any], *shape: int) -> Callable[[], Case]:
    return lambda: (function, (torch.randn(shape),))


_OPERATORS: dict[str, Callable[[], Case]] = {
    "top-8 of 128,000": on_noise(lambda x: x.topk(8), 128_000),
    "top-50 of 150,000": on_noise(lambda x: x.topk(50), 150_000),
    "top-8 of 512 x 128": on_noise(lambda x: x.topk(8), 512, 128),
    "top-8 of a head's log-softmax, 4 x 32,128": beam_step,
    "sort of 50,000": on_noise(lambda x: x.sort(), 50_000),
    "sort of 1,000 x 100": on_noise(lambda x: x.sort(), 1000, 100),
    "cumsum of 1,000,000": on_noise(lambda x: x.cumsum(0), 1_000_000),
    "cumsum along 1,000 x 1,000": on_noise(lambda x: x.cumsum(1), 1000, 1000),
    "cumsum down 1,000 x 1,000": on_noise(lambda x: x.cumsum(0), 1000, 1000),
    "index_add of 100,000 rows of 64": partial(index_add, 64),
    "index_add of 100,000 numbers": index_add,
    "log-mel spectrogram of 30 s": log_mel,
    "rfft of 64 x 4,096": on_noise(torch.fft.rfft, 64, 4096),
}
_LSTM = "LSTM of 2 x 256, 200 steps"
CASES = [*_OPERATORS, _LSTM]


def contests(case: str, files: Files) -> Iterator[Contest]:
    if case == _LSTM:
        yield _lstm(files)
        return
    function, arguments = _OPERATORS[case]()
    program = files.program(case, partial(tw.compile, function, arguments))
    eager = partial(function, *arguments)
    yield exact_contest(case, {OURS: partial(program, *arguments), "eager": eager}, eager)


def _lstm(files: Files) -> Contest:
    """Builds every engine for any number of steps."""
    module, x = Recurrent(256, 256, 2).eval(), torch.randn(200, 1, 256)
    steps = ({0: torch.export.Dim.DYNAMIC},)
    program = files.program(_LSTM, partial(tw.compile, module, (x,), dynamic_shapes=steps))
    model = peers.onnx_module(module, [x], input_names=["x"], dynamic_axes={"x": {0: "steps"}})
    engines: dict[str, Engine] = {
        OURS: partial(program, x.numpy()),
        **peers.engines(model, [x.numpy()]),
    }
    return exact_contest(_LSTM, engines, lambda: module.double()(x.double()))
