"""Runs a graph's unsupported operators in eager PyTorch, and compiles the parts between them."""

import itertools
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from tilewright.core.errors import FallbackWarning, UnsupportedModelError
from tilewright.dynamo.compiled_graph import ORIGIN, CompiledGraph, TooManyPrograms
from tilewright.dynamo.views import example, example_tensors
from tilewright_runtime import ArgumentError, CompileError
from tilewright_runtime.dtypes import find_dtype

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


class Eager:
    """Runs a whole graph eagerly, and says why at its first call."""

    def __init__(self, module: GraphModule, reason: str) -> None:
        self._module, self._reason, self._has_warned = module, reason, False

    def __call__(self, *args: Any) -> Any:
        if not self._has_warned:
            self._has_warned = True
            _warn("the graph", self._reason)
        return self._module(*args)


class WithFallback:
    """Compiles a whole graph if it can. Otherwise splits it around the operators that fail."""

    def __init__(self, module: GraphModule, options: Mapping[str, Any]) -> None:
        self._whole, self._options = CompiledGraph(module, options), options
        self._parts: GraphModule | None = None
        self._has_warned = False

    def __call__(self, *args: Any) -> Any:
        whole = self._whole
        if self._parts is not None:
            return self._parts(*args, *whole.held)
        try:
            return whole(*args)
        except (TooManyPrograms, ArgumentError) as error:
            self._warn("this call", error)
            return whole.module(*args, *whole.held)
        except CompileError as error:
            is_unsupported = isinstance(error, UnsupportedModelError)
            if not is_unsupported and not torch._dynamo.config.suppress_errors:
                raise
            eager = _culprits(whole.module, error) if is_unsupported else set()
            # Export loses the origins of nodes under a mode switch, so split at those first.
            hidden = set() if eager else set(filter(_is_switch, whole.module.graph.nodes))
            if not hidden:
                self._warn("a part of the graph" if eager else "the graph", error)
        eager |= hidden
        self._parts = _split(whole.module, eager, self._compiled) if eager else whole.module
        return self(*args)

    def _compiled(self, part: GraphModule) -> Callable[..., Any]:
        compiled = WithFallback(part, self._options)
        return lambda *args: compiled(*args)  # an fx graph can only call what has a `__name__`

    def _warn(self, what: str, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            _warn(what, error)


def _warn(what: str, reason: object) -> None:
    message = f"{what} runs eagerly: {reason}\n(options={{'fallback': False}} raises instead)"
    warnings.warn(message, FallbackWarning, stacklevel=4)


def _culprits(module: GraphModule, error: Any) -> set[Node]:
    names = {each.get(ORIGIN) for each in error.nodes}
    return {
        node
        for node in module.graph.nodes
        if node.op.startswith("call")
        if node.name in names or not all(map(_has_our_type, [node, *node.all_input_nodes]))
    }


def _has_our_type(node: Node) -> bool:
    tensors = example_tensors(node)
    return all(find_dtype(x.dtype.to_real()) and x.layout is torch.strided for x in tensors)


def _split(
    module: GraphModule, eager: Collection[Node], compiled: Callable[[GraphModule], Any]
) -> GraphModule:
    """Replaces each run of compilable nodes by a call. Keeps the order, since some nodes write."""
    outside = _outside(module, eager)
    graph, copies = Graph(), dict[Node, Node]()
    for is_outside, group in itertools.groupby([*module.graph.nodes], outside.__contains__):
        nodes = list(group)
        if is_outside or not any(torch.is_tensor(example(each)) for each in nodes):
            for node in nodes:
                copies[node] = graph.node_copy(node, copies.__getitem__)
            continue
        part, inputs, outputs = _extracted(module, nodes)
        call = graph.call_function(compiled(part), tuple(copies[each] for each in inputs))
        copies |= {x: torch.fx.Proxy(call)[at].node for at, x in enumerate(outputs)}
    return GraphModule(module, graph)


def _outside(module: GraphModule, eager: Collection[Node]) -> set[Node]:
    """Returns all nodes that run eagerly: `eager`, mode switches, and users of an eager tuple."""
    found, run = set(eager), set[Node]()
    for node in module.graph.nodes:
        taken = (x for x in node.all_input_nodes if x not in run and x.op != "get_attr")
        is_plain = all(isinstance(example(x), (torch.Tensor, *_NUMBERS)) for x in taken)
        if node in found or not node.op.startswith("call") or _is_switch(node) or not is_plain:
            found.add(node)
            run.clear()
        else:
            run.add(node)
    return found


def _is_switch(node: Node) -> bool:
    name = getattr(node.target, "__name__", "")
    return example(node) is None and name.startswith(("_enter_", "_exit_", "_set_"))


def _extracted(
    module: GraphModule, nodes: list[Node]
) -> tuple[GraphModule, list[Node], list[Node]]:
    """Copies nodes into a graph of their own. Returns it, and its input and output nodes."""
    graph, copies, own = Graph(), dict[Node, Node](), set(nodes)
    taken = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in own)
    inputs = [each for each in taken if each.op != "get_attr"]
    for each in inputs:
        copies[each] = graph.placeholder(each.name)
        copies[each].meta = dict(each.meta)
    for node in [*(each for each in taken if each.op == "get_attr"), *nodes]:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    outputs = [node for node in nodes if not own.issuperset(node.users)]
    graph.output([copies[each] for each in outputs])
    return GraphModule(module, graph), inputs, outputs
