"""Imports each exported program as a function of primitives, and puts its weights in the table.

An entry point takes the arguments and then the state, which is the buffers that the model changes
and any random generator. It returns the results, the new value of each argument that it changes,
and the whole state. A complex tensor among these has a last axis of its two parts.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, OutputKind
from torch.fx import Node
from torch.utils._pytree import tree_structure

from tilewright.core.unit import Unit
from tilewright.frontend import guards, signature
from tilewright.frontend.export import tracing
from tilewright.frontend.functionalize import identical_results
from tilewright.frontend.interpreter import recording, run_graph
from tilewright.frontend.recording import generator, primitives
from tilewright.frontend.recording.symbols import static
from tilewright.frontend.recording.traced import (
    CURRENT,
    Recording,
    Traced,
    element_type,
    part_type,
    supported,
)
from tilewright.frontend.saved_branches import SavedBranches
from tilewright.frontend.size_branches import COMPARISONS
from tilewright.frontend.state import Buffer, PureEntry, find_state, name_of
from tilewright.mlir import attributes, func, ir, ops, tags, tensors
from tilewright_runtime import CompileError
from tilewright_runtime.format.signature import GENERATOR, INITIAL_STATE, Signature

_CANNOT_IMPORT = "the model cannot be imported"


def import_torch(
    exported: Mapping[str, ExportedProgram],
    name: str,
    names: Mapping[str, signature.DimensionNames] | None = None,
    masks_isolate: bool = False,
) -> Unit:
    """Makes one unit of the programs. The keys of both mappings are the entry points' names.

    `masks_isolate` marks the module with `tags.MASKS_ISOLATE`, for masks that are Tilewright's own.
    """
    with tracing(_CANNOT_IMPORT):
        entries = {key: PureEntry(each) for key, each in exported.items()}
    # Any casts of autocast are in the graph by now.
    with tracing(_CANNOT_IMPORT), torch.autocast("cpu", enabled=False):
        buffers = find_state(entries)
        unit, has_drawn = _import_entries(entries, buffers, names or {}, masks_isolate)
        if has_drawn:  # only decomposition reveals random draws, so import again with a generator
            buffers.append(Buffer(GENERATOR, generator.initial_generator()))
            unit, _ = _import_entries(entries, buffers, names or {}, masks_isolate)
    unit.name = name
    return unit


def _import_entries(
    entries: Mapping[str, PureEntry],
    buffers: Sequence[Buffer],
    names: Mapping[str, signature.DimensionNames],
    masks_isolate: bool,
) -> tuple[Unit, bool]:
    """Returns the unit, and whether any entry point draws random numbers."""
    unit, signatures, draws = Unit(ir.Module.create()), {}, 0
    if masks_isolate:
        attributes.put(unit.op, tags.MASKS_ISOLATE, True)
    shared = Recording(unit)
    initial = {k: x for each in buffers for k, x in each.by_name(each.stack).items()}
    zeroed = tuple(at for at, values in enumerate(initial.values()) if _is_zero(values))
    # The functions are declared first, so that no weight takes the name of one.
    functions = {key: _declare(unit, key) for key in entries}
    for key, entry in entries.items():
        state = Recording(unit, weights=shared.weights)
        found = _import_entry(functions[key], entry, buffers, state, names.get(key, {}))
        signatures[key], draws = replace(found, zeroed=zeroed), draws + state.draws
    if buffers:
        with recording(shared), _body(_declare(unit, INITIAL_STATE), []) as (_, returned):
            returned += [
                primitives.full(x.shape, 0, x.dtype) if at in zeroed else _load(name, x)
                for at, (name, x) in enumerate(initial.items())
            ]
    unit.signatures = signatures
    return unit, draws > 0


def _import_entry(
    function: ir.Operation,
    entry: PureEntry,
    buffers: Sequence[Buffer],
    state: Recording,
    names: signature.DimensionNames,
) -> Signature:
    examples, count = list(map(_example, entry.arguments)), len(entry.arguments)
    if COMPARISONS not in entry.exported.graph_module.meta:
        state.symbols.least_size = SavedBranches(entry.exported).least_size
    ranges = guards.declare_symbols(state.symbols, entry.program, examples, names)
    stacks = [each.stack for each in buffers]
    inputs = [*zip(map(name_of, entry.arguments), examples, strict=True)]
    inputs += [x for each in buffers for x in each.by_name(each.stack).items()]
    for each in inputs:
        _check_type(*each)
    with recording(state):
        with _body(function, [x for _, x in inputs]) as (block, returned):
            values = _bind_inputs(state, [x for _, x in inputs], block)
            specs = [
                signature.describe(name, value, state)
                for (name, _), value in zip(inputs, values, strict=True)
            ]
            values[:count] = map(_argument, entry.arguments, values[:count])
            guards.replay(state.symbols, entry.exported, values[:count])
            unchanged = {at: x.snapshot() for at, x in enumerate(values) if at >= count}
            nested = tree_structure([*examples, *stacks]).unflatten(values)
            by_buffer = dict(zip(map(id, buffers), nested[count:], strict=True))
            traced = dict(zip(entry.arguments, nested, strict=False))
            traced |= {node: by_buffer[id(each)] for node, each in entry.buffers.items()}
            if buffers and buffers[-1].name == GENERATOR:
                state.generator = values[-1]
            outputs = run_graph(entry.graph, _placeholders(entry, traced))
            results, changed = _sort_outputs(entry, outputs, inputs)
            if state.draws and state.generator is not None:
                changed[len(values) - 1] = generator.advanced(state.generator)
            updates = dict(sorted((unchanged | changed).items()))
            returned += [*results, *updates.values()]
        return replace(
            signature.nesting(entry.exported),
            inputs=tuple(specs[:count]),
            state=tuple(specs[count:]),
            outputs=tuple(
                signature.describe(f"result{i}", x, state) for i, x in enumerate(results)
            ),
            updates=tuple(updates),
            repeats=identical_results(entry.exported),
            ranges=ranges,
            guards=guards.conditions(state.symbols),
            element_counts=guards.element_counts(state),
        )


def _example(argument: Node) -> torch.Tensor:
    """Returns an argument's example tensor. A dynamic integer is passed as an int64 of rank 0."""
    example = argument.meta["val"]
    return example if torch.is_tensor(example) else torch.zeros([], dtype=torch.int64)


