"""Compiles each graph that TorchDynamo captures, at its first call."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import optimization_hint

from tilewright import api
from tilewright.dynamo.views import example, split_off_views
from tilewright_runtime import ArgumentError, Error, Program


def backend(
    module: GraphModule, _examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> "CompiledGraph":
    """`options` are keyword arguments of `tilewright.compile`."""
    return CompiledGraph(module, options or {})


class CompiledGraph:
    """Dynamo passes parameters as arguments, so a change to one shows in the next call."""

    def __init__(self, module: GraphModule, options: Mapping[str, Any]) -> None:
        self._module, self._options = module, options
        self._core, self._views = split_off_views(module)
        nodes = module.graph.find_nodes(op="placeholder")
        examples = [example(node) for node in nodes]
        # A Python float comes as a tensor, which the graph reads at once.
        self._floats = {at for at, node in enumerate(nodes) if _is_float(node)}
        self._tensors = [
            at
            for at, each in enumerate(examples)
            if torch.is_tensor(each) and at not in self._floats
        ]
        axes = {
            (position, axis): size.node.expr
            for position, at in enumerate(self._tensors)
            for axis, size in enumerate(examples[at].shape)
            if isinstance(size, torch.SymInt)
        }
        self._dynamic = tuple(
            {axis: torch.export.Dim.AUTO for of, axis in axes if of == position}
            for position in range(len(self._tensors))
        )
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
        self._programs: dict[tuple[Any, ...], list[Program]] = {}

    def __call__(self, *args: Any) -> Any:
        try:
            results = self._run(args)
        except ArgumentError:  # the graph writes to an argument that is a view of another
            return self._module(*args)
        return self._views(*args, *map(_like_eager, results, self._results))

    def _run(self, args: Sequence[Any]) -> list[Any]:
        args = [np.float64(x.item()) if at in self._floats else x for at, x in enumerate(args)]
        tensors = [args[at] for at in self._tensors]
        programs = self._programs.setdefault(tuple(repr(args[at]) for at in self._numbers), [])
        for program in programs:
            try:
                return program(*tensors)
            except ArgumentError:
                if _fits(program, tensors):
                    raise
        programs.append(self._compile(args, tensors))
        return programs[-1](*tensors)

    def _compile(self, args: Sequence[Any], tensors: Sequence[torch.Tensor]) -> Program:
        def graph(*traced: torch.Tensor) -> Any:
            values = dict(enumerate(args)) | dict(zip(self._tensors, traced, strict=True))
            values |= {at: traced[of].shape[axis] for at, (of, axis) in self._sizes.items()}
            with torch.fx.traceback.preserve_node_meta():  # keeps the user's lines
                return torch.fx.Interpreter(self._core).run(*values.values())

        examples = tuple(each.detach() for each in tensors)
        return api.compile(graph, examples, None, self._dynamic or None, **self._options)


def _is_float(node: Node) -> bool:
    is_double = getattr(example(node), "dtype", None) == torch.float64
    return is_double and node.meta["grapharg"].pass_arg_as_tensor and not example(node).dim()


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
    result = torch.as_tensor(result)
    strides = [optimization_hint(stride) for stride in expected.stride()]
    if strides != sorted(strides, reverse=True):
        order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
        result = torch.empty_permuted(result.shape, order, dtype=result.dtype).copy_(result)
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
