"""Finds what a call changes in the model's Python objects. Export sees only writes to tensors.

An attribute that a call reads and then rebinds to a tensor of the same shape and type becomes
state. Any other change must make no difference to the next call, or the model is refused.
"""

import contextlib
import inspect
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.export import ExportedProgram, _trace
from torch.export.graph_signature import OutputKind
from torch.fx.experimental.symbolic_shapes import optimization_hint

from tilewright.frontend import memos, repeats
from tilewright.frontend.eager_paths import traced_data
from tilewright.frontend.functionalize import functionalized
from tilewright.frontend.programs import memory_of, name_constants, stored_inputs
from tilewright.frontend.repeats import Subject, Tracer
from tilewright.frontend.snapshots import Snapshot
from tilewright.frontend.volatile.readings import reveal_all
from tilewright.frontend.volatile.watch import refusing_volatile_values
from tilewright_runtime import CompileError

_MAX_NAMES = 4


def trace_with_state(subjects: Mapping[str, Subject], trace: Tracer) -> dict[str, ExportedProgram]:
    """Traces each entry point, with rebound attributes as state. Leaves the models unchanged."""

    def watched(subject: Subject, carried: Collection[str]) -> tuple[ExportedProgram, _Call]:
        with (
            refusing_volatile_values(original),
            _Call(models, original, carried).watching(subject.module) as call,
        ):
            program = trace(subject.module, subject.args, subject.kwargs, subject.dynamic_shapes)
        name_constants(program, Snapshot(subject.model).tensors())
        return program, call

    first, *others = subjects.values()
    models = SimpleNamespace(**{k: x.model for k, x in subjects.items()}) if others else first.model
    original, programs, calls = Snapshot(models), {}, {}
    try:
        for name, subject in subjects.items():
            programs[name], calls[name] = watched(subject, ())
            original.restore()
        if not any(call.changes for call in calls.values()):
            return programs
        uses = [_uses(program, original.tensors()) for program in programs.values()]
        read, written = (set[str]().union(*each) for each in zip(*uses, strict=True))
        carried: dict[str, list[str]] = {}
        for name, call in calls.items():
            rebound = [path for path in call.changes if call.keeps_its_type(path)]
            carried[name] = [path for path in rebound if path in read or call.has_moved(path)]
            _refuse_aliases(call, carried[name], written)
            if rest := [path for path in call.changes if path not in rebound]:
                # `repeats` proves a change harmless only to later calls of the same entry point.
                if others:
                    raise _refusal(rest, has_others=True)
                with refusing_volatile_values(original):
                    is_harmless = repeats.calls_are_alike(first, {*carried[name], *written}, trace)
                original.restore()
                if is_harmless and any(_is_traced(call.after.values.get(x)) for x in rest):
                    is_harmless = memos.sizes_are_forgotten(first, programs[name], trace)
                    original.restore()
                if not is_harmless:
                    raise _refusal(rest, has_others=False)
        if paths := {path for each in carried.values() for path in each}:
            for path in paths:  # clones them, so that no two share memory
                original.putter(path)(original.values[path].detach().clone())
            apart = Snapshot(models)
            for name, subject in subjects.items():
                programs[name], _ = watched(subject, carried[name])
                apart.restore()
    finally:
        original.restore()
    return programs


