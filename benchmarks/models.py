"""Whole models beside eager PyTorch, torch.compile, ONNX Runtime, OpenVINO and stock IREE."""

import argparse
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

import model_peers
import peers
import tilewright as tw
import zoo
from harness import (
    TOLERANCE,
    Engine,
    milliseconds,
    print_header,
    print_machine,
    print_row,
    race,
    relative_error,
)
from model_peers import TITLES, Job
from peers import Call

OURS, STATIC = "Tilewright", "Tilewright, static"
COSTS = ["compile, s", "load, s", "file over weights"]
# Rounding to 8 bits in every layer stays well below this, and a wrong kernel does not.
_BF16_TOLERANCE = 0.1
_SENTENCES = [(1, 16), (1, 128), (8, 200)]
_IMAGES = [(1, 224), (4, 224), (1, 320)]


@dataclass(frozen=True)
class Build:
    program: tw.Program
    costs: list[str]

    def engine(self, inputs: zoo.Inputs) -> Engine:
        return lambda: self.program(*inputs.args, **inputs.kwargs)[0]


def build(model: zoo.Model, **options: Any) -> Build:
    start = time.perf_counter()
    program = tw.compile(model.module, model.inputs.args, model.inputs.kwargs, **options)
    compiling = time.perf_counter() - start
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.vmfb")
        program.save(path)
        start = time.perf_counter()
        program = tw.load(path)
        loading = time.perf_counter() - start
        size = path.stat().st_size / model.weight_bytes
    return Build(program, [f"{compiling:.1f}", f"{loading:.2f}", f"{size:.2f}"])


@dataclass
class Bench:
    peers: Sequence[str]
    rounds: int
    folder: Path
    notes: list[str] = field(default_factory=list)
    failed: bool = False
    """Whether Tilewright refused a model, or gave a wrong answer."""

    def prepare(self, job: Job) -> dict[tuple[str, str], Call]:
        calls = {}
        for peer in self.peers:
            for setup, make in model_peers.setups(peer, job).items():
                try:
                    calls[peer, setup] = make()
                except Exception as error:
                    self._note(job.model.name, peer, setup, model_peers.summary(error))
        return calls

    def measure(
        self,
        title: str,
        model: zoo.Model,
        ours: Mapping[str, Build],
        calls: Mapping[tuple[str, str], Call],
        tolerance: float = TOLERANCE,
    ) -> tuple[dict[str, float], dict[str, float]]:
        """Seconds and errors, of our builds and of each peer's fastest set-up that is right."""
        inputs = model.inputs
        with torch.no_grad():
            expected = model.module(*inputs.args, **inputs.kwargs)[0].numpy()
        engines = {name: each.engine(inputs) for name, each in ours.items()}
        errors = {name: relative_error(engine(), expected) for name, engine in engines.items()}
        for name, error in errors.items():
            if not error <= tolerance:
                self.fail(title, f"{name} is wrong by {error:.1e} of the result's scale")
                del engines[name]
        for peer in self.peers:
            setups = {
                way: partial(call, *inputs.tensors)
                for (of, way), call in calls.items()
                if of == peer
            }
            if best := self._best(title, peer, setups, expected, tolerance):
                engines[peer], errors[peer] = best, relative_error(best(), expected)
        return race(engines, self.rounds), errors

    def builds(self, name: str, model: zoo.Model, **options: Any) -> dict[str, Build]:
        try:
            return {name: build(model, **options)}
        except tw.Error as error:
            self.fail(model.name, f"{name} cannot compile it: {error}")
            return {}

    def fail(self, title: str, reason: str) -> None:
        self.notes.append(f"{title}: {reason}")
        self.failed = True

    def cells(self, times: Mapping[str, float]) -> list[str]:
        """Our time, the peers' times, and our speed over the fastest of them."""
        best = min((times[peer] for peer in self.peers if peer in times), default=None)
        return [
            *(_time(times, name) for name in (OURS, *self.peers)),
            _ratio(best, times.get(OURS)),
        ]

    @property
    def titles(self) -> list[str]:
        return [OURS, *(TITLES[peer] for peer in self.peers), "our speed over the fastest"]

    def _best(
        self,
        title: str,
        peer: str,
        setups: Mapping[str, Engine],
        expected: np.ndarray,
        tolerance: float,
    ) -> Engine | None:
        right = {}
        for setup, engine in setups.items():
            try:
                error = relative_error(engine(), expected)
            except Exception as failure:
                self._note(title, peer, setup, model_peers.summary(failure))
                continue
            if error <= tolerance:
                right[setup] = engine
            else:
                self._note(title, peer, setup, f"wrong by {error:.1e} of the result's scale")
        if len(right) <= 1:
            return next(iter(right.values()), None)
        heat = race(right, rounds=min(self.rounds, 3))
        best = min(heat, key=heat.__getitem__)
        self._note(title, peer, best, "its fastest set-up")
        return right[best]

    def _note(self, title: str, peer: str, setup: str, text: str) -> None:
        self.notes.append(f"{title}: {TITLES[peer]} ({setup}): {text}")


