"""Recognizes a graph that applies `torch.func` or autograd, and so cannot be compiled or split.

Dynamo leaves a transform in the graph as calls that wrap and unwrap tensors. The operators between
them mean something else than they say, and their tensors have no memory.
"""

import torch
from torch.fx import GraphModule, Node

from tilewright.dynamo.views import example_tensors

# PyTorch has several functions of each name, and Dynamo may record any of them.
_FORWARD_MODE = ("_enter_dual_level", "_make_dual", "_unpack_dual")


def refusal_of_transform(module: GraphModule) -> str | None:
    """Says why the graph cannot be compiled, if it or one of its subgraphs has a transform."""
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    if not any(_is_transformed(node) for graph in graphs for node in graph.nodes):
        return None
    return (
        "it applies vmap, grad or another transform of torch.func or autograd, which cannot be "
        "compiled; move the transform out of the compiled function, so that the rest compiles"
    )


def _is_transformed(node: Node) -> bool:
    is_wrapped = any(map(torch._C._functorch.is_functorch_wrapped_tensor, example_tensors(node)))
    is_forward_mode = getattr(node.target, "__name__", None) in _FORWARD_MODE
    return is_wrapped or is_forward_mode or node.target is torch.autograd.grad
