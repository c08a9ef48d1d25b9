"""Other shapes in f32, beside ONNX Runtime and OpenVINO."""

import argparse
import statistics
from dataclasses import dataclass
from functools import partial

import torch

import peers
import tilewright as tw
from harness import (
    check_answers,
    fastest,
    milliseconds,
    print_header,
    print_machine,
    print_row,
    race,
)


@dataclass(frozen=True)
class Case:
    m: int
    n: int
    k: int
    batch: tuple[int, ...] = ()
    """Of both operands."""
    constant: bool = True
    """Whether the right-hand side is a weight."""

    def __str__(self) -> str:
        sizes = "x".join(map(str, (*self.batch, self.m, self.n, self.k)))
        return sizes if self.constant else f"{sizes}, arguments"


CASES = [
    *(Case(size, size, size) for size in (64, 128, 256, 384, 512, 1024, 2048, 4096)),
    Case(8192, 64, 512),
    Case(4096, 16, 4096),
    Case(16384, 256, 64),
    Case(4096, 4096, 32),
    Case(1, 4096, 4096),
    Case(8, 4096, 4096),
    Case(32, 8192, 1024),
    Case(64, 64, 16384),
    Case(3, 11008, 4096),
    Case(128, 3072, 768),
    Case(3136, 64, 576),
    Case(1000, 1000, 1000),
    Case(127, 131, 137),
    Case(509, 1021, 769),
    Case(1001, 37, 2003),
    Case(128, 1024, 512, batch=(8,)),
    Case(128, 128, 64, batch=(96,), constant=False),
    Case(512, 64, 512, batch=(12,), constant=False),
    Case(16, 16, 16, batch=(4096,), constant=False),
    Case(1024, 1024, 1024, constant=False),
    Case(1, 4096, 4096, constant=False),
    Case(16, 4096, 4096, constant=False),
]


def measure(case: Case, rounds: int) -> dict[str, float]:
    a, b = torch.randn(*case.batch, case.m, case.k), torch.randn(*case.batch, case.k, case.n)
    arguments = (a,) if case.constant else (a, b)
    program = tw.compile((lambda a: a @ b) if case.constant else torch.matmul, arguments)
    model = peers.onnx_matmul(a.shape, b.numpy() if case.constant else b.shape)
    arrays = [each.numpy() for each in arguments]
    engines = {
        "Tilewright": partial(program, *arguments),
        "ONNX Runtime": partial(peers.onnx_runtime(model), *arrays),
        "OpenVINO": partial(peers.open_vino(model), *arrays),
    }
    check_answers(engines, (a.double() @ b.double()).numpy())
    return race(engines, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8, help="bursts for each engine")
    parser.add_argument("shapes", nargs="*", help="only the cases whose name starts so")
    options = parser.parse_args()
    cases = [case for case in CASES if str(case).startswith(tuple(options.shapes) or "")]
    if not cases:
        parser.error(f"no case starts so; they are {'; '.join(map(str, CASES))}")
    print_machine("onnxruntime", "openvino")
    engines = ["Tilewright, ms", "ONNX Runtime", "OpenVINO"]
    print_header(["[batch x] M x N x K", *engines, "our speed over the faster"])
    ratios = []
    for case in cases:
        times = measure(case, options.rounds)
        ratios.append(fastest(times, ("ONNX", "OpenVINO")) / times["Tilewright"])
        print_row(case, *map(milliseconds, times.values()), f"{ratios[-1]:.2f}")
    print(f"\ngeometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")


if __name__ == "__main__":
    main()
