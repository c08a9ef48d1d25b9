"""What the headline job costs besides its arithmetic, and what a tiny program costs a call."""

import re
import runpy
import time
from functools import partial
from pathlib import Path

import torch

import tilewright as tw
from harness import print_header, print_machine, print_row, race

K, N = 3200, 8640
MMT = runpy.run_path(str(Path(__file__).parent.parent / "samples" / "mmt.py"))["mmt"]


def compile_headline(activations: torch.Tensor, weights: torch.Tensor) -> tuple[tw.Program, float]:
    rows = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    start = time.perf_counter()
    program = tw.compile(MMT, (activations, weights), dynamic_shapes=(rows, None))
    return program, time.perf_counter() - start


def peak_growth(program: tw.Program, *arguments: torch.Tensor) -> int:
    """Bytes by which one call raises the resident memory, at its highest."""

    def resident(field: str) -> int:
        status = Path("/proc/self/status").read_text()
        return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) << 10

    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident("VmRSS")
    program(*arguments)
    return resident("VmHWM") - before


def main() -> None:
    print_machine("torch", "iree-base-compiler")
    print_header(["cost", "measured"])
    activations, weights = torch.randn(4, 128, K), torch.randn(N, K).half()
    _, first = compile_headline(activations, weights)
    program, again = compile_headline(activations, weights)
    print_row(
        "compiling the headline job, first in a process (torch.export loads)", f"{first:.1f} s"
    )
    print_row("compiling it again", f"{again:.1f} s")
    growth, result = peak_growth(program, activations, weights), 4 * 128 * N * 4
    print_row(
        "memory of a first call at 4x128, beyond its result", f"{(growth - result) / 1e6:.1f} MB"
    )

    a, b = torch.randn(4, 8), torch.randn(8, 8)
    tiny = tw.compile(lambda a, b: torch.relu(a @ b), (a, b))
    engines = {"torch": partial(tiny, a, b), "numpy": partial(tiny, a.numpy(), b.numpy())}
    for kind, seconds in race(engines, rounds=5).items():
        print_row(f"a call of relu(a @ b) on 4x8 and 8x8, from {kind}", f"{seconds * 1e6:.1f} µs")


if __name__ == "__main__":
    main()
