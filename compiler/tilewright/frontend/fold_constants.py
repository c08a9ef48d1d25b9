"""Evaluates the parts of a graph that depend on no argument, unless that takes much memory.

`w.t()`, `w * 2` and a small table of sines become weights. `w.float()`, `w.expand(...)`, ranges and
masks stay in the graph, where kernels compute them as they go at no cost in memory. A weight that
PT2E dequantizes is always folded, and keeps its scales for the stage quantize.
"""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from tilewright.frontend.decompositions import quantized
from tilewright.frontend.export import summary
from tilewright.frontend.frames import located_at
from tilewright.frontend.recording import model_scales
from tilewright_runtime import CompileError

# Folding may grow the weights by this many bytes plus this share of their size, in total.
_GROWTH_BYTES, _GROWTH_SHARE = 256 << 10, 0.02
# An intermediate value may take this many bytes, or this multiple of its weights (int8 to f64).
_STEP_BYTES, _STEP_FACTOR = 32 << 20, 8
_FREE = ("to", "_to_copy", "clone", "contiguous", "repeat", "arange", "full", "zeros", "ones")


def fold_constants(module: GraphModule, weights: dict[Node, torch.Tensor]) -> Graph:
    """Returns a folded copy of the graph, and rekeys `weights` by the copy's placeholders."""
    graph = Graph(owning_module=module)
    copies: dict[Node, Node] = {}
    graph.output(graph.graph_copy(module.graph, copies))
    for node in list(weights):
        weights[copies[node]] = weights.pop(node)
    for node in module.graph.find_nodes(op="placeholder"):
        copies[node].name = node.name
    _fold(graph, weights)
    return graph


def _fold(graph: Graph, weights: dict[Node, torch.Tensor]) -> None:
    sources: dict[Node, frozenset[Node]] = {node: frozenset([node]) for node in weights}
    for node in graph.nodes:
        inputs = node.all_input_nodes
        if all(each in sources for each in inputs) and _is_foldable(node):
            own = frozenset[Node]().union(*(sources[each] for each in inputs))
            if _bytes(node) <= max(_STEP_BYTES, _STEP_FACTOR * sum(map(_bytes, own))):
                sources[node] = own

    def evaluate(node: Node, known: dict[Node, Any]) -> Any:
        if node not in known:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda n: evaluate(n, known))
            try:
                known[node] = model_scales.evaluate(node.target, args, kwargs)
            except (RuntimeError, IndexError) as error:
                problem = f"{node.target} fails: {summary(error)}"
                raise CompileError(located_at(node, problem)) from error
        return known[node]

    first = next(iter(graph.nodes))
    capacity = _GROWTH_BYTES + _GROWTH_SHARE * sum(map(_bytes, weights))
    # From the last node back, so that what is folded is the largest expression that fits.
    for node in reversed(list(graph.nodes)):
        if node not in sources or node in weights:
            continue
        growth = max(0, _bytes(node) - sum(map(_bytes, sources[node])))
        growth *= not node.target.name().startswith(f"{quantized.PREFIX}dequantize")
        may_grow = growth <= capacity and not any(map(_is_float8, sources[node]))
        if node.users and (not growth or (may_grow and not _is_free(node))):
            capacity -= growth
            with graph.inserting_before(first):
                folded = graph.placeholder(f"{node.name}_folded")
            origin = min((each.meta["weight_name"] for each in sources[node]), default="constant")
            folded.meta = {"val": node.meta["val"], "weight_name": f"{origin}.{node.name}"}
            weights[folded] = evaluate(node, dict(weights))
            node.replace_all_uses_with(folded)
        if not node.users:
            graph.erase_node(node)
    for node in [node for node in weights if not node.users]:
        graph.erase_node(node)
        del weights[node]


def _is_foldable(node: Node) -> bool:
    value = node.meta.get("val")
    return (
        isinstance(node.target, torch._ops.OpOverload)
        and torch.Tag.nondeterministic_seeded not in node.target.tags
        and not node.target._schema.is_mutable
        and "empty" not in node.target.__name__
        and isinstance(value, torch.Tensor)
        and all(isinstance(size, int) for size in value.shape)
    )


def _is_free(node: Node) -> bool:
    """Tells whether kernels can compute the node on the fly, so that storing it gains nothing."""
    name = node.target.overloadpacket.__name__.removeprefix("new_").removesuffix("_like")
    is_mask = torch.Tag.pointwise in node.target.tags and not node.meta["val"].is_floating_point()
    return node.target.is_view or name in _FREE or is_mask


def _is_float8(weight: Node) -> bool:
    """Tells whether the weight is stored as float8, in which case folding must not enlarge it."""
    return weight.meta["val"].is_floating_point() and weight.meta["val"].itemsize == 1


def _bytes(node: Node) -> int:
    value = node.meta["val"]
    return value.numel() * value.element_size()
