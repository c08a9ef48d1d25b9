"""Proves that what a call leaves in the model, such as a cache or a counter, affects no later call.

Three calls go into one trace. They must compute the same functions of their own arguments, and
leave the same tensors behind. A value that differs after the first two calls is replaced by a
write-only object, which the third call may update but not read.
"""

import hashlib
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_map_only

from tilewright.frontend.eager_paths import traced_data
from tilewright.frontend.functionalize import functionalized
from tilewright.frontend.programs import elements_of, is_nameless, stored_inputs
from tilewright.frontend.snapshots import Snapshot
from tilewright_runtime import CompileError

Tracer = Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any], Any], ExportedProgram]
"""A function like `torch.export.export`, of a module, args, kwargs and dynamic shapes."""

_CALLS = 3


@dataclass(frozen=True)
class Subject:
    """A model to trace, with its example arguments."""

    model: Any
    module: torch.nn.Module
    """The model, or a module that calls it."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any


def calls_are_alike(subject: Subject, state: Collection[str], trace: Tracer) -> bool:
    """Tells whether all calls compute the same. `state` has the paths of the program's state."""
    repeater = _Repeater(subject.module, lambda: Snapshot(subject.model), state)
    examples = [(subject.args, subject.kwargs)] * _CALLS
    try:
        program = functionalized(trace(repeater, (examples,), {}, None))
    except CompileError:
        return False
    outputs = program.graph.output_node().args[0]
    count = len(program.graph_signature.user_outputs)
    if count != len(outputs):  # it writes to a tensor that the snapshot does not reach
        return False
    calls = program.call_spec.out_spec.unflatten(outputs)
    numbering = _Numbering(program)
    first, *others = (numbering.of_call(number, each) for number, each in enumerate(calls))
    return all(each == first for each in others)


class _Repeater(torch.nn.Module):
    """A module that calls the model three times, each on copies of the arguments and the state."""

    def __init__(
        self, module: torch.nn.Module, snapshot: Callable[[], Snapshot], state: Collection[str]
    ) -> None:
        super().__init__()
        self.module, self._snapshot, self._state = module, snapshot, state

    def forward(self, calls: list[Any]) -> list[list[Any]]:
        """Returns a list for each call: its results, its arguments, and the tensors it leaves."""
        start = self._snapshot()
        try:
            with traced_data(start):
                (one, first), (two, second) = (self._call(start, each) for each in calls[:2])
                drifting = {_holder_of(path, first, second) for path in _drift(first, second)}
                for path in drifting:
                    second.putter(path)(_WriteOnly())
                three, third = self._call(start, calls[2])
        finally:
            start.restore()

        def settled(paths: Iterable[str]) -> list[str]:
            return [x for x in paths if not any(x == y or lies_in(x, y) for y in drifting)]

        if settled(_drift(second, third)):
            raise ValueError("the third call changes more than the second")
        left = settled(x for x in {*start.changes(first), *self._state} if x in first.tensors())
        pairs = (one, first), (two, second), (three, third)
        return [[*leaves, *(after.values[path] for path in left)] for leaves, after in pairs]

    def _call(self, start: Snapshot, arguments: Any) -> tuple[list[Any], Snapshot]:
        now, copies = self._snapshot(), dict[object, Tensor]()
        for path in self._state:
            tensor = start.values[path]
            now.putter(path)(copies.setdefault(elements_of(tensor), tensor.clone()))
        args, kwargs = tree_map_only(Tensor, Tensor.clone, arguments)
        return tree_leaves([self.module(*args, **kwargs), args, kwargs]), self._snapshot()


def lies_in(path: str, outer: str) -> bool:
    return path.startswith((f"{outer}.", f"{outer}["))


def _drift(earlier: Snapshot, later: Snapshot) -> list[str]:
    """Lists the changed paths, except tensors that kept their type and shape."""

    def outline(value: Any) -> object:
        return (value.dtype, str(value.shape)) if isinstance(value, Tensor) else object()

    return [
        path
        for path in earlier.changes(later)
        if outline(earlier.values.get(path)) != outline(later.values.get(path))
    ]


def _holder_of(path: str, *snapshots: Snapshot) -> str:
    """Returns the path if all snapshots have it, and otherwise its nearest container they share."""
    common = set.intersection(*(set(each.values) for each in snapshots))
    return max((x for x in common if x == path or lies_in(path, x)), key=len)


class _WriteOnly:
    """Replaces a counter or a log. It accepts updates, and raises on any use that reads it."""

    def _grown(self, *_added: Any) -> "_WriteOnly":
        return self

    def _read(self, *_others: Any) -> NoReturn:
        raise TypeError("the model reads what its calls change")

    __add__ = __radd__ = __sub__ = __setitem__ = append = extend = add = update = _grown
    __bool__ = __eq__ = __hash__ = __str__ = __format__ = _read


class _Numbering:
    """Value numbering: nodes that compute the same from their own call's arguments are equal."""

    def __init__(self, program: ExportedProgram) -> None:
        self._program, self._numbers = program, dict[Hashable, int]()
        names = program.graph_signature.user_inputs
        self._arguments = [x for x in program.graph.find_nodes(op="placeholder") if x.name in names]
        # A constant made from a list or an array is new in each call, so it is keyed by content.
        self._stored = {
            node: _contents(tensor) if is_nameless(spec) else node.name
            for node, spec, tensor in stored_inputs(program)
        }

    def of_call(self, number: int, outputs: Any) -> str:
        count = len(self._arguments) // _CALLS
        own = self._arguments[number * count :][:count]
        known: dict[Node, int] = {}
        for node in self._program.graph.nodes:
            key: Hashable
            if node.op == "placeholder":
                key = own.index(node) if node in own else self._stored.get(node, node.name)
            elif node.op == "get_attr":
                key = getattr(self._program.graph_module, node.target).code
            else:
                key = node.target, _spelled((node.args, node.kwargs), known)
            known[node] = self._numbers.setdefault(key, len(self._numbers))
        return _spelled(outputs, known)


def _spelled(values: Any, known: dict[Node, int]) -> str:
    return repr(torch.fx.map_arg(values, lambda node: f"%{known[node]}"))


def _contents(tensor: Tensor) -> Hashable:
    values = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return tensor.dtype, tensor.shape, hashlib.sha256(values).digest()
