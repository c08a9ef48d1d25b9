"""Builds the parts of the runtime's `Signature` that describe tensors and their nesting."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument
from torch.utils._pytree import TreeSpec

from tilewright.frontend.export import PARAMETERS
from tilewright.frontend.guards import formula
from tilewright.frontend.recording.traced import Recording, part_type, supported
from tilewright_runtime import CompileError
from tilewright_runtime.format import trees
from tilewright_runtime.format.signature import Signature, TensorSpec

DimensionNames = Mapping[tuple[int, int], str]
"""The user's names for axes, keyed by (position of the input tensor, axis)."""


def nesting(program: ExportedProgram) -> Signature:
    """Returns a signature that has the nesting of arguments and results, but no tensors yet."""
    specs = program.graph_signature
    examples = {node.name: node.meta.get("val") for node in program.graph.nodes}

    def leaves(listed: Sequence[Any], kind: InputKind | OutputKind) -> Iterator[trees.Tree]:
        return (_leaf(x.arg, examples.get(x.arg.name)) for x in listed if x.kind == kind)

    arguments = leaves(specs.input_specs, InputKind.USER_INPUT)
    results = leaves(specs.output_specs, OutputKind.USER_OUTPUT)
    args, kwargs = _tree(program.call_spec.in_spec, arguments)["tuple"]
    result = _tree(program.call_spec.out_spec, results)
    traced = (program.module_call_graph[0].signature.forward_arg_names or [])[: len(args["tuple"])]
    parameters = tuple(program.graph_module.meta.get(PARAMETERS, traced))
    return Signature(
        (), (), tuple(args["tuple"]), result, dict(kwargs["dict"]), parameters=parameters
    )


def real_shape(x: torch.Tensor) -> list[Any]:
    return [*x.shape, *[2] * x.is_complex()]


def describe(name: str, value: torch.Tensor, state: Recording) -> TensorSpec:
    shape = tuple(formula(size, state.symbols) for size in real_shape(value))
    return TensorSpec(name, supported(part_type(value.dtype)), shape)


def _leaf(argument: Any, example: Any) -> trees.Tree:
    if isinstance(argument, ConstantArgument):
        return {"constant": argument.value}
    if isinstance(argument, TensorArgument):
        return trees.COMPLEX if example.is_complex() else trees.TENSOR
    return trees.NUMBER


def _tree(spec: TreeSpec, leaves: Iterator[trees.Tree]) -> trees.Tree:
    if spec.is_leaf():
        return next(leaves)
    kind, keys = _kind(spec)
    children = [_tree(child, leaves) for child in spec.children()]
    if keys is None:
        return {kind: children}
    if not all(isinstance(key, str | int) for key in keys):
        raise CompileError("the keys of a dict of arguments or results must be strings or integers")
    return {kind: [list(entry) for entry in zip(keys, children, strict=True)]}


def _kind(spec: TreeSpec) -> tuple[str, Sequence[Any] | None]:
    """Returns the kind of container that the runtime builds for a pytree node, and its keys."""
    if isinstance(spec.type, type) and issubclass(spec.type, Mapping):
        keys = spec.context[1] if issubclass(spec.type, defaultdict) else spec.context
        return "record" if dataclasses.is_dataclass(spec.type) else "dict", keys
    if dataclasses.is_dataclass(spec.type):
        return "record", spec.context[0]
    fields = getattr(spec.context, "_fields", None) or getattr(spec.type, "__match_args__", None)
    if fields and len(fields) == spec.num_children:
        return "namedtuple", fields
    return "list" if spec.type is list else "tuple", None
