"""Queries and edits of an exported program, for which PyTorch has no public interface."""

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from tilewright_runtime import CompileError

_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def copied(program: ExportedProgram) -> ExportedProgram:
    """Returns a copy that has its own graphs, signature and tables, and shares the tensors."""
    clone, signature = copy.copy(program), program.graph_signature
    clone._graph_module = _copied_module(program.graph_module)
    clone._graph_signature = replace(
        signature,
        input_specs=copy.deepcopy(signature.input_specs),
        output_specs=copy.deepcopy(signature.output_specs),
    )
    clone._state_dict, clone._constants = dict(program.state_dict), dict(program.constants)
    return clone


def _copied_module(module: GraphModule) -> GraphModule:
    graph, copies = Graph(), dict[Node, Node]()
    output = graph.output(graph.graph_copy(module.graph, copies))
    output.meta = dict(module.graph.output_node().meta)
    for node, each in copies.items():
        each.name = node.name
    clone = _LazyGraphModule(module, graph)  # it writes Python source only if it is run
    clone.meta = dict(module.meta)
    for name, child in list(clone.named_children()):
        if isinstance(child, GraphModule):
            setattr(clone, name, _copied_module(child))
    return clone


def graph_modules(program: ExportedProgram) -> list[GraphModule]:
    return [x for x in program.graph_module.modules() if isinstance(x, GraphModule)]


def named_arguments(node: Node) -> dict[str, Any]:
    names = (each.name for each in node.target._schema.arguments)
    return dict(zip(names, node.args, strict=False)) | node.kwargs


def may_alias(target: Any) -> bool:
    """Tells whether the result of calling a node's target may share memory with an argument."""
    if not isinstance(target, torch._ops.OpOverload):
        return True
    return target.is_view or torch.Tag.maybe_aliasing_or_mutating in target.tags


def stored_inputs(program: ExportedProgram) -> Iterator[tuple[Node, InputSpec, torch.Tensor]]:
    """Yields the placeholder, spec and value of each parameter, buffer and constant."""
    nodes = program.graph.find_nodes(op="placeholder")
    stored = program.state_dict | program.constants
    for node, spec in list(zip(nodes, program.graph_signature.input_specs, strict=True)):
        if spec.kind in _STORED:
            yield node, spec, stored[spec.target]


def refuse_subclasses(tensors: Mapping[str, Any]) -> None:
    """Refuses a tensor that wraps others, as each weight does after torchao's `quantize_`."""
    for name, tensor in tensors.items():
        if is_traceable_wrapper_subclass(tensor):
            raise CompileError(
                f"'{name}' is of the class {type(tensor).__name__}, and a program's weights must "
                "be plain tensors; in place of torchao's `quantize_`, compile the float model with "
                '`weights="int8"`, `weights="int4"` or `precision="int8"`, or quantize it with PT2E'
            )


def memory_of(tensor: torch.Tensor) -> object:
    """Returns a key that is equal for tensors that share a storage."""
    is_plain = tensor.layout is torch.strided and not tensor.is_nested
    return StorageWeakRef(tensor.untyped_storage()) if is_plain else id(tensor)


def elements_of(tensor: torch.Tensor) -> object:
    """Returns a key that is equal for tensors that view the same elements in the same way."""
    if isinstance(memory := memory_of(tensor), int):
        return memory
    return memory, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def make_buffers(program: ExportedProgram) -> None:
    """Makes constants buffers and merges tied inputs: PyTorch writes only to untied buffers."""
    first: dict[object, Node] = {}
    for node, spec, tensor in stored_inputs(program):
        if (same := first.setdefault(elements_of(tensor), node)) is not node:
            node.replace_all_uses_with(same)
            program.graph.erase_node(node)
            program.graph_signature.replace_all_uses(node.name, same.name)
            specs = program.graph_signature.input_specs
            specs[:] = [each for each in specs if each is not spec]
            table = program.state_dict if spec.target in program.state_dict else program.constants
            del table[spec.target]
        elif spec.kind is InputKind.CONSTANT_TENSOR:
            spec.kind, spec.persistent = InputKind.BUFFER, False
    program.graph_module.recompile()


def is_nameless(spec: InputSpec) -> bool:
    """Tells whether export only numbered the tensor, because it is no module's attribute."""
    return "lifted_tensor_" in spec.target


def name_constants(program: ExportedProgram, known: Mapping[str, torch.Tensor]) -> None:
    """Names the constants that export only numbered after their paths in `known`."""
    paths = {id(tensor): path for path, tensor in reversed(list(known.items()))}
    taken = {name.partition(".")[0] for name in program.state_dict | program.constants}
    for _, spec, tensor in stored_inputs(program):
        if is_nameless(spec) and id(tensor) in paths:
            name = re.sub(r"\W+", "_", paths[id(tensor)]).strip("_")
            is_taken = name in taken or hasattr(program.graph_module, name)
            if name.isidentifier() and not is_taken:
                program.constants[name], spec.target = program.constants.pop(spec.target), name
                taken.add(name)
