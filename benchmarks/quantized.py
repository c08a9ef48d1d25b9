"""Whole models in int8, beside OpenVINO with NNCF and ONNX Runtime's quantizers."""

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

# First, since it turns the peers' telemetry off.
import peers

# isort: split
import nncf
import numpy as np
import onnx
import openvino
import torch
from onnxruntime import quantization

import model_peers
import real_inputs
import tilewright as tw
import zoo
from harness import milliseconds, print_header, print_machine, print_row, race
from model_peers import Job
from peers import Call

CALIBRATED, NO_DATA = "Tilewright, calibrated", "Tilewright, no data"
_CALIBRATION_EXAMPLES, _EVALUATION_EXAMPLES = 32, 16

Examples = Sequence[zoo.Inputs]


def ours(job: Job, examples: Examples | None) -> Call:
    inputs = job.model.inputs
    calibration = [(x.args, x.kwargs) for x in examples] if examples else None
    program = tw.compile(
        job.model.module, inputs.args, inputs.kwargs, precision="int8", calibration=calibration
    )
    return lambda *tensors: program.call_flat(tensors)[0]


def traced(job: Job) -> Path:
    return model_peers.onnx_file(job, "trace")


def open_vino(job: Job, examples: Examples, source: Callable[[Job], Path], rest: str) -> Call:
    """`rest` is the precision of what NNCF leaves in floats."""

    def write(path: Path) -> None:
        floats = openvino.Core().read_model(source(job))
        data = nncf.Dataset(examples, lambda each: [x.numpy() for x in each.tensors])
        kind = nncf.ModelType.TRANSFORMER if job.has_attention else None
        model = nncf.quantize(floats, data, model_type=kind, subset_size=len(examples))
        openvino.save_model(model, path, compress_to_fp16=False)

    path = job.file(f"nncf-{source.__name__}.xml", write)
    return model_peers.on_numpy(peers.open_vino(path, rest))


def onnx_runtime(job: Job, examples: Examples) -> Call:
    """Without VNNI its products saturate, unless the weights give up a bit."""
    is_narrow = "vnni" not in Path("/proc/cpuinfo").read_text()
    settings = {"per_channel": True, "reduce_range": is_narrow}

    class Reader(quantization.CalibrationDataReader):
        pending = iter(examples)

        def get_next(self) -> dict[str, np.ndarray] | None:
            each = next(self.pending, None)
            return {f"input{at}": x.numpy() for at, x in enumerate(each.tensors)} if each else None

    def write(path: Path) -> None:
        if job.has_attention:
            hint = {"DefaultTensorType": onnx.TensorProto.FLOAT}
            source = model_peers.fused_onnx_file(job, "trace")
            quantization.quantize_dynamic(source, path, extra_options=hint, **settings)
            return
        quantization.quant_pre_process(traced(job), path)
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(path, path, Reader(), activation_type=unsigned, **settings)

    return model_peers.on_numpy(peers.onnx_runtime(job.file("int8.onnx", write)))


def rows(job: Job, rounds: int) -> Iterator[list[str]]:
    model = job.model
    examples = real_inputs.examples(model, _CALIBRATION_EXAMPLES, for_calibration=True)
    unseen = real_inputs.examples(model, _EVALUATION_EXAMPLES, for_calibration=False)
    makers: dict[str, Callable[[], Call]] = {
        CALIBRATED: partial(ours, job, examples),
        NO_DATA: partial(ours, job, None),
        "ONNX Runtime": partial(onnx_runtime, job, examples),
    }
    for rest in ("f32", "bf16")[: 1 + peers.open_vino_has_bf16()]:
        for origin, source in (("PyTorch", model_peers.open_vino_file), ("ONNX", traced)):
            makers[f"NNCF and {rest}, from {origin}"] = partial(
                open_vino, job, examples, source, rest
            )
    calls, costs = {}, {}
    for name, make in makers.items():
        start = time.perf_counter()
        try:
            calls[name] = make()
        except model_peers.Unavailable as reason:
            print(f"{model.name}: {name}: {reason}", file=sys.stderr)
        costs[name] = f"{time.perf_counter() - start:.0f}" if name in (CALIBRATED, NO_DATA) else ""
    with torch.no_grad():
        exact = np.stack([model.module(*x.args, **x.kwargs)[0] for x in unseen])
    times = race({name: partial(x, *unseen[0].tensors) for name, x in calls.items()}, rounds)
    best = min(x for name, x in times.items() if name not in (CALIBRATED, NO_DATA))
    for name, call in calls.items():
        results = np.stack([np.asarray(call(*each.tensors)).copy() for each in unseen])
        error = np.linalg.norm(results - exact) / np.linalg.norm(exact)
        speed = f"{best / times[name]:.2f}"
        yield [model.name, name, milliseconds(times[name]), speed, f"{error:.1%}", costs[name]]


def main() -> None:
    names = [name for name in zoo.MODELS if name != "whisper"]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=names[:2], help=f"of {', '.join(names)}")
    add("--rounds", type=int, default=8, help="bursts for each engine")
    add("--keep", type=Path, metavar="DIR", help="keeps the peers' files here, and reuses them")
    flags = parser.parse_args()
    if unknown := set(flags.models) - set(names):
        parser.error(f"unknown model {min(unknown)}; expected one of {', '.join(names)}")
    print_machine("torch", "onnxruntime", "openvino", "nncf")
    print_header(["model", "engine", "ms", "speed over the faster peer", "error", "compile, s"])
    with TemporaryDirectory() as scratch:
        for name in flags.models:
            job = Job(zoo.load(name), (flags.keep or Path(scratch)) / name)
            for row in rows(job, flags.rounds):
                print_row(*row)


if __name__ == "__main__":
    main()
