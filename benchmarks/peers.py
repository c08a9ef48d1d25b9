"""ONNX Runtime and OpenVINO, each set up to be as fast as it can at f32."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the library loads
# ruff: noqa: E402
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO then uses a stub

import numpy as np
import onnx
import onnxruntime
import openvino
import torch
from onnx import TensorProto, helper, numpy_helper

from harness import Engine
from limits import CPUS

Call = Callable[..., Any]
Shape = Sequence[int | str]

onnxruntime.disable_telemetry_events()


def engines(model: bytes, arrays: Sequence[np.ndarray]) -> dict[str, Engine]:
    """Returns a call of an ONNX model with these arguments, in each of the two runtimes."""
    return {
        "ONNX Runtime": partial(onnx_runtime(model), *arrays),
        "OpenVINO": partial(open_vino(model), *arrays),
    }


def on_numpy(call: Call) -> Call:
    """Wraps a call that takes numpy arrays, so that it takes torch tensors."""
    return lambda *tensors: call(*[each.numpy() for each in tensors])


def onnx_module(
    module: torch.nn.Module, args: Sequence[torch.Tensor], opset_version: int = 17, **options: Any
) -> bytes:
    file = io.BytesIO()
    torch.onnx.export(
        module, tuple(args), file, opset_version=opset_version, dynamo=False, **options
    )
    return file.getvalue()


def onnx_matmul(lhs: Shape, rhs: Shape | np.ndarray) -> bytes:
    """Returns a model of `a @ b` in f32. An array is a constant `b`, which the graph may widen."""
    inputs = [helper.make_tensor_value_info("a", TensorProto.FLOAT, lhs)]
    nodes, constants = [helper.make_node("MatMul", ["a", "b"], ["y"])], []
    if not isinstance(rhs, np.ndarray):
        inputs.append(helper.make_tensor_value_info("b", TensorProto.FLOAT, rhs))
    elif rhs.dtype == np.float32:
        constants = [numpy_helper.from_array(rhs, "b")]
    else:
        constants = [numpy_helper.from_array(rhs, "narrow")]
        nodes.insert(0, helper.make_node("Cast", ["narrow"], ["b"], to=TensorProto.FLOAT))
    result = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "matmul", inputs, [result], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    return onnx.shape_inference.infer_shapes(model).SerializeToString()


def onnx_runtime(model: bytes | Path) -> Call:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = len(CPUS)
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]


def open_vino(model: bytes | Path, precision: str = "f32") -> Call:
    # Without the hint it computes in bf16 where the CPU has that.
    settings = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY"}
    core = openvino.Core()
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda *arrays: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


def open_vino_has_bf16() -> bool:
    """Tells whether OpenVINO can use bf16 here. If not, it accepts the hint and computes in f32."""
    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