@dataclass
class _Call:
    """Hooks that record what one traced call changes, while parameters and buffers are fake.

    `carried` has the paths of the rebound attributes that become state.
    """

    model: Any
    original: Snapshot
    carried: Collection[str]
    before: Snapshot = field(init=False)
    after: Snapshot = field(init=False)
    changes: list[str] = field(default_factory=list)
    _arguments: Snapshot = field(init=False)
    _depth: int = 0
    _patches: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @contextlib.contextmanager
    def watching(self, module: torch.nn.Module) -> Iterator["_Call"]:
        with (
            module.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True),
            module.register_forward_hook(self._leave),
            # Export's own hook covers only the outermost module's buffers, and cannot swap two.
            mock.patch.object(_trace, "register_buffer_assignment_hook"),
            self._patches,
        ):
            yield self

    def _enter(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """Takes a snapshot, and gives the model clones of the state, so aliases keep old values."""
        self._depth += 1
        if self._depth == 1:
            named = inspect.signature(module.forward).bind(*args, **kwargs).arguments
            self._arguments = Snapshot(SimpleNamespace(**named))
            self.before = Snapshot(self.model)
            for path in self.carried:
                self.before.putter(path)(self.before.values[path].clone())
            self._patches.enter_context(traced_data(self.before))

    def _leave(self, _module: torch.nn.Module, _args: Any, results: Any) -> None:
        """Records the changes and undoes them, and copies the new state into the old tensors."""
        self._depth -= 1
        if not self._depth:
            self._patches.close()
            reveal_all(results)
            self.after = Snapshot(self.model)
            self.changes = self._real_changes()
            self.before.restore()
            if changed := self._arguments.changes(Snapshot(self._arguments.root)):
                raise CompileError(
                    f"a call changes {_listed(changed)} in its arguments, and a program writes "
                    "back only to their tensors; change a copy of the container, and return that"
                )
            for path in self.carried:
                old, new = self.before.values[path], self.after.values[path]
                for sizes in zip(old.shape, new.shape, strict=True):
                    torch._check(sizes[0] == sizes[1])
                old.copy_(new)

    def _real_changes(self) -> list[str]:
        """Lists the changed paths, except where an RNN only rebound its weights to their fakes."""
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
        """Tells whether the path's old tensor is now bound to another path, as in a queue."""
        memory, left = memory_of(self.before.values[path]), self.after.tensors()
        return any(memory_of(left[each]) == memory for each in self.changes if each in left)

    def keeps_its_type(self, path: str) -> bool:
        old, new = (each.values.get(path) for each in (self.before, self.after))
        if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
            return False
        sizes = [optimization_hint(size, fallback=-1) for size in new.shape]
        return (old.dtype, list(old.shape)) == (new.dtype, sizes)


def _is_traced(value: Any) -> bool:
    """Tells whether a value that a call leaves in the model may have come from a dynamic size."""
    return isinstance(value, Tensor | torch.SymInt | torch.SymFloat)


def _uses(program: ExportedProgram, tensors: dict[str, Tensor]) -> tuple[set[str], set[str]]:
    """Returns the paths of the tensors that the graph reads, and of those it writes in place."""
    pure = functionalized(program)
    specs = pure.graph_signature.output_specs
    targets = {spec.target for spec in specs if spec.kind is not OutputKind.USER_OUTPUT}
    read = {memory_of(x) for node, _, x in stored_inputs(program) if node.users}
    written = {memory_of(x) for _, spec, x in stored_inputs(pure) if spec.target in targets}
    paths = [{path for path, x in tensors.items() if memory_of(x) in of} for of in (read, written)]
    return paths[0], paths[1]


def _refuse_aliases(call: _Call, carried: Collection[str], written: Collection[str]) -> None:
    """Refuses state that shares written memory with another tensor, since state gets its own."""
    for snapshot in (call.before, call.after):
        memories = {path: memory_of(x) for path, x in snapshot.tensors().items()}
        for one in carried:
            for other, memory in memories.items():
                if one != other and memory == memories[one] and {one, other} & {*written}:
                    raise CompileError(
                        f"a call binds '{one}' anew, and writes to memory that it shares with "
                        f"'{other}'; give one of them a `clone()`"
                    )


def _listed(paths: list[str]) -> str:
    outermost = [x for x in paths if not any(repeats.lies_in(x, other) for other in paths)]
    names = ", ".join(f"'{path}'" for path in outermost[:_MAX_NAMES])
    return names + " and more" * (len(outermost) > _MAX_NAMES)


def _refusal(paths: list[str], has_others: bool) -> CompileError:
    victim = "another entry point might" if has_others else "the next call would"
    return CompileError(
        f"a call changes {_listed(paths)}, and {victim} differ for it; a program's state must be "
        "tensors that exist before the first call, and keep their shapes and types"
    )
