"""Tunes whole models, and races the tuned build against the default, ONNX Runtime and OpenVINO."""

import argparse
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import tilewright as tw
import zoo
from harness import milliseconds, print_header, print_machine, print_row, time_over
from model_peers import Job
from models import OURS, Bench

DEFAULT = "Tilewright, default"


def row(bench: Bench, model: zoo.Model, log: Path, budget: str) -> list[str]:
    start, inputs = time.perf_counter(), model.inputs
    tuning = tw.tune(model.module, inputs.args, inputs.kwargs, log=log, budget=budget)
    seconds = time.perf_counter() - start
    print(tuning, file=sys.stderr)
    ours = bench.builds(OURS, model, tuning=log) | bench.builds(DEFAULT, model)
    calls = bench.prepare(Job(model, bench.folder / model.name))
    times, _ = bench.measure(model.name, model, ours, calls)
    ratio = time_over(ours[DEFAULT].engine(inputs), ours[OURS].engine(inputs), bench.rounds)
    default = [milliseconds(times[DEFAULT]), f"{ratio:.2f}"]
    return [
        model.name,
        *bench.cells(times),
        *default,
        f"{seconds:.0f}",
        f"{tuning.outcomes.total()}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=["mobilenet", "minilm", "resnet50"])
    add("--budget", default="280s", help="for each model")
    add("--rounds", type=int, default=24, help="bursts for each engine")
    add(
        "--keep",
        type=Path,
        metavar="DIR",
        help="keeps the logs and the peers' files, and reuses them",
    )
    flags = parser.parse_args()
    print_machine("torch", "onnxruntime", "openvino", "iree-base-compiler")
    with TemporaryDirectory() as scratch:
        bench = Bench(["onnxruntime", "openvino"], flags.rounds, flags.keep or Path(scratch))
        bench.folder.mkdir(parents=True, exist_ok=True)
        own = [DEFAULT, "its time over the tuned", "tuning, s", "candidates"]
        print_header(["ms for one call", *bench.titles, *own])
        for name in flags.models:
            print_row(*row(bench, zoo.load(name), bench.folder / f"{name}.jsonl", flags.budget))
    print("", *(f"- {note}" for note in bench.notes), sep="\n")
    sys.exit(bench.failed)


if __name__ == "__main__":
    main()
