"""Compiles each graph that TorchDynamo captures, at its first call."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch._inductor.config
from torch.fx import GraphModule, Node

from tilewright import api
from tilewright.core.errors import UnsupportedModelError
from tilewright.dynamo.cache import Cache
from tilewright.dynamo.fingerprint import fingerprint
from tilewright.dynamo.freezing import Freezer, is_held, is_weight, lift_tensors
from tilewright.dynamo.keys import digest, graph_key
from tilewright.dynamo.numbers import Numbers, carried
from tilewright.dynamo.results import Results
from tilewright.dynamo.views import example, split_off_views
from tilewright.frontend.recording.generator import refusing_draws
from tilewright.schemes import requested
from tilewright_runtime import ArgumentError, CompileError, Program, UsageError
from tilewright_runtime.calls import gradients
from tilewright_runtime.calls.effects import CannotWriteBack
from tilewright_runtime.format.gpu_info import CUDA

ORIGIN = "tilewright_origin"
"""The key of an exported node's `custom` meta that names the Dynamo node that it comes from."""

_WEIGHT = "weight"


class TooManyPrograms(CompileError):
    pass


@dataclass(frozen=True)
class _Call:
    args: Sequence[Any]
    frozen: frozenset[int]
    tensors: dict[int, torch.Tensor]
    """The program's arguments: the tensors that are not frozen, and those that carry numbers."""
    fixed: tuple[Any, ...]
    threads: int

    def fits(self, program: Program) -> bool:
        try:
            program.signature.check(list(self.tensors.values()))
        except ArgumentError:
            return False
        return True

    def run(self, program: Program) -> list[Any]:
        tensors, updates = list(self.tensors.values()), program.signature.updates
        if self.frozen and updates:
            written = {_memory(tensors[at]) for at in updates if at < len(tensors)}
            if any(_memory(self.args[at]) in written for at in self.frozen):
                raise CannotWriteBack("the graph writes to a view of a frozen weight")
        if program.threads != self.threads:
            program.threads = self.threads
        # Only the graph knows which results need a gradient, so the program must not guard them.
        was_enabled = torch.is_grad_enabled()
        try:
            torch._C._set_grad_enabled(False)
            return program(*tensors)
        finally:
            torch._C._set_grad_enabled(was_enabled)


