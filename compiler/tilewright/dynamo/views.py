"""Keeps a graph's results sharing memory as they do in eager PyTorch.

A program's results are tensors of their own. After a graph break, though, code may write through a
view that the graph returned. So such views are taken eagerly, after the program has run.
"""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def split_off_views(module: GraphModule) -> tuple[GraphModule, GraphModule]:
    """The first takes the arguments. The second takes them too, and then the first's results."""
    arguments = module.graph.find_nodes(op="placeholder")
    views = Graph()
    known = {node: views.placeholder(node.name) for node in arguments}
    computed: list[Node] = []

    def rebuild(node: Node) -> Node:
        if node not in known:
            source = next(iter(node.all_input_nodes), None)
            if source is None or not _storages(node) & _storages(source):
                computed.append(node)
                with views.inserting_after(last_placeholder()):
                    known[node] = views.placeholder(node.name)
            elif example(node) is example(source):  # an in-place operator, which has run by then
                known[node] = rebuild(source)
            else:
                known[node] = views.node_copy(node, rebuild)
        return known[node]

    def last_placeholder() -> Node | None:
        return next(reversed(views.find_nodes(op="placeholder")), None)

    views.output(torch.fx.map_arg(module.graph.output_node().args[0], rebuild))
    rest, copies = Graph(), dict[Node, Node]()
    rest.graph_copy(module.graph, copies)
    rest.output([copies[node] for node in computed])
    return GraphModule(module, rest), GraphModule(module, views)


def _storages(node: Node) -> set[StorageWeakRef]:
    values = filter(torch.is_tensor, tree_leaves(example(node)))
    return {StorageWeakRef(each.untyped_storage()) for each in values}
