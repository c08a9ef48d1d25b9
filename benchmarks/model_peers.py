"""The ways in which each peer can run a whole model. A race keeps the fastest that is right."""

import contextlib
import io
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

# First, since it turns the peers' telemetry off.
import iree_peer
import peers

# isort: split
import openvino
import torch
from iree.compiler.extras.fx_importer import FxImporter
from onnxruntime.transformers.optimizer import optimize_model
from torch._decomp import get_decompositions

import zoo
from peers import Call

# IREE has lowerings of its own for these, which PyTorch's default table would bypass.
_WHOLE_FOR_IREE = ("scaled_dot_product_attention", "adaptive_avg_pool2d", "linear", "matmul")
_NOT_IN_IREE = ("_native_batch_norm_legit_no_training", "_native_batch_norm_legit")
# At O3, a layer norm exceeds the default.
_IREE_STACK = "--iree-llvmcpu-stack-allocation-limit=131072"


class Unavailable(Exception):
    """A set-up does not work for this model."""


class Flat(torch.nn.Module):
    """Tensors in and tensors out, which every exporter understands."""

    def __init__(self, model: zoo.Model) -> None:
        super().__init__()
        self.model, self._keywords = model.module, list(model.inputs.kwargs)
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        first, *rest = tensors
        return self.model(first, **dict(zip(self._keywords, rest, strict=True))).to_tuple()


@dataclass(frozen=True)
class Job:
    model: zoo.Model
    folder: Path
    """Holds this job's exported files. One that is already there is used again."""
    dynamic_axes: Sequence[int] = ()
    """Of every input."""
    precision: str = "f32"

    def file(self, name: str, write: Callable[[Path], object]) -> Path:
        """A failure is kept too. To try again, delete its `.failed` file."""
        path, failure = self.folder / name, self.folder / f"{name}.failed"
        if not path.exists() and not failure.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                with _quiet():
                    write(path)
            except BaseException as error:
                path.unlink(missing_ok=True)
                if not isinstance(error, Exception):
                    raise
                failure.write_text(summary(error))
        if not path.exists():
            raise Unavailable(failure.read_text())
        return path

    @property
    def has_attention(self) -> bool:
        return hasattr(self.model.module.config, "num_attention_heads")

    @property
    def dynamic_shapes(self) -> Any:
        """Of `Flat`, as `torch.export` takes them."""
        axes = dict.fromkeys(self.dynamic_axes, torch.export.Dim.DYNAMIC)
        return (tuple(axes for _ in self.model.inputs.tensors),) if axes else None


def summary(error: BaseException) -> str:
    """IREE's first diagnostic, OpenVINO's list of operators, or else the first line."""
    text = str(error).strip() or type(error).__name__
    found = re.search(r"error: (.*)", text) or re.search(r"Summary:\n-- (.*)", text)
    return (found[1] if found else text.splitlines()[0])[:200]


def _eager(job: Job) -> Call:
    return _inferring(Flat(job.model))


def _inductor(job: Job) -> Call:
    torch.compiler.reset()
    # Dynamo reads this setting too, so an option of the backend is not enough. Even a dynamic job
    # gets a graph for each shape, which is Inductor's fastest.
    call = _inferring(torch.compile(Flat(job.model), dynamic=False))
    seen: set[torch.Size] = set()

    def frozen(*tensors: torch.Tensor) -> Any:
        if tensors[0].shape in seen:
            return call(*tensors)
        seen.add(tensors[0].shape)
        with torch._inductor.config.patch(freezing=True):
            return call(*tensors)

    return frozen


def _inferring(module: Call) -> Call:
    return torch.no_grad()(lambda *tensors: module(*tensors)[0])


