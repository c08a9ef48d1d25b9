"""ONNX Runtime and OpenVINO, each set up to be as fast as it can at f32."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the library loads
# ruff: noqa: E402
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO then uses a stub

import numpy as np
import onnx
import onnxruntime
import openvino
from onnx import TensorProto, helper, numpy_helper

from limits import CPUS

Call = Callable[..., Any]
Shape = Sequence[int | str]

onnxruntime.disable_telemetry_events()


def onnx_matmul(lhs: Shape, rhs: Shape | np.ndarray) -> bytes:
    """`a @ b` in f32. An array is a constant `b`, and is cast in the graph if it is narrower."""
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
    """Without it, OpenVINO accepts the bf16 hint and computes in f32."""
    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
