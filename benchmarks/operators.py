"""Sorting, scans, scatters and FFTs beside eager PyTorch, and an LSTM beside the other runtimes."""

import argparse
import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import peers
import tilewright as tw
from harness import check_answers, print_header, print_machine, print_row, race
from small_calls import Recurrent

Case = tuple[Callable[..., Any], tuple[Tensor, ...]]


def log_mel() -> Case:
    """Whisper's front end, with random filters."""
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


CASES: dict[str, Callable[[], Case]] = {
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


def values_of(function: Callable[..., Any], *arguments: Tensor) -> Tensor:
    result = function(*arguments)
    return result if isinstance(result, Tensor) else result[0]


def race_eager(function: Callable[..., Any], arguments: Any, rounds: int) -> dict[str, float]:
    program: Callable[..., Any] = tw.compile(function, arguments)
    functions = {"Tilewright": program, "eager PyTorch": function}
    values = {name: partial(values_of, each, *arguments) for name, each in functions.items()}
    check_answers(values, values_of(function, *arguments).numpy())
    return race({name: partial(each, *arguments) for name, each in functions.items()}, rounds)


def race_lstm(rounds: int) -> dict[str, float]:
    """Two layers of 256 on 200 steps. Every engine is built for any number of steps."""
    model, x, file = Recurrent(256, 256, 2).eval(), torch.randn(200, 1, 256), io.BytesIO()
    steps = {"input_names": ["x"], "dynamic_axes": {"x": {0: "steps"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), file, opset_version=17, dynamo=False, **steps)
    program = tw.compile(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    engines = {
        "Tilewright": partial(program, x.numpy()),
        "ONNX Runtime": partial(peers.onnx_runtime(file.getvalue()), x.numpy()),
        "OpenVINO": partial(peers.open_vino(file.getvalue()), x.numpy()),
    }
    check_answers(engines, model.double()(x.double()).detach().numpy())
    return race(engines, rounds)


def print_times(name: str, times: dict[str, float]) -> None:
    ours = times.pop("Tilewright")
    peer = min(times, key=times.__getitem__)
    micros = (f"{each * 1e6:,.0f}" for each in (ours, times[peer]))
    print_row(name, peer, *micros, f"{times[peer] / ours:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="bursts for each engine")
    parser.add_argument("cases", nargs="*", help="only the cases whose name starts so")
    options = parser.parse_args()
    wanted = tuple(options.cases) or ""
    print_machine("torch", "onnxruntime", "openvino")
    print_header(["one call", "the fastest peer", "our µs", "the peer's", "our speed"])
    for name, make in CASES.items():
        if name.startswith(wanted):
            print_times(name, race_eager(*make(), options.rounds))
    if (name := "LSTM of 2 x 256, 200 steps").startswith(wanted):
        print_times(name, race_lstm(options.rounds))


if __name__ == "__main__":
    main()
