"""Parts of an exported graph, as modules that can be run and compiled on their own."""

import copy
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.fx import Graph, GraphModule, Interpreter, Node

from tilewright.frontend.frames import frame_of, submodule_of


@dataclass(frozen=True)
class Origin:
    """An operator's name, with the source line and the submodule that it comes from."""

    operator: str
    source: str | None
    module: str

    @staticmethod
    def of(node: Node) -> "Origin":
        node = call_of(node)
        # A wrapper such as `torch.enable_grad` has no source line, so look in its subgraph too.
        parts = [
            getattr(node.graph.owning_module, x.target, None)
            for x in node.all_input_nodes
            if x.op == "get_attr"
        ]
        inner = [x for each in parts if isinstance(each, GraphModule) for x in each.graph.nodes]
        frame = next(filter(None, map(frame_of, [node, *inner])), None)
        name = getattr(node.target, "overloadpacket", None) or node.target.__name__
        return Origin(str(name), frame and f"{frame[0]}:{frame[1]}", submodule_of(node))

    def __str__(self) -> str:
        at, inside = self.source and f"at {self.source}", self.module and f"in {self.module}"
        return " ".join(filter(None, [self.operator, at, inside]))


@dataclass(frozen=True)
class Excerpt:
    module: GraphModule
    inputs: list[Node]
    """The nodes of the whole graph that the excerpt takes as arguments."""

    @property
    def dynamic_axes(self) -> list[list[int]]:
        shapes = (node.meta["val"].shape for node in self.inputs)
        return [[at for at, size in enumerate(x) if not isinstance(size, int)] for x in shapes]

    @property
    def dynamic_shapes(self) -> list[dict[int, Any]] | None:
        axes = self.dynamic_axes
        return [dict.fromkeys(each, Dim.AUTO) for each in axes] if any(axes) else None


class Whole:
    """An exported graph with example arguments. No method changes them or the model's buffers."""

    def __init__(self, exported: ExportedProgram, arguments: Sequence[Any]) -> None:
        self._module = exported.module(check_guards=False)
        self.nodes: list[Node] = list(self._module.graph.nodes)
        placeholders = [node for node in self.nodes if node.op == "placeholder"]
        self._arguments = dict(zip(placeholders, arguments, strict=True))
        self.varying = set(placeholders)
        """The nodes that depend on an argument or on state, and so are not constants."""
        written = {_storage(node.args[0]) for node in self.nodes if is_write(node)}
        self._state = {node for node in written if node.op == "get_attr"}
        for node in self.nodes:
            if node in self._state or self.varying.intersection(node.all_input_nodes):
                self.varying.add(node)
        self.steps = [
            x for x in self.nodes if x.op == "call_function" and x in self.varying and is_tensor(x)
        ]
        self.results: list[Node] = self.nodes[-1].all_input_nodes
        self._constants: dict[Node, Any] = {}

    def called_with(self, tensors: Iterable[Any]) -> "Whole":
        """Returns a copy of the graph whose tensor arguments are these instead."""
        other, given = copy.copy(self), iter(tensors)
        other._arguments = {
            k: next(given) if torch.is_tensor(x) else x for k, x in self._arguments.items()
        }
        return other

    def values(
        self, wanted: Collection[Node], replaced: Mapping[Node, Any] | None = None
    ) -> dict[Node, Any]:
        """Runs the graph eagerly, and returns copies of the wanted values from before any write."""
        interpreter, found = Interpreter(self._module), {}
        for node in self.nodes[:-1]:
            given = (replaced or {}).get(node, self._arguments.get(node))
            if node in self._constants:
                value = self._constants[node]
            elif given is not None or node.op == "placeholder":
                value = copied(given)
            else:
                with torch.no_grad():
                    value = interpreter.run_node(node)
                value = copied(value) if node in self._state else value
            interpreter.env[node] = value
            if node not in self.varying and not any(map(is_write, node.users)):
                self._constants[node] = value
            if node in wanted:
                found[node] = copied(value)
            if len(found) == len(wanted):
                break
        return found

    def excerpt(
        self, members: Collection[Node], results: Sequence[Node], are_apart: bool = False
    ) -> Excerpt:
        """Extracts the members that the results need, with their constants and sizes. Any other
        tensor becomes an argument, and with `are_apart` so do the members' results for each
        other."""

        def is_argument(node: Node) -> bool:
            is_given = node in self.varying and is_tensor(node) and node.op != "get_attr"
            return is_given and (are_apart or node not in members)

        needed, inputs = {*results, *filter(is_write, members)}, set[Node]()
        for node in reversed(self.nodes):
            for source in node.all_input_nodes if node in needed else []:
                (inputs if is_argument(source) else needed).add(source)
        graph, root, made = Graph(), torch.nn.Module(), dict[Node, Any]()
        given = {node: graph.placeholder(node.name) for node in self.nodes if node in inputs}
        for node in (each for each in self.nodes if each in needed):
            if node.op == "placeholder":
                made[node] = self._arguments[node]
            elif node.op == "get_attr":
                made[node] = graph.get_attr(self._attach(root, node))
            else:
                made[node] = graph.node_copy(node, lambda x: given[x] if x in given else made[x])
        graph.output(tuple(made[node] for node in results))
        return Excerpt(GraphModule(root, graph), list(given))

    def _attach(self, root: torch.nn.Module, node: Node) -> str:
        value = operator.attrgetter(node.target)(self._module)
        if isinstance(value, torch.Tensor):
            root.register_buffer(
                node.name, copied(value) if node in self._state else value.detach()
            )
        else:
            setattr(root, node.name, value)
        return node.name


def call_of(node: Node) -> Node:
    """Returns the call whose result a `getitem` picks, or any other node as it is."""
    return call_of(node.args[0]) if node.target is operator.getitem else node


def copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def is_write(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def is_view(node: Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def _storage(node: Node) -> Node:
    while is_write(node) or is_view(node):
        node = node.args[0]
    return node
