"""Keeps a graph's results sharing memory as they do in eager PyTorch.

A program's results are tensors of their own. After a graph break, though, code may write through a
view that the graph returned. So such views are taken eagerly, after the program has run. The
graph's switches of modes are repeated among them, since a view's gradient depends on the mode in
which it is taken, and the last switch may outlast the graph.
"""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def example_tensors(node: Node) -> list[torch.Tensor]:
    return list(filter(torch.is_tensor, tree_leaves(example(node))))


def split_off_views(module: GraphModule) -> tuple[GraphModule, GraphModule]:
    """Splits a graph into one to compile, and one that takes the returned views eagerly.

    Both take the original arguments. The second also takes the results of the first.
    """
    arguments = module.graph.find_nodes(op="placeholder")
    computed: list[Node] = []
    replayed = set(filter(_sets_a_mode, module.graph.nodes))
    origins = {node: node for node in arguments}

    def origin(node: Node) -> Node:
        """Finds the argument, the computed node or the view that has this node's value."""
        if node not in origins:
            source, origins[node] = next(iter(node.all_input_nodes), None), node
            if source is None or not _storages(node) & _storages(source):
                computed.append(node)
            elif example(node) is example(source):  # an in-place operator, which has run by then
                origins[node] = origin(source)
            else:
                replayed.add(node)
                for each in node.all_input_nodes:
                    origin(each)
        return origins[node]

    results = torch.fx.map_arg(module.graph.output_node().args[0], origin)
    views = Graph()
    known = {node: views.placeholder(node.name) for node in (*arguments, *computed)}
    for node in filter(replayed.__contains__, module.graph.nodes):
        known[node] = views.node_copy(node, lambda each: known[origins[each]])
    views.output(torch.fx.map_arg(results, known.__getitem__))
    rest, copies = Graph(), dict[Node, Node]()
    rest.graph_copy(module.graph, copies)
    rest.output([copies[node] for node in computed])
    return GraphModule(module, rest), GraphModule(module, views)


def _sets_a_mode(node: Node) -> bool:
    """Tells whether the node is a call such as `_set_grad_enabled(False)`."""
    is_setter = getattr(node.target, "__name__", "").startswith(("_set_", "set_"))
    return is_setter and example(node) is None and not node.all_input_nodes


def _storages(node: Node) -> set[StorageWeakRef]:
    return {StorageWeakRef(each.untyped_storage()) for each in example_tensors(node)}
