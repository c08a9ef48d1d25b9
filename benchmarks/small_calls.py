"""Calls so short that what runs the kernels matters, beside ONNX Runtime and OpenVINO."""

import argparse
import io
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn

import peers
import tilewright as tw
from harness import check_answers, fastest, print_header, print_machine, print_row, race
from tilewright.export.library import export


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


LINEAR = [(37, 1009, 523), (160, 160, 160), (3136, 64, 576), (3, 11008, 4096), (1000, 1000, 1000)]
CASES: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "MLP 24-64-64-6, one row": (partial(mlp, 24, 64, 64, 6), (1, 24)),
    "MLP 200-256-128-1, 50 rows": (partial(mlp, 200, 256, 128, 1), (50, 200)),
    "CNN of two layers, 28x28": (cnn, (1, 1, 28, 28)),
    "LSTM of 96, 30 steps": (partial(Recurrent, 96, 96), (30, 1, 96)),
    **{f"Linear, {m}x{n}x{k}": (partial(nn.Linear, k, n), (m, k)) for m, n, k in LINEAR},
}

_C_LOOP = """
#include <stdio.h>
#include <time.h>
#include "net.h"
int main(void) {
  static _Alignas(64) float x[24];
  net_program *program;
  tw_tensor in = {x, TW_F32, 2, {1, 24}}, out = {0};
  if (net_create(&program, 0)) return 1;
  clock_t start = clock();
  for (int call = 0; call < 1000000; call++) if (net_main(program, &in, &out)) return 1;
  printf("%.2f", (double)(clock() - start) / CLOCKS_PER_SEC);
}
"""
_PROCESS = """
import sys, time, numpy, tilewright_runtime
program, x = tilewright_runtime.load(sys.argv[1], threads=2), numpy.ones((50, 200), "f4")
print(flush=True), input()
for _ in range(20000):
    program(x)
"""


def measure(model: nn.Module, shape: tuple[int, ...], rounds: int) -> dict[str, float]:
    """All three get the same numpy array, as numpy allocates it."""
    x, file = torch.randn(shape), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (x,), file, opset_version=17, dynamo=False)
    array = np.array(x.numpy())
    engines = {
        "Tilewright": partial(tw.compile(model, (x,)), array),
        "ONNX Runtime": partial(peers.onnx_runtime(file.getvalue()), array),
        "OpenVINO": partial(peers.open_vino(file.getvalue()), array),
    }
    check_answers(engines, model.double()(x.double()).detach().numpy())
    return race(engines, rounds)


def seconds_for(count: int, path: Path) -> float:
    """Of so many processes at once, from when all have loaded the program."""
    command, pipe = [sys.executable, "-c", _PROCESS, str(path)], subprocess.PIPE
    children = [subprocess.Popen(command, stdin=pipe, stdout=pipe) for _ in range(count)]
    for child in children:
        assert child.stdout and child.stdout.readline()
    start = time.perf_counter()
    for child in children:
        assert child.stdin and child.stdin.write(b"\n")
        child.stdin.close()
    assert not any([child.wait() for child in children])  # noqa: C419
    return time.perf_counter() - start


def print_costs(folder: Path) -> None:
    print_header(["cost", "measured"])
    tw.compile(mlp(24, 64, 64, 6), (torch.ones(1, 24),)).save(path := folder / "net.vmfb")
    export(path, "net", folder)
    (folder / "loop.c").write_text(_C_LOOP)
    subprocess.run(["cc", "loop.c", "-L.", "-lnet", "-Wl,-rpath,$ORIGIN"], cwd=folder, check=True)
    micros = min(float(subprocess.check_output(folder / "a.out")) for _ in range(3))
    print_row("a call of the first MLP from C", f"{micros} µs")
    print_row("its library", f"{(folder / 'libnet.so').stat().st_size / 1e3:.0f} KB")
    program = tw.compile(mlp(200, 256, 128, 1), (x := torch.ones(50, 200),))
    program.save(path)
    alone, together = (min(seconds_for(count, path) for _ in range(2)) for count in (1, 4))
    print_row(
        "four processes of two threads, over four runs in turn", f"{together / alone / 4:.2f}"
    )
    program(x)
    start = time.process_time()
    time.sleep(1)
    print_row("of a core, in the second after a call", f"{time.process_time() - start:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8, help="bursts for each engine")
    parser.add_argument("cases", nargs="*", help="only the cases whose name starts so")
    options = parser.parse_args()
    print_machine("onnxruntime", "openvino")
    print_header(
        ["µs for one call", "Tilewright", "ONNX Runtime", "OpenVINO", "our speed over the faster"]
    )
    for name, (make, shape) in CASES.items():
        if name.startswith(tuple(options.cases) or ""):
            times = measure(make(), shape, options.rounds)
            ratio = fastest(times, ("ONNX", "OpenVINO")) / times["Tilewright"]
            print_row(name, *(f"{each * 1e6:,.1f}" for each in times.values()), f"{ratio:.2f}")
    if not options.cases:
        print()
        with tempfile.TemporaryDirectory() as folder:
            print_costs(Path(folder))


if __name__ == "__main__":
    main()