def static_rows(bench: Bench, model: zoo.Model) -> Iterator[list[str]]:
    ours = bench.builds(OURS, model)
    calls = bench.prepare(Job(model, bench.folder / model.name))
    times, _ = bench.measure(model.name, model, ours, calls)
    yield [model.name, *bench.cells(times), *_costs(ours)]


def dynamic_rows(bench: Bench, model: zoo.Model) -> Iterator[list[str]]:
    """One artifact for all sizes. A text model meets the peers' dynamic builds too."""
    is_text = bool(model.inputs.kwargs)
    make, sizes, axes = (
        (zoo.tokens, _SENTENCES, (0, 1)) if is_text else (zoo.images, _IMAGES, (0, 2, 3))
    )
    traced = replace(model, inputs=make(2, sizes[1][1]))  # export takes a size of 1 as static
    dynamic = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    ours = bench.builds(OURS, traced, dynamic_shapes=[dynamic for _ in traced.inputs.tensors])
    job = Job(traced, bench.folder / f"{model.name}-dynamic", axes)
    calls = bench.prepare(job) if is_text else {}
    for size in sizes:
        sized = replace(model, inputs=make(*size))
        title = f"{model.name}, {'x'.join(map(str, sized.inputs.args[0].shape))}"
        times, _ = bench.measure(title, sized, ours | bench.builds(STATIC, sized), calls)
        slowdown = _ratio(times.get(OURS), times.get(STATIC))
        yield [title, *bench.cells(times), _time(times, STATIC), slowdown, *_costs(ours)]


def bf16_rows(bench: Bench, model: zoo.Model) -> Iterator[list[str]]:
    ours = bench.builds(OURS, model, precision="bf16")
    calls = bench.prepare(Job(model, bench.folder / model.name, precision="bf16"))
    times, errors = bench.measure(model.name, model, ours, calls, _BF16_TOLERANCE)
    both = [f"{errors[name]:.1e}" if name in errors else "-" for name in (OURS, "openvino")]
    yield [model.name, *bench.cells(times), *both, *_costs(ours)]


def _time(times: Mapping[str, float], name: str) -> str:
    return milliseconds(times[name]) if name in times else "-"


def _ratio(a: float | None, b: float | None) -> str:
    return f"{a / b:.2f}" if a and b else "-"


def _costs(ours: Mapping[str, Build]) -> list[str]:
    return ours[OURS].costs if ours else ["-"] * len(COSTS)


def _peer_names(text: str) -> list[str]:
    names = [] if text == "none" else text.split(",")
    if not set(names) <= set(TITLES):
        raise argparse.ArgumentTypeError(f"expected none, or some of {','.join(TITLES)}")
    return names


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", help=f"all, or of {', '.join(zoo.MODELS)}; default: the first two")
    add("--rounds", type=int, default=12, help="bursts for each engine")
    add("--peers", type=_peer_names, default=list(TITLES), help=f"none, or of {','.join(TITLES)}")
    add("--keep", type=Path, metavar="DIR", help="keeps the peers' files here, and reuses them")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--dynamic", action="store_true", help="one artifact for several sizes")
    mode.add_argument(
        "--precision", choices=["exact", "bf16"], help="bf16 races OpenVINO's bf16 alone"
    )
    flags = parser.parse_args()
    flags.models = list(zoo.MODELS) if flags.models == ["all"] else flags.models
    if unknown := set(flags.models) - set(zoo.MODELS):
        parser.error(f"unknown model {min(unknown)}; expected one of {', '.join(zoo.MODELS)}")
    if flags.dynamic and "whisper" in flags.models:
        parser.error("whisper takes one length only, so it has no dynamic build")
    return flags


def main() -> None:
    flags = parse_flags()
    print_machine("torch", "onnxruntime", "openvino", "iree-base-compiler", "transformers")
    with TemporaryDirectory() as scratch:
        bench = Bench(flags.peers, flags.rounds, flags.keep or Path(scratch))
        rows, extra = static_rows, []
        if flags.dynamic:
            rows, extra = dynamic_rows, [STATIC, "our time over static"]
        elif flags.precision == "bf16":
            rows, extra = bf16_rows, ["our error", "OpenVINO's error"]
            bench.peers = [peer for peer in bench.peers if peer == "openvino"]
            if not peers.open_vino_has_bf16():
                bench.notes.append("This CPU has no bf16 instructions: OpenVINO falls back to f32.")
        print_header(["ms for one call", *bench.titles, *extra, *COSTS])
        for name in flags.models or list(zoo.MODELS)[:2]:
            for row in rows(bench, zoo.load(name)):
                print_row(*row)
    print("", *(f"- {note}" for note in bench.notes), sep="\n")
    sys.exit(bench.failed)


if __name__ == "__main__":
    main()
