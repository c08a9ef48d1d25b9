"""Exposes the aliases and casts of composite operators, which their schemas do not declare.

`dropout` in eval mode returns its input, `einsum("ij->ji")` returns a view, and under autocast the
matmul inside any `einsum` is cast. Functionalization would go by the schema, and lose all three.
"""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.utils._pytree import tree_leaves, tree_map

from tilewright.frontend.programs import graph_modules, memory_of

aten = torch.ops.aten

_DECLARED_VIEWS = {
    aten.unsafe_chunk.default: aten.chunk.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
    aten._unsafe_view.default: aten.view.default,
}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def reveal_composites(program: ExportedProgram) -> bool:
    """Removes the composites that return their input, and marks those that alias or cast.

    Returns whether any is marked. The next trace expands those as eager PyTorch does.
    """
    is_pending = False
    for module in graph_modules(program):
        for node in module.graph.nodes:
            node.target = _DECLARED_VIEWS.get(node.target, node.target)
        for node in list(filter(_is_composite, module.graph.nodes)):
            inputs = {x: tree_map(_on_meta, x.meta.get("val")) for x in node.all_input_nodes}
            result = _eager_result(node, inputs)
            if same := [x for x, value in inputs.items() if value is result is not None]:
                if module is program.graph_module:
                    program.graph_signature.replace_all_uses(node.name, same[0].name)
                node.replace_all_uses_with(same[0])
                module.graph.erase_node(node)
            elif _memories(result) & _memories(list(inputs.values())) or _is_cast(node, result):
                node.target, node.args, is_pending = _as_in_eager, (node.target, *node.args), True
        module.recompile()
    return is_pending


def _as_in_eager(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs the operator's C++ implementation, not the Python decomposition that tracing prefers."""
    with torch._C.DisableTorchFunction():  # a mode would start the dispatch afresh
        return operator._op_dk(_COMPOSITE, *args, **kwargs)


def _is_composite(node: Node) -> bool:
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or op.is_view or op._schema.is_mutable:
        return False
    is_native = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)
    return is_native and bool(_types(node.meta.get("val")))


def _is_cast(node: Node, result: Any) -> bool:
    """Tells whether autocast casts inside the operator. It did not affect `result`, run on meta."""
    has_rule = node.target.has_kernel_for_dispatch_key(torch._C.DispatchKey.AutocastCPU)
    return not has_rule and _types(result) != _types(node.meta["val"])


def _eager_result(node: Node, inputs: dict[Node, Any]) -> Any:
    """Runs the node on meta tensors. Returns None if it needs data, or autocast to match types."""
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), inputs.get)
    try:
        return node.target(*tree_map(_on_meta, args), **tree_map(_on_meta, kwargs))
    except (RuntimeError, TypeError, ValueError, AssertionError, IndexError):
        return None


def _on_meta(value: Any) -> Any:
    match value:
        case torch.Tensor(is_meta=False):
            shape, strides = ([*map(_on_meta, x)] for x in (value.shape, value.stride()))
            return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
        case torch.SymInt():
            return optimization_hint(value, fallback=2)
        case torch.device():
            return torch.device("meta")
    return value


def _memories(values: Any) -> set[object]:
    return {memory_of(each) for each in tree_leaves(values) if torch.is_tensor(each)}


def _types(values: Any) -> list[torch.dtype]:
    return [each.dtype for each in tree_leaves(values) if torch.is_tensor(each)]
