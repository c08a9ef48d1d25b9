"""Freezing: bakes a graph's weights into its programs as constants, and detects their changes."""

import ctypes
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from tilewright.dynamo.views import example
from tilewright_runtime import Program

# Compiling costs about a hundred calls, so freezing weights that change sooner does not pay.
_BREAK_EVEN_CALLS = 100
# A weight is thawed after more early changes than this. Loading a checkpoint after warm-up is one.
_MAX_EARLY_CHANGES = 2
# Enough for each block of a deep model: blocks that are compiled one by one share one graph.
_MAX_SNAPSHOTS = 128
_CACHE_LINE = 64
_HELD = "tilewright_held"


def lift_tensors(module: GraphModule) -> tuple[GraphModule, list[torch.Tensor]]:
    """Turns the tensors that a graph holds into its last arguments. Returns it, and them.

    Dynamo leaves parameters in the graph when Inductor's freezing is on, and constants always.
    """
    graph, copies, held = Graph(), dict[Node, Node](), dict[str, Node]()
    for node in module.graph.find_nodes(op="placeholder"):
        copies[node] = graph.node_copy(node)
    for node in module.graph.find_nodes(op="get_attr"):
        if torch.is_tensor(attrgetter(node.target)(module)) and torch.is_tensor(example(node)):
            if node.target not in held:
                held[node.target] = graph.placeholder(node.name)
                held[node.target].meta = node.meta | {_HELD: True}
            copies[node] = held[node.target]
    if not held:
        return module, []
    graph.output(graph.graph_copy(module.graph, copies))
    return GraphModule(module, graph), [attrgetter(name)(module) for name in held]


def is_held(node: Node) -> bool:
    return _HELD in node.meta


def is_weight(node: Node) -> bool:
    """Tells whether a placeholder is a parameter, a buffer or another tensor of a module."""
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


class Snapshot:
    """Weights as they were at one time, and the programs that have those values baked in."""

    def __init__(self, args: Sequence[Any], positions: Iterable[int]) -> None:
        self._weights = {at: (weakref.ref(args[at]), _stamp(args[at])) for at in positions}
        self.positions = frozenset(self._weights)
        self.programs: dict[tuple[Any, ...], list[Program]] = {}
        self.calls = 0

    def holds_for(self, args: Sequence[Any]) -> bool:
        return all(
            tensor() is args[at] and stamp == _stamp(args[at])
            for at, (tensor, stamp) in self._weights.items()
        )

    def outdated(self) -> list[int]:
        """Lists the positions of the weights that have changed or been freed."""
        return [
            at
            for at, (tensor, stamp) in self._weights.items()
            if (now := tensor()) is None or stamp != _stamp(now)
        ]


class Freezer:
    """Keeps a `Snapshot` for each module instance, since Dynamo shares one graph among them."""

    def __init__(self, positions: Iterable[int]) -> None:
        self._positions = set(positions)
        self._snapshots: list[Snapshot] = []
        self._early_changes = Counter[int]()

    def snapshot(self, args: Sequence[Any]) -> Snapshot:
        found = next((each for each in self._snapshots if each.holds_for(args)), None)
        if found is None:
            self._drop_outdated()
            positions = self._positions if len(self._snapshots) < _MAX_SNAPSHOTS else ()
            found = Snapshot(args, [at for at in positions if _can_watch(args[at])])
            self._snapshots.append(found)
        found.calls += 1
        return found

    def thaw(self, positions: Iterable[int]) -> None:
        """Stops freezing the weights at these positions, which become ordinary arguments."""
        self._positions -= set(positions)
        self._snapshots = [each for each in self._snapshots if each.positions <= self._positions]

    def _drop_outdated(self) -> None:
        changed_early: set[int] = set()
        for snapshot in list(self._snapshots):
            if outdated := snapshot.outdated():
                self._snapshots.remove(snapshot)
                if snapshot.calls < _BREAK_EVEN_CALLS:
                    changed_early.update(outdated)
        self._early_changes.update(changed_early)
        self.thaw(at for at in changed_early if self._early_changes[at] > _MAX_EARLY_CHANGES)


def _can_watch(tensor: torch.Tensor) -> bool:
    """Tells whether `_stamp` can detect changes. An inference tensor has no version counter."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
    return (
        is_plain and tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_inference()
    )


def _stamp(tensor: torch.Tensor) -> Any:
    """Returns a value that changes when the tensor does: its version, address and some bytes.

    Batch norm's updates of its statistics, and writes through `.data`, bypass the version counter.
    So a vector is compared whole, and other tensors by their first bytes, which is cheap.
    """
    address, size = tensor.data_ptr(), tensor.nbytes
    if not (address and tensor.is_cpu):  # it is empty, or has been offloaded
        return None
    if not tensor.is_contiguous():
        size = tensor.element_size()
    elif size > _CACHE_LINE and tensor.dim() > 1:
        size = _CACHE_LINE
    return tensor._version, address, tensor.stride(), ctypes.string_at(address, size)
