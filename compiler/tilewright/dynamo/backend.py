"""Compiles each graph that TorchDynamo captures, at its first call."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch._inductor.config
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import optimization_hint

from tilewright import api
from tilewright.cache import Cache
from tilewright.dynamo.freezing import Freezer, is_weight, lift_tensors
from tilewright.dynamo.keys import digest, graph_key
from tilewright.dynamo.views import example, split_off_views
from tilewright.fingerprint import fingerprint
from tilewright_runtime import ArgumentError, Error, Program, UsageError
from tilewright_runtime.gpus.description import CUDA

_WEIGHT = "weight"


def backend(
    module: GraphModule, _examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> "CompiledGraph":
    """`options` are `freeze`, and keyword arguments of `tilewright.compile`."""
    return CompiledGraph(module, options or {})


class CompiledGraph:
    """A change to a parameter shows in the next call: it is an argument, or else it is watched."""

    def __init__(self, module: GraphModule, options: Mapping[str, Any]) -> None:
        self._options = dict(options)
        freeze = self._options.pop("freeze", bool(torch._inductor.config.freezing))
        if not isinstance(freeze, bool):
            raise UsageError(f"freeze must be True or False, got {freeze!r}")
        self._module, self._held = lift_tensors(module)
        self._core, self._views = split_off_views(self._module)
        nodes = self._module.graph.find_nodes(op="placeholder")
        self._examples = examples = [example(node) for node in nodes]
        # A Python float comes as a tensor, which the graph reads at once.
        self._floats = {at for at, node in enumerate(nodes) if _is_float(node)}
        if any(getattr(example(node), "is_cuda", False) for node in self._module.graph.nodes):
            _choose_cuda(self._options)
        self._tensors = [
            at
            for at, each in enumerate(examples)
            if torch.is_tensor(each) and at not in self._floats
        ]
        axes = {
            (at, axis): size.node.expr
            for at in self._tensors
            for axis, size in enumerate(examples[at].shape)
            if isinstance(size, torch.SymInt)
        }
        self._dynamic = {at: [axis for of, axis in axes if of == at] for at in self._tensors}
        # Dynamo passes dynamic sizes as numbers too. Other numbers get a program for each value.
        places = {expression: place for place, expression in axes.items()}
        self._sizes = {
            at: places[each.node.expr]
            for at, each in enumerate(examples)
            if isinstance(each, torch.SymInt) and each.node.expr in places
        }
        known = {*self._tensors, *self._sizes}
        self._numbers = [at for at, node in enumerate(nodes) if node.users and at not in known]
        self._results = [example(node) for node in self._core.graph.output_node().args[0]]
        first_held = len(nodes) - len(self._held)
        self._freezer = Freezer(
            at
            for at in self._tensors
            if (at >= first_held and options.get("freeze", True))
            or (freeze and is_weight(nodes[at]))
            if not self._dynamic[at] and not _is_written(examples[at])
        )

    def __call__(self, *args: Any) -> Any:
        args = (*args, *self._held)
        try:
            results = self._run(args)
        except ArgumentError:  # the graph writes to an argument that is a view of another
            return self._module(*args)
        return self._views(*args, *map(_like_eager, results, self._results))

    def _run(self, given: Sequence[Any]) -> list[Any]:
        args = [np.float64(x.item()) if at in self._floats else x for at, x in enumerate(given)]
        snapshot = self._freezer.snapshot(args)
        frozen = snapshot.positions
        tensors = [args[at] for at in self._tensors if at not in frozen]
        programs = snapshot.programs.setdefault(tuple(repr(args[at]) for at in self._numbers), [])
        for program in programs:
            try:
                return _call(program, tensors, args, frozen)
            except ArgumentError:
                if _fits(program, tensors):
                    raise
        program = self._obtain(args, frozen)
        # Batch norm updates its statistics unseen, until they turn up as the program's state.
        state = {spec.name for spec in program.signature.state}
        if written := [at for at in frozen if f"{_WEIGHT}{at}" in state]:
            self._freezer.thaw(written)
            return self._run(given)
        programs.append(program)
        return _call(program, tensors, args, frozen)

    def _obtain(self, args: Sequence[Any], frozen: frozenset[int]) -> Program:
        cache = Cache.from_environment()
        key = self._key(args, frozen) if cache else None
        if cache is None or key is None:
            return self._compile(args, frozen)
        # The key leaves dynamic sizes out. Those that a program refuses get the next entry.
        tensors = [args[at] for at in self._tensors if at not in frozen]
        for number in itertools.count():
            entry = digest(key, number)
            program = cache.load(entry, self._options.get("threads"))
            if program is None:
                break
            if _fits(program, tensors):
                return program
        program = self._compile(args, frozen)
        if fingerprint() is not None and _fits(program, tensors):
            cache.store(entry, program)
        return program

    def _key(self, args: Sequence[Any], frozen: frozenset[int]) -> str | None:
        inputs: dict[int, Any] = {at: args[at] for at in (*self._numbers, *sorted(frozen))}
        for at in self._tensors:
            if type(args[at]) not in (torch.Tensor, torch.nn.Parameter):
                return None
            if at not in frozen:
                each = self._examples[at]
                layout = (each.shape, each.stride(), each.storage_offset())
                inputs[at] = [each.dtype, each.device, str(layout), self._dynamic[at]]
        return graph_key(self._core, [inputs, self._sizes], self._options)

    def _compile(self, args: Sequence[Any], frozen: frozenset[int]) -> Program:
        passed = [at for at in self._tensors if at not in frozen]
        module = torch.nn.Module()
        for at in sorted(frozen):
            module.register_buffer(f"{_WEIGHT}{at}", args[at].detach())

        def graph(*traced: torch.Tensor) -> Any:
            values = dict(enumerate(args)) | dict(zip(passed, traced, strict=True))
            values |= {at: getattr(module, f"{_WEIGHT}{at}") for at in frozen}
            values |= {at: values[of].shape[axis] for at, (of, axis) in self._sizes.items()}
            with torch.fx.traceback.preserve_node_meta():  # keeps the user's lines
                return torch.fx.Interpreter(self._core).run(*values.values())

        examples = tuple(args[at].detach() for at in passed)
        dynamic = tuple(dict.fromkeys(self._dynamic[at], torch.export.Dim.AUTO) for at in passed)
        if not frozen:
            return api.compile(graph, examples, None, dynamic or None, **self._options)
        module.forward = graph
        return api.compile(module, examples, None, (dynamic,) if passed else None, **self._options)


def _choose_cuda(options: dict[str, Any]) -> None:
    target = options.setdefault("target", CUDA)
    if not str(target).startswith(CUDA):
        raise UsageError(
            f"the model's tensors are on a CUDA device, which the target '{target}' cannot read; "
            "move them to the CPU, or leave the target out"
        )


def _call(
    program: Program, tensors: Sequence[torch.Tensor], args: Sequence[Any], frozen: frozenset[int]
) -> list[Any]:
    if frozen and program.signature.updates:
        written = {_memory(tensors[at]) for at in program.signature.updates if at < len(tensors)}
        if any(_memory(args[at]) in written for at in frozen):
            raise ArgumentError("the graph writes to a view of a frozen weight")
    return program(*tensors)


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_written(traced: torch.Tensor) -> bool:
    return not traced.is_inference() and traced._version > 0


def _is_float(node: Node) -> bool:
    is_double = getattr(example(node), "dtype", None) == torch.float64
    was_number = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
    return is_double and was_number and not example(node).dim()


def _fits(program: Program, tensors: Sequence[torch.Tensor]) -> bool:
    try:
        program.signature.check(tensors)
    except ArgumentError:
        return False
    return True


def _like_eager(result: Any, expected: Any) -> Any:
    """With the memory layout, and the need of a gradient, that the code after the graph expects."""
    if not torch.is_tensor(expected):
        return result
    result = torch.as_tensor(result, device=expected.device)
    strides = [optimization_hint(stride) for stride in expected.stride()]
    if strides != sorted(strides, reverse=True):
        order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
        kind = {"dtype": result.dtype, "device": result.device}
        result = torch.empty_permuted(result.shape, order, **kind).copy_(result)
    if expected.requires_grad:
        return _WithoutGradient.apply(torch.empty(0, requires_grad=True), [result])
    return result


class _WithoutGradient(torch.autograd.Function):
    """Makes `backward` fail. It would otherwise leave out this graph's share, and say nothing."""

    @staticmethod
    def forward(_context: Any, _anchor: torch.Tensor, held: list[torch.Tensor]) -> torch.Tensor:
        return held[0]

    @staticmethod
    def backward(_context: Any, _gradient: torch.Tensor) -> Any:
        raise Error("the tilewright backend is for inference, and computes no gradients")
