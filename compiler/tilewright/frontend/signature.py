"""The runtime's `Signature` for an exported program."""

import itertools
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument
from torch.utils._pytree import TreeSpec

from tilewright_runtime import CompileError, trees
from tilewright_runtime.dtypes import DTYPES, DType, find_dtype
from tilewright_runtime.signature import Signature, Size, TensorSpec

DimensionNames = Mapping[tuple[int, int], str]
"""The user's name for an axis, by the position of the input tensor and of the axis."""

# Export assumes at least 2 for any dynamic size, as a convention and not as a need of the model.
_CONVENTIONAL_MINIMUM = 2


def record_signature(program: ExportedProgram, names: DimensionNames) -> Signature:
    specs = program.graph_signature
    for spec in specs.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            raise CompileError(
                f"the model changes '{spec.target}' in place, which is not supported; "
                "return the new value instead"
            )
    arguments = [spec.arg for spec in specs.input_specs if spec.kind == InputKind.USER_INPUT]
    results = [spec.arg for spec in specs.output_specs]
    call = _tree(program.call_spec.in_spec, iter(arguments))["tuple"]
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    inputs, outputs = (
        [(each.name, values[each.name]) for each in group if isinstance(each, TensorArgument)]
        for group in (arguments, results)
    )
    symbols = _name_symbols([value for _, value in inputs], names)

    def describe(name: str, value: torch.Tensor) -> TensorSpec:
        shape = tuple(_size(size, symbols) for size in value.shape)
        return TensorSpec(name, supported_dtype(value, name), shape)

    return Signature(
        inputs=tuple(describe(name, value) for name, value in inputs),
        outputs=tuple(describe(f"result{i}", value) for i, (_, value) in enumerate(outputs)),
        positional=tuple(call[0]["tuple"]),
        keywords=dict(call[1]["dict"]),
        result=_tree(program.call_spec.out_spec, iter(results)),
        ranges=_ranges(program, symbols),
    )


def supported_dtype(value: torch.Tensor, name: str) -> DType:
    dtype = find_dtype(value.dtype)
    if dtype is None:
        raise CompileError(
            f"'{name}' is {value.dtype}; the supported types are {', '.join(DTYPES)}"
        )
    return dtype


def names_of_dims(args: Sequence[Any], dynamic_shapes: Any) -> DimensionNames:
    """The names of the `torch.export.Dim`s that are given for a plain list of tensors."""
    plain = isinstance(dynamic_shapes, Sequence) and all(map(torch.is_tensor, args))
    names = {}
    for position, dims in enumerate(dynamic_shapes[: len(args)] if plain else []):
        for axis, dim in dims.items() if isinstance(dims, Mapping) else enumerate(dims or []):
            if getattr(dim, "__name__", "").isidentifier():
                names[position, axis] = dim.__name__
    return names


def _tree(spec: TreeSpec, leaves: Iterator[Any]) -> trees.Tree:
    if spec.is_leaf():
        leaf = next(leaves)
        if isinstance(leaf, TensorArgument):
            return trees.TENSOR
        if isinstance(leaf, ConstantArgument):
            return {"constant": leaf.value}
        raise CompileError(f"'{leaf.name}' is a number that varies; pass it as a tensor")
    children = [_tree(child, leaves) for child in spec.children()]
    if isinstance(spec.type, type) and issubclass(spec.type, Mapping):
        if all(isinstance(key, str | int) for key in spec.context):
            return {"dict": [list(entry) for entry in zip(spec.context, children, strict=True)]}
        raise CompileError("the keys of a dict of arguments or results must be strings or integers")
    return {"list" if spec.type is list else "tuple": children}


def _name_symbols(inputs: Sequence[torch.Tensor], names: DimensionNames) -> dict[Any, str]:
    """The user's names where there are any, then d0, d1 and so on."""
    sizes = {
        (position, axis): size.node.expr
        for position, value in enumerate(inputs)
        for axis, size in enumerate(value.shape)
        if isinstance(size, torch.SymInt)
    }
    symbols: dict[Any, str] = {}
    for place, expression in sizes.items():
        if place in names and expression.is_Symbol:
            symbols.setdefault(expression, names[place])
    fresh = (name for name in map("d{}".format, itertools.count()) if name not in names.values())
    for expression in sizes.values():
        for symbol in sorted(expression.free_symbols - symbols.keys(), key=str):
            symbols[symbol] = next(fresh)
    return symbols


def _size(size: int | torch.SymInt, symbols: Mapping[Any, str]) -> Size:
    if isinstance(size, int):
        return size
    expression = size.node.expr
    if expression.is_Integer:
        return int(expression)
    if not expression.free_symbols <= symbols.keys():
        return None
    renamed = {str(symbol): name for symbol, name in symbols.items()}
    return re.sub(r"\w+", lambda word: renamed.get(word[0], word[0]), str(expression))


def _ranges(
    program: ExportedProgram, symbols: Mapping[Any, str]
) -> dict[str, tuple[int, int | None]]:
    ranges: dict[str, tuple[int, int | None]] = {}
    for symbol, name in symbols.items():
        if (bounds := program.range_constraints.get(symbol)) is None:
            continue
        low, high = ranges.get(name, (0, None))
        if bounds.lower > _CONVENTIONAL_MINIMUM:
            low = max(low, int(bounds.lower))
        if bounds.upper < sys.maxsize:
            high = int(bounds.upper) if high is None else min(high, int(bounds.upper))
        if (low, high) != (0, None):
            ranges[name] = (low, high)
    return ranges
