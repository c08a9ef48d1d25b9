"""Runs the nodes of a graph under a recording, and collects those that cannot be compiled."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental import _config as symbolic_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, optimization_hint
from torch.utils._pytree import tree_leaves, tree_map

from tilewright.core.errors import UnsupportedModelError
from tilewright.frontend.custom_operators import REGISTERED
from tilewright.frontend.decomposing import Decomposing
from tilewright.frontend.decompositions import Unsupported
from tilewright.frontend.decompositions.registry import OURS
from tilewright.frontend.export import summary
from tilewright.frontend.frames import frame_of, submodule_of
from tilewright.frontend.recording import control, primitives
from tilewright.frontend.recording.traced import CURRENT, Recording
from tilewright.frontend.strided import STRIDED, call_strided
from tilewright.mlir import ir
from tilewright.mlir.locations import located, of_operator

aten = torch.ops.aten


_Problems = list[tuple[Node, str | None]]
"""The nodes that failed, with their messages. One that failed only because another did has None."""


class _Lost:
    """Marks the result of a failed node for which no dummy value could be made."""


class _Reported(Exception):
    """Raised for a node whose input or subgraph has failed, so that it gets no message itself."""


@contextmanager
def recording(state: Recording) -> Iterator[None]:
    token = CURRENT.set(state)
    try:
        with (
            torch.inference_mode(),  # lets composite operators reach us whole
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
            symbolic_config.patch(backed_size_oblivious=True),
            Decomposing(),
        ):
            yield
    finally:
        CURRENT.reset(token)


def run_graph(graph: Graph, inputs: dict[str, Any]) -> list[Any]:
    """Records the graph and returns its results. Raises one error for all failing operators."""
    problems: _Problems = []
    results = _run(graph, inputs, problems)
    if texts := list(dict.fromkeys(text for _, text in problems if text)):
        heading = [f"{len(texts)} operations cannot be compiled:"] * (len(texts) > 1)
        error = UnsupportedModelError("\n  ".join([*heading, *texts]))
        error.nodes = [node.meta.get("custom", {}) for node, _ in problems]
        raise error
    control.report_checks()
    return list(results)


def _run(graph: Graph, inputs: dict[str, Any], problems: _Problems) -> Any:
    values = {}
    for node in graph.nodes:
        if node.op == "placeholder":
            values[node] = inputs[node.name]
        elif node.op == "get_attr":
            subgraph = getattr(graph.owning_module, node.target)
            values[node] = partial(_run_subgraph, subgraph, problems)
        elif node.op == "call_function":
            with _location(node):
                try:
                    if any(values[each] is _Lost for each in node.all_input_nodes):
                        raise _Reported
                    values[node] = _call(node, values)
                except Exception as error:
                    is_new = not isinstance(error, _Reported)
                    problems.append((node, located(_describe(node, error)) if is_new else None))
                    values[node] = _dummy_result(node)
    return torch.fx.map_arg(graph.output_node().args[0], values.get)


def _run_subgraph(module: GraphModule, problems: _Problems, *operands: Any) -> Any:
    names, known = [each.name for each in module.graph.find_nodes(op="placeholder")], len(problems)
    results = _run(module.graph, dict(zip(names, operands, strict=True)), problems)
    if len(problems) > known:
        raise _Reported
    return results


def _call(node: Node, values: dict[Node, Any]) -> Any:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.get)
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        if node.target not in OURS:
            raise Unsupported(node.target)
        return OURS[node.target](*args, **kwargs)
    if node.target in STRIDED:
        return call_strided(node, values)
    CURRENT.get().reads_channels_last = "upsample" in str(node.target) and _is_channels_last(node)
    results = node.target(*args, **kwargs)
    if node.target in REGISTERED:
        _check_as_declared(results, node.meta.get("val"))
    return results


def _check_as_declared(results: Any, examples: Any) -> None:
    got, wanted = (
        [
            f"{x.dtype} {[optimization_hint(size, fallback=2) for size in x.shape]}"
            for x in filter(torch.is_tensor, tree_leaves(each))
        ]
        for each in (results, examples)
    )
    if got != wanted:
        listed = (" and ".join(each) or "no tensor" for each in (got, wanted))
        raise TypeError("its decomposition returns {}, and the operator {}".format(*listed))


def _is_channels_last(node: Node) -> bool:
    channels, *sides = map(optimization_hint, node.args[0].meta["val"].stride()[1:])
    return channels == 1 < min(sides)


def _dummy_result(node: Node) -> Any:
    """Returns zeros of a failed node's type, so that the nodes after it can be checked too."""

    def like(example: Any) -> Any:
        if example is None:
            return None
        shape = [CURRENT.get().symbols.adopt(size) for size in example.shape]
        return primitives.full(shape, 0, example.dtype)

    try:
        return tree_map(like, node.meta["val"])
    except (KeyError, AttributeError, NotImplementedError):
        return _Lost


def _location(node: Node) -> ir.Location:
    frame = frame_of(node)
    location = ir.Location.file(*frame, 0) if frame else ir.Location.unknown()
    location = of_operator(location, getattr(node.target, "__name__", "").partition(".")[0])
    path = submodule_of(node)
    return ir.Location.name(path, location) if path else location


def _describe(node: Node, error: Exception) -> str:
    name = getattr(node.target, "overloadpacket", None) or node.target
    is_packet = isinstance(name, torch._ops.OpOverloadPacket)
    what = f"the operator {name if is_packet else name.__name__}"
    if isinstance(error, Unsupported):
        inner = getattr(error.operator, "overloadpacket", error.operator)
        text = f"{what} is not supported" + (f": it needs {inner}" if inner is not name else "")
        if getattr(error.operator, "namespace", "aten") in ("aten", "prims", "higher_order"):
            return text
        decorator = f"@tw.register_decomposition(torch.ops.{inner})"
        return f"{text}; write it in other operators, in a function under {decorator}"
    if isinstance(error, GuardOnDataDependentSymNode):
        return f"{what} would have to branch on a number that depends on the data"
    return f"{what} is not supported with these arguments: {summary(error).splitlines()[0]}"
