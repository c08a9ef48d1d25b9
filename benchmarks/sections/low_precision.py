"""Whole models in int8 and bf16, beside OpenVINO with NNCF and ONNX Runtime's quantizers."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

# First, since it turns the peers' telemetry off.
import peers

# isort: split
import nncf
import numpy as np
import openvino

import model_peers
import real_inputs
import tilewright as tw
import zoo
from built_files import Files
from contests import Contest, Metric
from model_peers import Job, Setups
from peers import Call
from results import OURS

_CALIBRATION_EXAMPLES, _EVALUATION_EXAMPLES = 32, 16
# Rounding in every layer stays well below these, and a wrong kernel does not.
_METRICS = {"int8": Metric(0.25, "error"), "bf16": Metric(0.1, "error")}

CASES = ["minilm int8", "resnet50 int8", "mobilenetv2 int8"]
if peers.open_vino_has_bf16():
    CASES += ["minilm bf16", "resnet50 bf16"]

Examples = Sequence[zoo.Inputs]


def contests(case: str, files: Files) -> Iterator[Contest]:
    name, precision = case.split()
    model = zoo.load(name)
    job, args, kwargs = Job(model, files), model.inputs.args, model.inputs.kwargs
    if precision == "int8":
        examples = real_inputs.examples(model, _CALIBRATION_EXAMPLES, for_calibration=True)
        setups = _int8_setups(job, examples)
        builds = {"int8, calibrated": [(x.args, x.kwargs) for x in examples], "int8, no data": None}
    else:
        setups, builds = model_peers.open_vino_setups(job, precision), {precision: None}
    calls = model_peers.working(job, setups)
    unseen = real_inputs.examples(model, _EVALUATION_EXAMPLES, for_calibration=False)
    exact = cache(lambda: np.stack([model.module(*x.args, **x.kwargs)[0] for x in unseen]))

    @cache
    def error(call: Call) -> float:
        results = np.stack([np.asarray(call(*each.tensors)).copy() for each in unseen])
        return float(np.linalg.norm(results - exact()) / np.linalg.norm(exact()))

    def contest(build: str, calibration: Any) -> Contest:
        options = {"precision": precision, "calibration": calibration}
        compile = partial(tw.compile, model.module, args, kwargs, **options)
        program = files.program(f"{name} {build}", compile)
        rivals = {OURS: lambda *tensors: program.call_flat(tensors)[0], **calls}
        engines = {key: partial(call, *unseen[0].tensors) for key, call in rivals.items()}
        title = f"{model.title}, {build}"
        return Contest(title, engines, lambda key: error(rivals[key]), _METRICS[precision])

    for build, calibration in builds.items():
        yield contest(build, calibration)


def _int8_setups(job: Job, examples: Examples) -> Setups:
    def onnx_runtime() -> Call:
        return peers.on_numpy(peers.onnx_runtime(model_peers.int8_onnx_file(job, examples)))

    setups: dict[str, Callable[[], Call]] = {"ONNX Runtime": onnx_runtime}
    for rest in ("f32", "bf16") if peers.open_vino_has_bf16() else ("f32",):
        for origin in ("PyTorch", "ONNX"):
            name = f"OpenVINO: from {origin}, the rest in {rest}"
            setups[name] = partial(_nncf, job, examples, origin, rest)
    return setups


def _nncf(job: Job, examples: Examples, origin: str, rest: str) -> Call:
    """Runs what NNCF makes of the model. `rest` is the precision of what it leaves in floats."""

    def write(path: Path) -> None:
        is_onnx = origin == "ONNX"
        source = model_peers.onnx_file(job, "trace") if is_onnx else model_peers.open_vino_file(job)
        data = nncf.Dataset(examples, lambda each: [x.numpy() for x in each.tensors])
        kind = nncf.ModelType.TRANSFORMER if job.has_attention else None
        floats = openvino.Core().read_model(source)
        model = nncf.quantize(floats, data, model_type=kind, subset_size=len(examples))
        openvino.save_model(model, path, compress_to_fp16=False)

    return peers.on_numpy(peers.open_vino(job.file(f"nncf-{origin}.xml", write), rest))
