"""Many kinds of programs beside their fastest peer, with the worst ratio first.

Numerical programs race eager PyTorch and Inductor. Networks race eager PyTorch, ONNX Runtime and
OpenVINO. The answer is checked in the same run.
"""

import argparse
import io
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from breadth_cases import Call, Case
from breadth_networks import NETWORKS
from breadth_programs import PROGRAMS
from harness import TOLERANCE, Engine, print_header, print_machine, print_row, race, relative_error

OURS = "Tilewright"
# Inductor's threads sleep after this long, and so do ours.
_PAUSE_SECONDS = 0.05

Peers = Callable[[Callable[..., Any], Sequence[Tensor]], dict[str, Engine]]


@dataclass(frozen=True)
class Result:
    name: str
    size: int
    is_dynamic: bool
    times: Mapping[str, float]
    compile_seconds: float

    @property
    def peer(self) -> str:
        return min((name for name in self.times if name != OURS), key=self.times.__getitem__)

    @property
    def speed(self) -> float:
        return self.times[self.peer] / self.times[OURS]

    @property
    def cells(self) -> list[str]:
        size = f"{self.size:,}{', dynamic' * self.is_dynamic}"
        micros = (f"{self.times[name] * 1e6:,.0f}" for name in (OURS, self.peer))
        figures = f"{self.speed:.2f}", f"{self.compile_seconds:.1f}"
        return [self.name, size, self.peer, *micros, *figures]


def pytorch_peers(function: Callable[..., Any], arguments: Sequence[Tensor]) -> dict[str, Engine]:
    """Inductor gets a graph for each shape, which is its fastest, even where ours is dynamic."""
    torch.compiler.reset()
    compiled = torch.compile(function, dynamic=False)
    return {"eager": partial(function, *arguments), "Inductor": partial(compiled, *arguments)}


def network_peers(module: Any, arguments: Sequence[Tensor]) -> dict[str, Engine]:
    import peers  # only the networks need these packages

    file, arrays = io.BytesIO(), [each.numpy() for each in arguments]
    torch.onnx.export(module, tuple(arguments), file, opset_version=18, dynamo=False)
    return {
        "eager": partial(module, *arguments),
        "ONNX Runtime": partial(peers.onnx_runtime(file.getvalue()), *arrays),
        "OpenVINO": partial(peers.open_vino(file.getvalue()), *arrays),
    }


SUITES: dict[str, tuple[Mapping[str, Case], Peers]] = {
    "programs": (PROGRAMS, pytorch_peers),
    "networks": (NETWORKS, network_peers),
}


def make(case: Case, size: int) -> Call:
    """Gives the same weights at every size, so that one dynamic build serves them all."""
    torch.manual_seed(0)
    return case.make(size)


def build(case: Case, size: int) -> tw.Program:
    function, arguments = make(case, size)
    shapes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in case.dynamic]
    return tw.compile(function, arguments, dynamic_shapes=shapes or None)


def measure(name: str, case: Case, peers: Peers, rounds: int) -> Iterator[Result]:
    for size in case.sizes:
        if not case.dynamic or size == case.sizes[0]:
            start = time.perf_counter()
            program = build(case, size)
            seconds = time.perf_counter() - start
        function, arguments = make(case, size)
        engines: dict[str, Engine] = {
            OURS: partial(program, *arguments),
            **peers(function, arguments),
        }
        expected = function(*arguments).double().numpy()
        for engine in list(engines):
            if not (error := relative_error(engines[engine](), expected)) <= TOLERANCE:
                problem = f"{name}, {size}: {engine} is wrong by {error:.1e} of the result's scale"
                if engine == OURS:
                    raise SystemExit(problem)
                print(problem, file=sys.stderr)
        times = race(engines, rounds, _PAUSE_SECONDS)
        yield Result(name, size, bool(case.dynamic), times, seconds)


def report(suite: str, results: Sequence[Result]) -> None:
    print_header(
        [suite, "size", "the fastest peer", "our µs", "the peer's", "our speed", "build, s"]
    )
    for each in sorted(results, key=lambda each: each.speed):
        print_row(*each.cells)
    speeds = [each.speed for each in results]
    print(f"\nGeometric mean {statistics.geometric_mean(speeds):.2f}, worst {min(speeds):.2f}.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"programs, or whole suites: {', '.join(SUITES)}")
    parser.add_argument("--rounds", type=int, default=4, help="bursts for each engine")
    options = parser.parse_args()
    wanted = set(options.names or SUITES)
    if unknown := wanted.difference(SUITES, *(cases for cases, _ in SUITES.values())):
        parser.error(f"there is no program or suite called {min(unknown)}")
    print_machine("torch")
    for suite, (cases, peers) in SUITES.items():
        chosen = [name for name in cases if wanted & {suite, name}]
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            results = [
                x for name in chosen for x in measure(name, cases[name], peers, options.rounds)
            ]
        if results:
            report(suite, results)


if __name__ == "__main__":
    main()