def onnx_file(job: Job, exporter: str) -> Path:
    tensors = job.model.inputs.tensors
    names = [f"input{position}" for position in range(len(tensors))]
    save = partial(torch.onnx.export, Flat(job.model), tensors, input_names=names)

    def export(path: Path) -> None:
        """Attention is one operator from this opset on."""
        save(path, opset_version=23, dynamic_shapes=job.dynamic_shapes, external_data=False)

    def trace(path: Path) -> None:
        """With attention spelled out, which is the form that ONNX Runtime's optimizer knows."""
        module, axes = job.model.module, {axis: f"size{axis}" for axis in job.dynamic_axes}
        usual = module.config._attn_implementation
        module.set_attn_implementation("eager")
        try:
            save(path, opset_version=17, dynamic_axes=dict.fromkeys(names, axes), dynamo=False)
        finally:
            module.set_attn_implementation(usual)

    return job.file(f"{exporter}.onnx", {"export": export, "trace": trace}[exporter])


def _onnx_runtime(job: Job, exporter: str) -> Call:
    return on_numpy(peers.onnx_runtime(onnx_file(job, exporter)))


def _onnx_runtime_fused(job: Job, exporter: str) -> Call:
    return on_numpy(peers.onnx_runtime(fused_onnx_file(job, exporter)))


def fused_onnx_file(job: Job, exporter: str) -> Path:
    """After the offline optimizer for transformers, which fuses attention, GELU and norms."""
    config = job.model.module.config

    def write(path: Path) -> None:
        kind = "bert" if job.model.inputs.kwargs else "vit"
        source = str(onnx_file(job, exporter))
        sizes = config.num_attention_heads, config.hidden_size
        fused = optimize_model(source, kind, *sizes, opt_level=0)  # the session does the rest
        fused.save_model_to_file(str(path))

    return job.file(f"{exporter}-fused.onnx", write)


def _open_vino_from_onnx(job: Job, exporter: str) -> Call:
    return on_numpy(peers.open_vino(onnx_file(job, exporter), job.precision))


def _open_vino_from_torch(job: Job) -> Call:
    return on_numpy(peers.open_vino(open_vino_file(job), job.precision))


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


def _stock_iree(job: Job, flags: str) -> Call:
    def write_source(path: Path) -> None:
        program = torch.export.export(
            Flat(job.model), job.model.inputs.tensors, dynamic_shapes=job.dynamic_shapes
        )
        table = torch.export.default_decompositions()
        for name in _WHOLE_FOR_IREE:
            table.pop(getattr(torch.ops.aten, name).default)
        table.update(get_decompositions([getattr(torch.ops.aten, name) for name in _NOT_IN_IREE]))
        program = program.run_decompositions(table)
        program.state_dict.update(program.constants)  # the importer seeks all buffers there
        importer = FxImporter()
        importer.import_frozen_program(program, import_symbolic_shape_expressions=True)
        with path.open("wb") as file:
            importer.module.operation.write_bytecode(file)

    def write(path: Path) -> None:
        source = job.file("torch.mlirbc", write_source).read_bytes()
        path.write_bytes(
            iree_peer.iree_binary(source, [*iree_peer.IREE_FLAG_SETS[flags], _IREE_STACK])
        )

    return iree_peer.iree_call(job.file(f"{flags.replace(' ', '-')}.vmfb", write).read_bytes())


def on_numpy(call: Call) -> Call:
    return lambda *tensors: call(*[each.numpy() for each in tensors])


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Exporters report their progress, which would end up in the table."""
    logging.disable(logging.WARNING)
    try:
        with torch.no_grad(), warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


TITLES = {
    "eager": "eager",
    "inductor": "torch.compile",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "iree": "stock IREE",
}


def setups(peer: str, job: Job) -> Mapping[str, Callable[[], Call]]:
    """By name. Each makes a call from the model's input tensors to its first result."""
    exporters = ["trace", "export"] if job.has_attention else ["trace"]
    if peer == "onnxruntime":
        plain = {way: partial(_onnx_runtime, job, way) for way in exporters}
        fused = {f"{way}, fused": partial(_onnx_runtime_fused, job, way) for way in exporters}
        return plain | fused if job.has_attention else plain
    if peer == "openvino":
        ways = {f"from ONNX, {way}": partial(_open_vino_from_onnx, job, way) for way in exporters}
        return ways | {"from PyTorch": partial(_open_vino_from_torch, job)}
    if peer == "iree":
        return {flags: partial(_stock_iree, job, flags) for flags in iree_peer.IREE_FLAG_SETS}
    return {"default": partial({"eager": _eager, "inductor": _inductor}[peer], job)}
