"""The cache's key: a digest of everything that decides what a graph compiles to.

Only values of known kinds are described. Anything else may hide behaviour, as a user's function or
operator does behind its name, and leaves the graph without a key.
"""

import enum
import hashlib
import sys
import types
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node

from tilewright.dynamo.fingerprint import fingerprint
from tilewright.frontend.custom_operators import REGISTERED
from tilewright.toolchain.resolve_targets import resolve_target

_PLAIN = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, np.float64),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_BUILT_IN_MODULES = ("torch", "_operator", "math", "builtins")
_TORCH_SOURCES = f"{Path(torch.__file__).parent}/"
_NAMESPACES = ("aten", "prims", "quantized_decomposed")
# These higher-order operators take their bodies as graphs. Others may use a process-wide table.
_CONTROL_FLOW = (
    *("cond", "while_loop", "scan", "map_impl", "wrap", "invoke_subgraph"),
    *("autograd_function_apply", "tag_activation_checkpoint"),
)
_OPTIONS_WITHOUT_EFFECT = ("threads", "timeout")
# A hit would write no dumps, and a tuning log is a file that can change under its name.
_OPTIONS_THAT_BYPASS = ("dump_dir", "print_ir_after_all", "print_ir_after", "tuning")


class _Opaque(Exception):
    pass


def graph_key(module: GraphModule, inputs: Any, options: Mapping[str, Any]) -> str | None:
    """Returns the graph's key, or None if uncacheable. Tensors in `inputs` count by value."""
    compiler = fingerprint()
    if compiler is None or any(options.get(name) for name in _OPTIONS_THAT_BYPASS):
        return None
    if any(each.namespace in _NAMESPACES for each in REGISTERED):  # user code replaces a built-in
        return None
    chosen = sorted(item for item in options.items() if item[0] not in _OPTIONS_WITHOUT_EFFECT)
    target = repr(resolve_target(options.get("target") or "host"))
    try:
        described = _describe([compiler, target, chosen, _torch_state(), module, inputs])
    except _Opaque:
        return None
    return digest(described)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _torch_state() -> list[Any]:
    """Lists the global settings of PyTorch that affect export and constant folding."""
    if torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack():
        raise _Opaque
    return [
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        *((torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in ("cpu", "cuda")),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.mkldnn.enabled,
        torch.backends.mkldnn.matmul.fp32_precision,
        torch.backends.mkldnn.conv.fp32_precision,
        torch.backends.cuda.flash_sdp_enabled(),  # despite their module, these apply to the CPU
        torch.backends.cuda.math_sdp_enabled(),
        torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed(),
    ]


def _describe(value: Any) -> Any:
    """Describes a value as nested lists of strings. Raises `_Opaque` for an unknown kind."""
    if type(value) in _PLAIN:
        return [type(value).__name__, repr(value)]
    match value:
        case Node():
            return ["node", value.name]
        case tuple() | list():
            return [type(value).__name__, *map(_describe, value)]
        case dict():
            return ["dict", *map(_describe, value.items())]
        case slice():
            return ["slice", *map(_describe, (value.start, value.stop, value.step))]
        case enum.Enum() if type(value).__module__.startswith("torch."):
            return ["enum", repr(value)]
        case torch.Tensor():
            return _describe_tensor(value)
        case GraphModule():
            return ["graph", *(_describe_node(value, node) for node in value.graph.nodes)]
    return ["function", _function_name(value)]


def _describe_node(module: GraphModule, node: Node) -> Any:
    is_held = node.op in ("get_attr", "call_module")
    target = attrgetter(node.target)(module) if is_held else node.target
    # The stack trace is part of the key, since the program records the user's lines.
    lines = node.meta.get("stack_trace")
    return _describe([node.op, node.name, target, node.args, node.kwargs, lines])


def _describe_tensor(tensor: torch.Tensor) -> Any:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_quantized
    if not (is_plain and tensor.is_cpu and tensor.layout is torch.strided) or tensor.is_nested:
        raise _Opaque
    values = tensor.detach().resolve_conj().resolve_neg().contiguous()
    flat = values.as_strided([values.numel()], [1])
    contents = hashlib.sha256(flat.view(torch.uint8).numpy()).hexdigest()
    return ["tensor", str((tensor.dtype, tensor.shape, tensor.stride())), contents]


def _function_name(function: Any) -> str:
    """Names a function that the versions of Python and PyTorch pin down, or raises `_Opaque`."""
    match function:
        case torch._ops.OpOverload() | torch._ops.OpOverloadPacket():
            if str(function).split(".")[0] in _NAMESPACES:
                return f"torch.ops.{function}"
        case torch._ops.HigherOrderOperator():
            if function.name() in _CONTROL_FLOW:
                return f"torch.ops.higher_order.{function.name()}"
        case types.BuiltinFunctionType():
            if (function.__module__ or "").split(".")[0] in _BUILT_IN_MODULES:
                return f"{function.__module__}.{function.__qualname__}"
        case types.MethodDescriptorType() if function.__objclass__ is torch._C.TensorBase:
            return function.__qualname__
        case types.FunctionType() if function.__code__.co_filename.startswith(_TORCH_SOURCES):
            home, name = function.__module__, function.__name__
            # A closure's name does not identify it, and Dynamo's helpers read process-wide tables.
            is_global = getattr(sys.modules.get(home), name, None) is function
            if is_global and home.split(".")[0] == "torch" and "._dynamo" not in home:
                return f"{home}.{name}"
    raise _Opaque
