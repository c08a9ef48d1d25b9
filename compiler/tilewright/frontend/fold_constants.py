"""Evaluates the parts of a graph that depend on weights alone, unless that makes them larger.

`w.t()` and `w * 2` become weights. `w.float()` and `w.expand(...)` stay in the graph, where the
`simplify` stage can fold them into their user at no cost in memory.
"""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node


def fold_constants(module: GraphModule, weights: dict[Node, torch.Tensor]) -> Graph:
    """Returns a new graph, whose placeholders replace the old ones as the keys of `weights`."""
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
        if inputs and all(each in sources for each in inputs) and _is_foldable(node):
            sources[node] = frozenset().union(*(sources[each] for each in inputs))

    def evaluate(node: Node, known: dict[Node, Any]) -> Any:
        if node not in known:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda n: evaluate(n, known))
            known[node] = node.target(*args, **kwargs)
        return known[node]

    first = next(iter(graph.nodes))
    # From the last node back, so that what is folded is the largest expression that fits.
    for node in reversed(list(graph.nodes)):
        if node not in sources or node in weights:
            continue
        if node.users and _bytes(node) <= sum(map(_bytes, sources[node])):
            with graph.inserting_before(first):
                folded = graph.placeholder(f"{node.name}_folded")
            origin = min(source.meta["weight_name"] for source in sources[node])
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
        and isinstance(value, torch.Tensor)
        and all(isinstance(size, int) for size in value.shape)
    )


def _bytes(node: Node) -> int:
    value = node.meta["val"]
    return value.numel() * value.element_size()
