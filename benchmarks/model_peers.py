"""The set-ups in which each peer can run a whole model. A race keeps the fastest of each."""

import contextlib
import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

# First, since it turns the peers' telemetry off.
import peers

# isort: split
import numpy as np
import onnx
import openvino
import torch
from onnxruntime import quantization
from onnxruntime.transformers.optimizer import optimize_model

import zoo
from built_files import Files
from peers import Call

Setups = Mapping[str, Callable[[], Call]]
"""Functions by engine name, which each make a call from the input tensors to the first result."""


class Flat(torch.nn.Module):
    """A wrapper that takes and returns only tensors, which every exporter understands."""

    def __init__(self, model: zoo.Model) -> None:
        super().__init__()
        self.model, self._keywords = model.module, list(model.inputs.kwargs)
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        first, *rest = tensors
        return self.model(first, **dict(zip(self._keywords, rest, strict=True))).to_tuple()


@dataclass(frozen=True)
class Job:
    """A model that the peers are to run."""

    model: zoo.Model
    files: Files
    dynamic_axes: Sequence[int] = ()
    """The axes that are dynamic in every input."""

    def file(self, name: str, write: Callable[[Path], object]) -> Path:
        kind = "dynamic" if self.dynamic_axes else "static"
        with _quiet():
            return self.files.other(f"{self.model.name} {kind} {name}", write)

    @property
    def has_attention(self) -> bool:
        return hasattr(self.model.module.config, "num_attention_heads")

    @property
    def exporters(self) -> list[str]:
        """The ways to write ONNX that are worth a try. They differ in how they write attention."""
        return ["trace", "export"] if self.has_attention else ["trace"]

    @property
    def dynamic_shapes(self) -> Any:
        """The dynamic shapes of `Flat`, as `torch.export` takes them."""
        axes = dict.fromkeys(self.dynamic_axes, torch.export.Dim.DYNAMIC)
        return (tuple(axes for _ in self.model.inputs.tensors),) if axes else None


def working(job: Job, setups: Setups) -> dict[str, Call]:
    """Makes and tries each set-up. Some may fail for a model, but not all those of one peer."""
    calls = {}
    for name, make in setups.items():
        try:
            (call := make())(*job.model.inputs.tensors)
        except ImportError:
            raise
        except Exception as error:
            reason = " ".join(str(error).split())[:300]
            print(f"{job.model.name}: {name} does not work: {reason}", file=sys.stderr)
        else:
            calls[name] = call
    for peer in {name.partition(": ")[0] for name in setups}:
        if not any(name.startswith(peer) for name in calls):
            raise RuntimeError(f"no set-up of {peer} works for {job.model.name}")
    return calls


def pytorch_setups(job: Job) -> Setups:
    return {"eager": partial(_first_result, Flat(job.model)), "Inductor": partial(_inductor, job)}


def runtime_setups(job: Job) -> Setups:
    def session(source: Callable[[Job, str], Path], exporter: str) -> Call:
        return peers.on_numpy(peers.onnx_runtime(source(job, exporter)))

    sources = {"plain": onnx_file} | ({"fused": fused_onnx_file} if job.has_attention else {})
    setups = {
        f"ONNX Runtime: {exporter}, {form}": partial(session, source, exporter)
        for exporter in job.exporters
        for form, source in sources.items()
    }
    return {**setups, **open_vino_setups(job, "f32")}


def open_vino_setups(job: Job, precision: str) -> Setups:
    def request(source: Callable[[], Path]) -> Call:
        return peers.on_numpy(peers.open_vino(source(), precision))

    sources = {f"ONNX, {each}": partial(onnx_file, job, each) for each in job.exporters}
    sources["PyTorch"] = partial(open_vino_file, job)
    return {f"OpenVINO: from {name}": partial(request, each) for name, each in sources.items()}


def onnx_file(job: Job, exporter: str) -> Path:
    tensors = job.model.inputs.tensors
    names = [f"input{position}" for position in range(len(tensors))]
    save = partial(torch.onnx.export, Flat(job.model), tensors, input_names=names)

    def export(path: Path) -> None:
        """Exports to the first opset in which attention is one operator."""
        save(path, opset_version=23, dynamic_shapes=job.dynamic_shapes, external_data=False)

    def trace(path: Path) -> None:
        """Spells attention out, which is the form that ONNX Runtime's optimizer knows."""
        module, axes = job.model.module, {axis: f"size{axis}" for axis in job.dynamic_axes}
        usual = module.config._attn_implementation
        module.set_attn_implementation("eager")
        try:
            save(path, opset_version=17, dynamic_axes=dict.fromkeys(names, axes), dynamo=False)
        finally:
            module.set_attn_implementation(usual)

    return job.file(f"{exporter}.onnx", {"export": export, "trace": trace}[exporter])


def fused_onnx_file(job: Job, exporter: str) -> Path:
    """Returns the file after the optimizer for transformers has fused attention, GELU and norms."""
    config = job.model.module.config

    def write(path: Path) -> None:
        kind = "bert" if job.model.inputs.kwargs else "vit"
        source = str(onnx_file(job, exporter))
        sizes = config.num_attention_heads, config.hidden_size
        fused = optimize_model(source, kind, *sizes, opt_level=0)  # the session does the rest
        fused.save_model_to_file(str(path))

    return job.file(f"{exporter}-fused.onnx", write)


def int8_onnx_file(job: Job, examples: Sequence[zoo.Inputs] = ()) -> Path:
    """Quantizes a transformer dynamically and another model statically, as ONNX Runtime advises."""
    # Without VNNI its products saturate, unless the weights give up a bit.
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
            source = fused_onnx_file(job, "trace")
            quantization.quantize_dynamic(source, path, extra_options=hint, **settings)
            return
        quantization.quant_pre_process(onnx_file(job, "trace"), path)
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(path, path, Reader(), activation_type=unsigned, **settings)

    return job.file("int8.onnx", write)


def open_vino_file(job: Job) -> Path:
    def write(path: Path) -> None:
        tensors = job.model.inputs.tensors
        shapes = [
            [-1 if axis in job.dynamic_axes else size for axis, size in enumerate(each.shape)]
            for each in tensors
        ]
        converted = openvino.convert_model(Flat(job.model), example_input=tensors, input=shapes)
        openvino.save_model(converted, path, compress_to_fp16=False)

    return job.file("openvino.xml", write)


def _inductor(job: Job) -> Call:
    """Compiles with frozen weights. Dynamo reads that setting too, so it is no mere option."""
    torch.compiler.reset()
    call = _first_result(torch.compile(Flat(job.model), dynamic=False))
    with torch._inductor.config.patch(freezing=True):
        call(*job.model.inputs.tensors)
    return call


def _first_result(module: Call) -> Call:
    return lambda *tensors: module(*tensors)[0]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences the exporters' reports of their progress."""
    logging.disable(logging.WARNING)
    try:
        with torch.no_grad(), warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
