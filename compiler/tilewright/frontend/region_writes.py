"""Moves the writes of a `cond` or a `while_loop` to outer tensors out of its subgraphs.

PyTorch cannot functionalize such a write. Here the subgraphs write to copies and return them, a
loop carries its copies from round to round, and a `copy_` then stores each in the original.
"""

import operator
from collections.abc import Sequence

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from tilewright.frontend.frames import located_at
from tilewright.frontend.programs import graph_modules, named_arguments
from tilewright_runtime import CompileError

aten, higher_order = torch.ops.aten, torch.ops.higher_order


def lift_region_writes(program: ExportedProgram) -> None:
    """Rewrites all subgraphs, innermost first, so that their writes move out level by level."""
    modules = graph_modules(program)
    for module in reversed(modules):
        for node in list(module.graph.nodes):
            if node.target is higher_order.cond:
                _lift_from_branch(node, *_subgraphs(module, node.args[1:3]))
            elif node.target is higher_order.while_loop:
                _lift_from_loop(node, *_subgraphs(module, node.args[:2]))
    for module in modules:
        module.recompile()


def _lift_from_branch(branch: Node, then: Graph, otherwise: Graph) -> None:
    written = sorted(_written(then) | _written(otherwise))
    for arm in (then, otherwise):
        _return_too(arm, [_work_on_copy(_inputs(arm)[at]) for at in written])
    _store_after(branch, [branch.args[3][at] for at in written])


def _lift_from_loop(loop: Node, test: Graph, body: Graph) -> None:
    *subgraphs, carried, others = loop.args
    written = sorted(_written(body))
    if _written(test) or any(at < len(carried) for at in written):
        problem = (
            "the condition of a `while_loop` writes to a tensor, or its body writes to "
            "one that it carries; have the body return the new value instead"
        )
        raise CompileError(located_at(loop, problem))
    for graph in (test, body):
        inputs = _inputs(graph)
        for at in reversed(written):
            inputs[len(carried) - 1].append(inputs[at])
        if graph is body:
            _return_too(body, [_work_on_copy(inputs[at]) for at in written])
    targets = [others[at - len(carried)] for at in written]
    kept = [each for at, each in enumerate(others, len(carried)) if at not in written]
    loop.args, loop.kwargs = (*subgraphs, (*carried, *targets), tuple(kept)), {}
    _store_after(loop, targets)


def _subgraphs(module: GraphModule, attributes: Sequence[Node]) -> list[Graph]:
    return [getattr(module, each.target).graph for each in attributes]


def _inputs(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def _written(graph: Graph) -> set[int]:
    """Finds the positions of the inputs that the graph writes to, directly or through a view."""
    targets = set()
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload):
            given = named_arguments(node)
            written = [given.get(x.name) for x in node.target._schema.arguments if x.is_write]
            torch.fx.map_arg(written, lambda each: targets.add(_base(each)))
    return {at for at, node in enumerate(_inputs(graph)) if node in targets}


def _base(node: Node) -> Node:
    while node.target is operator.getitem or (
        isinstance(node.target, torch._ops.OpOverload)
        and node.args
        and node.target._schema.arguments[0].alias_info
    ):
        node = node.args[0]
    return node


def _work_on_copy(placeholder: Node) -> Node:
    with placeholder.graph.inserting_after(_inputs(placeholder.graph)[-1]):
        copy = placeholder.graph.call_function(aten.clone.default, (placeholder,))
    copy.meta = dict(placeholder.meta)
    placeholder.replace_all_uses_with(copy, lambda user: user is not copy)
    return copy


def _return_too(graph: Graph, values: Sequence[Node]) -> None:
    output = graph.output_node()
    output.args = ((*output.args[0], *values),)


def _store_after(region: Node, targets: Sequence[Node]) -> None:
    """Adds a result to `region` for each target, and copies it into the target afterwards."""
    first = len(region.meta["val"])
    region.meta["val"] = (*region.meta["val"], *(each.meta["val"] for each in targets))
    with region.graph.inserting_before(region.next):
        for at, target in enumerate(targets, first):
            result = region.graph.call_function(operator.getitem, (region, at))
            store = region.graph.call_function(aten.copy_.default, (target, result))
            result.meta, store.meta = (region.meta | {"val": target.meta["val"]} for _ in range(2))
