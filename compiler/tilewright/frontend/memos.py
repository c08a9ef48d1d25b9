"""Detects a model that caches something computed from the first call's dynamic sizes.

`repeats.py` gives every call the same sizes, so it misses this. Here two calls get separate
symbols. The second may use the sizes of the first only if it also compares them with its own, as a
model does that rebuilds a table when it is too short.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_flatten, tree_leaves

from tilewright.frontend.eager_paths import traced_data
from tilewright.frontend.repeats import Subject, Tracer
from tilewright.frontend.snapshots import Snapshot
from tilewright_runtime import CompileError


def sizes_are_forgotten(subject: Subject, program: ExportedProgram, trace: Tracer) -> bool:
    """Tells whether a second call is right although its dynamic sizes differ from the first's."""
    if not program.range_constraints:
        return True
    leaves, nesting = tree_flatten((subject.args, subject.kwargs))
    specs = program.graph_signature.input_specs
    names = [x.arg.name for x in specs if x.kind is InputKind.USER_INPUT]
    examples = {x.name: x.meta.get("val") for x in program.graph.find_nodes(op="placeholder")}
    shapes = [_dynamic_axes(examples[name]) for name in names]
    pair = _Pair(subject.module, lambda: Snapshot(subject.model), nesting.unflatten)
    try:
        both = trace(pair, (leaves, leaves), {}, (shapes, shapes))
    except CompileError:
        return False
    first = both.graph.find_nodes(op="placeholder")[-2 * len(leaves) : -len(leaves)]
    needed = {both.graph.output_node()}
    for node in reversed(both.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    # Only sizes need checking: `repeats` has refused a first call's tensor that reaches the second.
    measured = {x for each in first for x in each.users if x.target is torch.ops.aten.sym_size.int}
    integers = {each for each in first if isinstance(each.meta.get("val"), torch.SymInt)}
    return bool(pair.joint_guards) or not needed & (measured | integers)


def _dynamic_axes(example: Any) -> Any:
    if isinstance(example, Tensor):
        return [None if isinstance(size, int) else Dim.AUTO for size in example.shape]
    return Dim.AUTO if isinstance(example, torch.SymInt) else None


class _Pair(torch.nn.Module):
    """A module that calls the model twice, and returns the results of the second call."""

    def __init__(
        self, module: torch.nn.Module, snapshot: Callable[[], Snapshot], nest: Callable[..., Any]
    ) -> None:
        super().__init__()
        self.module, self._snapshot, self._nest = module, snapshot, nest
        self.joint_guards: set[Any] = set()
        """The guards that relate the two calls' sizes. Export would undo an assigned flag."""

    def forward(self, first: list[Any], second: list[Any]) -> list[Any]:
        start, symbols = self._snapshot(), [free_symbols(_sizes(x)) for x in (first, second)]
        try:
            with traced_data(start):
                for leaves in (first, second):
                    args, kwargs = self._nest(leaves)
                    results = self.module(*args, **kwargs)
        finally:
            start.restore()
        for size in _sizes(first)[:1]:
            conditions = [each.expr for each in size.node.shape_env.guards]
            self.joint_guards |= {x for x in conditions if all(x.has(*each) for each in symbols)}
        return tree_leaves(results)


def _sizes(leaves: list[Any]) -> list[torch.SymInt]:
    every = (size for x in leaves for size in (x.shape if isinstance(x, Tensor) else [x]))
    return [size for size in every if isinstance(size, torch.SymInt)]
