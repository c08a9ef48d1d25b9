"""Calls a compiled `mmt.py:mmt` from Python, and prints its error and speed beside eager PyTorch.

python samples/compare_mmt.py mmt.vmfb
"""

import sys
import timeit
from collections.abc import Callable

import torch
from mmt import mmt

import tilewright_runtime

TOLERANCE = 1e-4


def best_milliseconds(function: Callable[..., object], *args: torch.Tensor) -> float:
    return 1e3 * min(timeit.repeat(lambda: function(*args), number=1, repeat=5))


def main(path: str) -> None:
    program = tilewright_runtime.load(path)
    weights = torch.randn(8640, 3200).half()
    print(f"{'rows':>6}{'error':>10}{'Tilewright':>13}{'eager':>13}{'speed-up':>10}")
    for batch, rows in [(4, 128), (1, 16), (1, 1)]:
        args = torch.randn(batch, rows, 3200), weights
        expected = mmt(*args)
        error = float((program(*args) - expected).abs().max() / expected.abs().max())
        ours, eager = best_milliseconds(program, *args), best_milliseconds(mmt, *args)
        label = f"{batch}x{rows}"
        print(f"{label:>6}{error:10.1e}{ours:10.1f} ms{eager:10.1f} ms{eager / ours:9.1f}x")
        if not error < TOLERANCE:
            sys.exit(f"the error is above {TOLERANCE} of the largest result")


if __name__ == "__main__":
    main(sys.argv[1])