def _argument(node: Node, value: Traced) -> Any:
    """Converts a function argument to what the graph expects: a tensor or a symbolic integer."""
    if torch.is_tensor(exported := node.meta["val"]):
        return value
    number = value.item()
    CURRENT.get().symbols.adopt_argument(exported, number, node.name)
    return number


def _is_zero(values: torch.Tensor) -> bool:
    """Tells whether every bit of the tensor is zero, which rules out -0.0."""
    is_dense = not values.is_meta and values.layout is torch.strided
    return is_dense and not values.resolve_conj().contiguous().view(-1).view(torch.uint8).any()


def _check_type(name: str, example: torch.Tensor) -> None:
    try:
        supported(part_type(example.dtype))
    except NotImplementedError as error:
        raise CompileError(f"'{name}': {error}") from error


def _declare(unit: Unit, name: str) -> ir.Operation:
    with ir.InsertionPoint(ops.body(unit.op)):
        return func.FuncOp(name, ([], [])).operation


@contextmanager
def _body(
    function: ir.Operation, examples: Sequence[torch.Tensor]
) -> Iterator[tuple[ir.Block, list[Any]]]:
    """Builds a function's body. Yields its block, and a list to fill with the tensors to return."""
    types = [
        tensors.tensor_type(
            list(map(static, signature.real_shape(each))), element_type(part_type(each.dtype))
        )
        for each in examples
    ]
    returned: list[Traced] = []
    with ir.InsertionPoint(block := function.regions[0].blocks.append(*types)):
        yield block, returned
        values = [(torch.view_as_real(x) if x.is_complex() else x).operand() for x in returned]
        func.ReturnOp(values)
    function_type = ir.FunctionType.get(types, [each.type for each in values])
    function.attributes["function_type"] = ir.TypeAttr.get(function_type)


def _bind_inputs(state: Recording, examples: list[torch.Tensor], block: ir.Block) -> list[Traced]:
    traced = []
    for example, value in zip(examples, block.arguments, strict=True):
        shape = [state.symbols.adopt(size) for size in signature.real_shape(example)]
        for axis, size in enumerate(shape):
            if static(size) is None:
                state.symbols.bind(size, tensors.size(value, axis))
        real = Traced(value, shape, part_type(example.dtype))
        traced.append(torch.view_as_complex(real) if example.is_complex() else real)
    return traced


def _load(name: str, values: torch.Tensor) -> torch.Tensor:
    _check_type(name, values)
    return primitives.constant(values, name)


def _placeholders(entry: PureEntry, traced: dict[Node, Any]) -> dict[str, Any]:
    specs = zip(entry.placeholders, entry.program.graph_signature.input_specs, strict=True)
    return {
        **{n.name: spec.arg.value for n, spec in specs if isinstance(spec.arg, ConstantArgument)},
        **{node.name: value for node, value in traced.items()},
        **{node.name: _load(name_of(node), values) for node, values in entry.weights.items()},
    }


def _sort_outputs(
    entry: PureEntry, outputs: list[Any], inputs: list[tuple[str, torch.Tensor]]
) -> tuple[list[torch.Tensor], dict[int, torch.Tensor]]:
    """Splits a graph's outputs into its results, and the new values of inputs by position."""
    positions = {name: at for at, (name, _) in enumerate(inputs)}
    buffers = {name_of(node): each for node, each in entry.buffers.items()}
    results, updates = [], {}
    for spec, value in zip(entry.program.graph_signature.output_specs, outputs, strict=True):
        if spec.kind != OutputKind.USER_OUTPUT:
            buffer = buffers.get(spec.target)
            for name, new in (buffer.by_name(value) if buffer else {spec.target: value}).items():
                _, old = inputs[positions[name]]
                if list(map(static, old.shape)) != list(map(static, new.shape)):
                    raise CompileError(f"the model changes the shape of '{name}'")
                if old.is_complex() and not buffer:
                    raise CompileError(f"the model changes the complex '{name}'; return a new one")
                updates[positions[name]] = new.to(old.dtype)
        elif isinstance(value, torch.Tensor):
            results.append(value)
        elif not isinstance(spec.arg, ConstantArgument):
            is_float = isinstance(value, float | torch.SymFloat)
            results.append(torch.full([], value, dtype=torch.float64 if is_float else None))
    return results, updates