class CompiledGraph:
    """One of Dynamo's graphs, with the programs that have been compiled for it.

    A change to a parameter shows in the next call: each is an argument, or is frozen and watched.
    """

    def __init__(self, module: GraphModule, options: Mapping[str, Any]) -> None:
        self._options = dict(options)
        needs_constants = any(x.needs_constants for x in requested(options.get("precision")))
        by_default = needs_constants or bool(torch._inductor.config.freezing)
        freeze = self._options.pop("freeze", by_default)
        if not isinstance(freeze, bool):
            raise UsageError(f"freeze must be True or False, got {freeze!r}")
        self.module, self.held = lift_tensors(module)
        for node in self.module.graph.nodes:
            node.meta["custom"] = node.meta.get("custom", {}) | {ORIGIN: node.name}
        self._core, self._views = split_off_views(self.module)
        nodes = self.module.graph.find_nodes(op="placeholder")
        self._examples = examples = [example(node) for node in nodes]
        # Dynamo passes a Python float as a tensor, on which the graph at once calls `item`.
        self._floats = {at for at, node in enumerate(nodes) if _is_float(node)}
        values = map(example, self.module.graph.nodes)
        self._gpu = next((x.get_device() for x in values if getattr(x, "is_cuda", False)), None)
        if self._gpu is not None:
            _choose_cuda(self._options)
        tensors = (at for at, each in enumerate(examples) if torch.is_tensor(each))
        self._tensors = [at for at in tensors if at not in self._floats]
        axes = {
            (at, axis): size.node.expr
            for at in self._tensors
            for axis, size in enumerate(examples[at].shape)
            if isinstance(size, torch.SymInt)
        }
        self._dynamic = {at: [axis for of, axis in axes if of == at] for at in self._tensors}
        # Dynamo passes dynamic sizes as numbers too.
        axis_of = {expression: axis for axis, expression in axes.items()}
        self._sizes = {
            at: axis_of[each.node.expr]
            for at, each in enumerate(examples)
            if isinstance(each, torch.SymInt) and each.node.expr in axis_of
        }
        known = {*self._tensors, *self._sizes}
        self._numbers = Numbers([at for at, x in enumerate(nodes) if x.users and at not in known])
        self._results = Results([example(x) for x in self._core.graph.output_node().args[0]])
        self._recorded_writes = [
            at for at in self._tensors if _is_written(examples[at]) and examples[at].requires_grad
        ]
        self._freezer = Freezer(
            at
            for at in self._tensors
            if (is_held(nodes[at]) and options.get("freeze", True))
            or (freeze and is_weight(nodes[at]))
            if not self._dynamic[at] and not _is_written(examples[at])
        )

    def __call__(self, *args: Any) -> Any:
        args = (*args, *self.held)
        gradients.refuse_transforms(torch, args)
        versions = [(args[at], args[at]._version) for at in self._recorded_writes]
        try:
            results = list(self._run(args))
        except CannotWriteBack:  # the graph writes to an argument that is a view of another
            return self.module(*args)
        self._results.adapt(results, args, [x for x, old in versions if x._version != old])
        return self._views.forward(*args, *results)

    def _run(self, given: Sequence[Any]) -> list[Any]:
        args = [np.float64(x.item()) if at in self._floats else x for at, x in enumerate(given)]
        snapshot = self._freezer.snapshot(args)
        frozen, carriers = snapshot.positions, self._numbers.carriers(args)
        tensors = {at: args[at] for at in self._tensors if at not in frozen} | carriers
        threads = self._options.get("threads") or torch.get_num_threads()
        call = _Call(args, frozen, tensors, self._numbers.fixed(args, carriers), threads)
        for program in snapshot.programs.get(call.fixed, ()):
            try:
                return call.run(program)
            except ArgumentError:
                if call.fits(program):
                    raise
        if sum(map(len, snapshot.programs.values())) >= torch._dynamo.config.recompile_limit:
            raise TooManyPrograms(
                "a number or a size that the graph needs to know keeps changing, and the graph has "
                "reached torch._dynamo.config.recompile_limit; pass the number as a tensor"
            )
        try:
            with self._on_its_gpu():
                program = self._obtain(call)
        except UnsupportedModelError:
            if not carriers:
                raise
            self._numbers.may_be_dynamic = False
            return self._run(given)
        # Batch norm updates its statistics without a version bump, so we only find them as state.
        state = {spec.name for spec in program.signature.state}
        if written := [at for at in frozen if f"{_WEIGHT}{at}" in state]:
            self._freezer.thaw(written)
            return self._run(given)
        snapshot.programs.setdefault(call.fixed, []).append(program)
        with self._on_its_gpu():
            return call.run(program)

    def _on_its_gpu(self) -> AbstractContextManager[object]:
        """Selects the graph's GPU, since a program stays on the one where it is first used."""
        return nullcontext() if self._gpu is None else torch.cuda.device(self._gpu)

    def _obtain(self, call: _Call) -> Program:
        """Loads a program that accepts the call from the cache, or compiles and stores one."""
        cache = Cache.from_environment()
        key = self._key(call) if cache else None
        if cache is None or key is None:
            return self._compile(call)
        # The key omits dynamic sizes, so it has numbered entries. Take the first that accepts them.
        for number in itertools.count():
            entry = digest(key, number)
            program = cache.load(entry, self._options.get("threads"))
            if program is None:
                break
            if call.fits(program):
                return program
        program = self._compile(call)
        if fingerprint() is not None and call.fits(program):
            cache.store(entry, program)
        return program

    def _key(self, call: _Call) -> str | None:
        inputs: dict[int, Any] = {at: call.args[at] for at in sorted(call.frozen)}
        for at in self._tensors:
            if type(call.args[at]) not in (torch.Tensor, torch.nn.Parameter):
                return None
            if at not in call.frozen:
                each = self._examples[at]
                layout = (each.shape, each.stride(), each.storage_offset())
                inputs[at] = [each.dtype, each.device, str(layout), self._dynamic[at]]
        return graph_key(self._core, [inputs, call.fixed, self._sizes], self._options)

    @refusing_draws("its random numbers must follow torch.manual_seed")
    def _compile(self, call: _Call) -> Program:
        module, args, frozen = torch.nn.Module(), call.args, call.frozen
        for at in sorted(frozen):
            module.register_buffer(f"{_WEIGHT}{at}", args[at].detach())

        def graph(*traced: torch.Tensor) -> Any:
            values = dict(enumerate(args))
            for at, each in zip(call.tensors, traced, strict=True):
                values[at] = each if at in self._dynamic else carried(each, args[at])
            values |= {at: getattr(module, f"{_WEIGHT}{at}") for at in frozen}
            values |= {at: values[of].shape[axis] for at, (of, axis) in self._sizes.items()}
            with torch.fx.traceback.preserve_node_meta():  # keeps the user's lines
                return torch.fx.Interpreter(self._core).run(*values.values())

        examples = tuple(each.detach() for each in call.tensors.values())
        axes = (self._dynamic.get(at, [0][: each.dim()]) for at, each in call.tensors.items())
        dynamic = tuple(dict.fromkeys(each, torch.export.Dim.AUTO) for each in axes)
        if not frozen:
            return api.compile(graph, examples, None, dynamic or None, **self._options)
        module.forward = graph
        return api.compile(module, examples, None, (dynamic,) if dynamic else None, **self._options)


def _choose_cuda(options: dict[str, Any]) -> None:
    target = options.setdefault("target", CUDA)
    if not str(target).startswith(CUDA):
        raise UsageError(
            f"the model's tensors are on a CUDA device, which the target '{target}' cannot read; "
            "move them to the CPU, or leave the target out"
        )


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_written(traced: torch.Tensor) -> bool:
    return not traced.is_inference() and traced._version > 0


def _is_float(node: Node) -> bool:
    is_double = getattr(example(node), "dtype", None) == torch.float64
    was_number = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
    return is_double and was_number and not example(node).dim()
