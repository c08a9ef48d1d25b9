"""Finds a program's state: the buffers that any of its entry points changes.

Every entry point takes the whole state, so one reads what another has written. A buffer is
identified by its memory, since each entry point may reach it under another name.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ConstantArgument,
    InputKind,
    OutputKind,
    SymIntArgument,
    TensorArgument,
)
from torch.fx import Graph, Node
from torch.utils._pytree import keystr, tree_flatten_with_path

from tilewright.frontend.fold_constants import fold_constants
from tilewright.frontend.functionalize import functionalized
from tilewright.frontend.programs import elements_of, memory_of, refuse_subclasses, stored_inputs
from tilewright.frontend.unstack import parts_of, unstack
from tilewright_runtime import CompileError


@dataclass
class Buffer:
    name: str
    values: torch.Tensor
    levels: int = 0
    """The number of leading axes that are unstacked into nested lists of tensors."""

    @property
    def stack(self) -> Any:
        return parts_of(self.values, self.levels)

    def by_name(self, stack: Any) -> dict[str, torch.Tensor]:
        """Names each tensor in `stack`, this buffer's nested lists, as in `cache[3]`."""
        return {self.name + keystr(path): part for path, part in tree_flatten_with_path(stack)[0]}


State = dict[object, Buffer]
"""The program's buffers, each under the key that `elements_of` gives for the model's tensor."""


class PureEntry:
    """An entry point's functionalized graph, with inputs split into arguments, weights, state."""

    def __init__(self, exported: ExportedProgram) -> None:
        refuse_subclasses(exported.state_dict | exported.constants)
        self.exported, self.program = exported, functionalized(exported)
        specs = self.program.graph_signature
        self.arguments: list[Node] = []
        for node, spec in zip(self.placeholders, specs.input_specs, strict=True):
            if isinstance(self.program.constants.get(spec.target or ""), torch.Generator):
                raise CompileError(
                    "the model passes a `generator`, but a program has its own; leave that out, "
                    "and call `program.seed(n)`"
                )
            if not isinstance(spec.arg, TensorArgument | SymIntArgument | ConstantArgument):
                raise CompileError(
                    f"'{node.name}' is no tensor or integer, and not fixed; pass it as a tensor"
                )
            if spec.kind == InputKind.USER_INPUT and not isinstance(spec.arg, ConstantArgument):
                self.arguments.append(node)
        self.weights: dict[Node, torch.Tensor] = {}
        for node, spec, values in stored_inputs(self.program):
            node.meta["weight_name"], self.weights[node] = spec.target, values.detach()
        self.buffers: dict[Node, Buffer] = {}
        self.graph: Graph = self.program.graph
        self._changed = [x.target for x in specs.output_specs if x.kind != OutputKind.USER_OUTPUT]

    @property
    def placeholders(self) -> list[Node]:
        return self.program.graph.find_nodes(op="placeholder")

    def changed(self) -> State:
        return {
            elements_of(self._original(node)): Buffer(name_of(node), values)
            for node, values in self.weights.items()
            if name_of(node) in self._changed
        }

    def separate(self, state: State) -> None:
        """Moves the state from `weights` to `buffers`, and folds the constants that remain."""
        memories = {key[0]: x for key, x in state.items() if isinstance(key, tuple)}
        for node in list(self.weights):
            original, is_changed = self._original(node), name_of(node) in self._changed
            if (buffer := state.get(elements_of(original))) and (node.users or is_changed):
                self.buffers[node] = buffer
                del self.weights[node]
            other = memories.get(memory_of(original), buffer)
            if other and other is not buffer and original.numel() and (node.users or is_changed):
                raise CompileError(
                    f"the model changes '{other.name}', which shares memory with '{name_of(node)}'"
                )
        self.graph = fold_constants(self.program.graph_module, self.weights)

    def unstack(self, buffer: Buffer, most: int, graph: Graph) -> int:
        """Unstacks up to `most` axes of a buffer in `graph`, ours or a copy. Returns how many."""
        targets = [spec.target for spec in self.program.graph_signature.output_specs]
        for node in (node for node, each in self.buffers.items() if each is buffer):
            own, name = next(x for x in graph.nodes if x.name == node.name), name_of(node)
            final = graph.output_node().args[0][targets.index(name)] if name in targets else None
            most = unstack(own, final, most)
        return most

    def _original(self, node: Node) -> torch.Tensor:
        """Returns the model's own tensor for a placeholder, from before any move off a GPU."""
        name, named = name_of(node), self.exported.state_dict
        return named[name] if name in named else self.exported.constants[name]


def find_state(entries: Mapping[str, PureEntry]) -> list[Buffer]:
    """Returns the buffers that any entry changes, and separates them from each entry's weights."""
    state: State = {}
    for name, entry in entries.items():
        for key, buffer in entry.changed().items():
            if any(each.name == buffer.name for each in state.values()):
                buffer.name = f"{name}.{buffer.name}"
            state.setdefault(key, buffer)
    for entry in entries.values():
        entry.separate(state)
    for buffer in state.values():
        users = [x for x in entries.values() if any(y is buffer for y in x.buffers.values())]
        most = buffer.values.dim() - 1
        for entry in users[1:] if most > 0 else []:
            most = entry.unstack(buffer, most, copy.deepcopy(entry.graph))
        for entry in users:
            buffer.levels = most = entry.unstack(buffer, most, entry.graph)
    return list(state.values())


def name_of(node: Node) -> str:
    return node.meta.get("weight_name", node.name)
