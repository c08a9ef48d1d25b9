"""One file for several CPUs beside a file for each, and the headline job beside each FMA peak."""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import limits
import tilewright as tw
import zoo
from harness import (
    Engine,
    check_answers,
    milliseconds,
    print_header,
    print_machine,
    print_row,
    race,
    time_over,
)
from headline import ROWS, SAMPLE, K, N
from tilewright_runtime.format.variants import obstacle


def rows(
    title: str, model: zoo.Model, flags: argparse.Namespace, flops: float = 0, **options: Any
) -> Iterator[Sequence[str]]:
    """One for each target that runs here. With `flops`, the FMA peak runs too."""
    args, kwargs = model.inputs.args, model.inputs.kwargs
    build = partial(tw.compile, model.module, args, kwargs, **options)
    with torch.no_grad():
        expected = model.module(*args, **kwargs)[0].numpy()

    def engine(program: tw.Program) -> Engine:
        return lambda: program(*args, **kwargs)[0]

    with TemporaryDirectory() as folder:
        combined, alone = Path(folder, "combined.vmfb"), Path(folder, "alone.vmfb")
        (program := build(target=flags.targets)).save(combined)
        for name in [x.target.cpu for x in program.manifest.variants if not obstacle(x.target)]:
            build(target=name).save(alone)
            engines = {
                "combined": engine(tw.load(combined, target=name)),
                "alone": engine(tw.load(alone)),
            }
            check_answers(engines, expected)
            times = race(
                engines | ({"peak": limits.fma_peak(flops, name)} if flops else {}), flags.rounds
            )
            yield (
                title,
                f"{name}{', chosen' if name == program.target else ''}",
                *(milliseconds(times[each]) for each in engines),
                f"{time_over(engines['combined'], engines['alone'], flags.rounds):.2f}",
                f"{combined.stat().st_size / alone.stat().st_size:.3f}",
                f"{times['peak'] / times['alone']:.0%} of {flops / times['peak'] / 1e9:.0f}"
                if flops
                else "-",
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["mobilenet", "minilm", "resnet50"])
    parser.add_argument("--targets", default="x86-64-v3,x86-64-v4,znver4")
    parser.add_argument(
        "--rounds", type=int, default=16, help="bursts for each engine, and seconds of pairs"
    )
    flags = parser.parse_args()
    print_machine("iree-base-compiler")
    ratios = ["time over alone", "file over alone", "alone: of the FMA peak, GFLOP/s"]
    print_header(["ms for one call", "target", "combined", "alone", *ratios])
    activations = torch.randn(*ROWS[0], K)
    headline = zoo.Model("mmt", SAMPLE["ConstantMmt"](N, K), zoo.Inputs((activations,)))
    dynamic = (dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC),)
    flops = 2.0 * activations.numel() * N
    for row in rows("headline mmt", headline, flags, flops, dynamic_shapes=dynamic):
        print_row(*row)
    for name in flags.models:
        for row in rows(name, zoo.load(name), flags):
            print_row(*row)


if __name__ == "__main__":
    main()
