"""Follows what a call changes in the model. Export sees only the writes to tensors.

An attribute that a call reads and then binds to a tensor like the old one becomes state. Any other
change must make no difference to the next call, or the model is refused.
"""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.export import ExportedProgram, _trace
from torch.export.graph_signature import OutputKind
from torch.fx.experimental.symbolic_shapes import optimization_hint

from tilewright.frontend import repeats
from tilewright.frontend.eager_paths import traced_data
from tilewright.frontend.functionalize import functionalized
from tilewright.frontend.programs import memory_of, name_constants, stored_inputs
from tilewright.frontend.repeats import Subject, Tracer
from tilewright.frontend.snapshots import Snapshot
from tilewright_runtime import CompileError

_MAX_NAMES = 4


def trace_with_state(subject: Subject, dynamic_shapes: Any, trace: Tracer) -> ExportedProgram:
    """The model is left as it was."""

    def watched(carried: Collection[str]) -> tuple[ExportedProgram, _Call]:
        with _Call(subject.model, original, carried).watching(subject.module) as call:
            return trace(subject.module, subject.args, subject.kwargs, dynamic_shapes), call

    original = Snapshot(subject.model)
    try:
        program, call = watched(())
        original.restore()
        if call.changes:
            read, written = _uses(program, original.tensors())
            rebound = [path for path in call.changes if call.keeps_its_type(path)]
            carried = [path for path in rebound if path in read or call.has_moved(path)]
            _refuse_aliases(call, carried, written)
            if others := [path for path in call.changes if path not in rebound]:
                if not repeats.calls_are_alike(subject, {*carried, *written}, trace):
                    raise _refusal(others)
                original.restore()
            for path in carried:  # each gets memory of its own
                original.putter(path)(original.values[path].detach().clone())
            if carried:
                program, _ = watched(carried)
        name_constants(program, Snapshot(subject.model).tensors())
    finally:
        original.restore()
    return program


@dataclass
class _Call:
    """Looks at the model from inside the trace, where its parameters and buffers are fake."""

    model: Any
    original: Snapshot
    carried: Collection[str]
    before: Snapshot = field(init=False)
    after: Snapshot = field(init=False)
    changes: list[str] = field(default_factory=list)
    _depth: int = 0
    _patches: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @contextlib.contextmanager
    def watching(self, module: torch.nn.Module) -> Iterator["_Call"]:
        with (
            module.register_forward_pre_hook(self._enter, prepend=True),
            module.register_forward_hook(self._leave),
            # Export's own handling covers only the outermost module's buffers, and cannot swap two.
            mock.patch.object(_trace, "register_buffer_assignment_hook"),
            self._patches,
        ):
            yield self

    def _enter(self, *_hook_arguments: Any) -> None:
        """The model works on copies, which leaves the old values whole for those who hold them."""
        self._depth += 1
        if self._depth == 1:
            self.before = Snapshot(self.model)
            for path in self.carried:
                self.before.putter(path)(self.before.values[path].clone())
            self._patches.enter_context(traced_data(self.before))

    def _leave(self, *_hook_arguments: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self._patches.close()
            self.after = Snapshot(self.model)
            self.changes = self._real_changes()
            self.before.restore()
            for path in self.carried:
                old, new = self.before.values[path], self.after.values[path]
                for sizes in zip(old.shape, new.shape, strict=True):
                    torch._check(sizes[0] == sizes[1])
                old.copy_(new)

    def _real_changes(self) -> list[str]:
        """An RNN rebinds its list of weights to their fakes, which is no change outside a trace."""
        before, after = self.before.values, self.after.values
        fakes = {
            id(real): before[path]
            for path, real in self.original.tensors().items()
            if path in before and before[path] is not real and before[path] is after.get(path)
        }
        return [
            path
            for path in self.before.changes(self.after)
            if (fake := fakes.get(id(before.get(path)))) is None or fake is not after.get(path)
        ]

    def has_moved(self, path: str) -> bool:
        """Whether its old tensor lies elsewhere now, as in a queue."""
        memory, left = memory_of(self.before.values[path]), self.after.tensors()
        return any(memory_of(left[each]) == memory for each in self.changes if each in left)

    def keeps_its_type(self, path: str) -> bool:
        old, new = (each.values.get(path) for each in (self.before, self.after))
        if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
            return False
        sizes = [optimization_hint(size, fallback=-1) for size in new.shape]
        return (old.dtype, list(old.shape)) == (new.dtype, sizes)


def _uses(program: ExportedProgram, tensors: dict[str, Tensor]) -> tuple[set[str], set[str]]:
    """The paths of the tensors that the graph reads, and of those that it writes in place."""
    pure = functionalized(program)
    specs = pure.graph_signature.output_specs
    targets = {spec.target for spec in specs if spec.kind is not OutputKind.USER_OUTPUT}
    read = {memory_of(x) for node, _, x in stored_inputs(program) if node.users}
    written = {memory_of(x) for _, spec, x in stored_inputs(pure) if spec.target in targets}
    paths = [{path for path, x in tensors.items() if memory_of(x) in of} for of in (read, written)]
    return paths[0], paths[1]


def _refuse_aliases(call: _Call, carried: Collection[str], written: Collection[str]) -> None:
    """State is kept apart, which shows only if one of two that share memory is written."""
    for snapshot in (call.before, call.after):
        memories = {path: memory_of(x) for path, x in snapshot.tensors().items()}
        for one in carried:
            for other, memory in memories.items():
                if one != other and memory == memories[one] and {one, other} & {*written}:
                    raise CompileError(
                        f"a call binds '{one}' anew, and writes to memory that it shares with "
                        f"'{other}'; give one of them a `clone()`"
                    )


def _refusal(paths: list[str]) -> CompileError:
    outermost = [x for x in paths if not any(repeats.lies_in(x, other) for other in paths)]
    names = ", ".join(f"'{path}'" for path in outermost[:_MAX_NAMES])
    return CompileError(
        f"a call changes {names}{' and more' * (len(outermost) > _MAX_NAMES)}, and the next call "
        "would differ for it; a program's state must be tensors that exist before the first call, "
        "and keep their shapes and types"
    )
