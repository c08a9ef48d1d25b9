"""What `profile` finds in MiniLM, ResNet-50 and SmolLM2, and how well it and the plan add up."""

import argparse
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

import tilewright as tw
import zoo
from harness import milliseconds, print_header, print_machine, print_row
from tilewright.insight.profile import profile
from tilewright_runtime.format.costs import Scope
from tilewright_runtime.tracing.events import TRANSIENTS, memory_change

SMOL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"


def calls() -> Iterator[tuple[str, tw.Program, Sequence[Any]]]:
    for title, name in (("MiniLM", "minilm"), ("ResNet-50", "resnet50")):
        model = zoo.load(name)
        yield (
            title,
            tw.compile(model.module, model.inputs.args, model.inputs.kwargs),
            model.inputs.tensors,
        )
    smol = tw.compile(SMOL)
    for title, positions in [
        ("prompt of 128", np.arange(128)),
        ("step at 200", np.array([200])),
        ("step at 2,000", np.array([2000])),
    ]:
        yield f"SmolLM2, {title}", smol, [np.ones((1, len(positions)), np.int64), positions]


def transient_bytes(program: tw.Program, tensors: Sequence[Any]) -> tuple[int | None, int]:
    """As planned, and as recorded."""
    with tw.trace() as trace:
        program.call_flat(tensors)
    changes = [memory_change(each) for each in trace.events if each.name == TRANSIENTS]
    planned = program.manifest.memory.scopes["cpu"][Scope.TRANSIENT]
    return program.amounts(tensors)(planned), max(accumulate(changes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4)
    seconds = parser.parse_args().seconds
    print_machine("iree-base-runtime")
    titles = ["call, ms", "in dispatches", "of the roofline", "most to gain", "of its roof"]
    print_header(["", *titles, "transient bytes: planned, recorded"])
    for title, program, tensors in calls():
        found = profile(program, tensors, seconds)
        worst, (planned, recorded) = found.kernels[0], transient_bytes(program, tensors)
        print_row(
            title,
            milliseconds(found.seconds),
            f"{sum(each.share for each in found.dispatches):.0%}",
            f"{sum(each.least_seconds or 0 for each in found.dispatches) / found.seconds:.0%}",
            worst.name.partition("_dispatch_")[2].partition("_")[2],
            f"{worst.roofline_share:.0%}",
            f"{planned:,}, {recorded:,}",
        )


if __name__ == "__main__":
    main()
