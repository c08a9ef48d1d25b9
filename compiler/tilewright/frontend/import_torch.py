"""From an exported program to a function of primitives, with its weights in the table.

`main` takes the arguments and then the state, which is the buffers that the model changes. It
returns the results, and then the new value of each input that the model changes.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument
from torch.fx import Graph, Node
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_structure

from tilewright.core.unit import ENTRY, Unit
from tilewright.frontend import guards, signature
from tilewright.frontend.export import tracing
from tilewright.frontend.fold_constants import fold_constants
from tilewright.frontend.functionalize import functionalized, identical_results
from tilewright.frontend.interpreter import recording, run_graph
from tilewright.frontend.recording import primitives
from tilewright.frontend.recording.symbols import static
from tilewright.frontend.recording.traced import Recording, Traced, element_type, supported
from tilewright.frontend.unstack import parts_of, unstack
from tilewright.mlir import func, ir, ops, tensors
from tilewright_runtime import CompileError
from tilewright_runtime.signature import INITIAL_STATE

_CANNOT_IMPORT = "the model cannot be imported"


def import_torch(exported: ExportedProgram, name: str, names: signature.DimensionNames) -> Unit:
    unit = Unit(ir.Module.create())
    unit.name, state = name, Recording(unit)
    with tracing(_CANNOT_IMPORT):
        program = functionalized(exported)
    # Any casts of autocast are in the graph by now.
    with tracing(_CANNOT_IMPORT), torch.autocast("cpu", enabled=False):
        arguments, weights, buffers = _sort_inputs(program)
        examples = [node.meta["val"] for node in arguments]
        ranges = guards.declare_symbols(state.symbols, program, examples, names)
        graph = fold_constants(program.graph_module, weights)
        stacks = {_name(node): _unstacked(program, graph, node, x) for node, x in buffers.items()}
        initial = _by_name(stacks)
        zeroed = [at for at, values in enumerate(initial.values()) if _is_zero(values)]
        inputs = [*zip(map(_name, arguments), examples, strict=True), *initial.items()]
        for each in inputs:
            _check_type(*each)
        with recording(state):
            with _function(unit, ENTRY, [x for _, x in inputs]) as (block, returned):
                values = _bind_inputs(state, [x for _, x in inputs], block)
                specs = [
                    signature.describe(name, value, state)
                    for (name, _), value in zip(inputs, values, strict=True)
                ]
                guards.replay(state.symbols, exported, values[: len(arguments)])
                nested = tree_structure([*examples, *stacks.values()]).unflatten(values)
                traced = dict(zip([*arguments, *buffers], nested, strict=True))
                outputs = run_graph(graph, _placeholders(program, traced, weights))
                results, updates = _sort_outputs(program, outputs, inputs)
                returned += [*results, *updates.values()]
            if buffers:
                with _function(unit, INITIAL_STATE, []) as (_, returned):
                    returned += [
                        primitives.full(x.shape, 0, x.dtype) if at in zeroed else _load(name, x)
                        for at, (name, x) in enumerate(initial.items())
                    ]
            unit.signature = replace(
                signature.nesting(exported),
                inputs=tuple(specs[: len(arguments)]),
                state=tuple(specs[len(arguments) :]),
                zeroed=tuple(zeroed),
                outputs=tuple(
                    signature.describe(f"result{i}", x, state) for i, x in enumerate(results)
                ),
                updates=tuple(updates),
                repeats=identical_results(exported),
                ranges=ranges,
                guards=guards.conditions(state.symbols),
                element_counts=guards.element_counts(state),
            )
    return unit


def _unstacked(program: ExportedProgram, graph: Graph, buffer: Node, values: torch.Tensor) -> Any:
    """The buffer's values, or nested lists of its parts."""
    targets = [spec.target for spec in program.graph_signature.output_specs]
    own = next(node for node in graph.nodes if node.name == buffer.name)
    final = graph.output_node().args[0][targets.index(_name(buffer))]
    return parts_of(values, unstack(own, final))


def _by_name(stacks: dict[str, Any]) -> dict[str, torch.Tensor]:
    """A part is named as in `cache[3]`."""
    leaves, _ = tree_flatten_with_path(stacks)
    return {top.key + keystr(tuple(rest)): values for (top, *rest), values in leaves}


def _is_zero(values: torch.Tensor) -> bool:
    """In every bit, which rules out -0.0."""
    is_dense = not values.is_meta and values.layout is torch.strided
    return is_dense and not values.contiguous().view(-1).view(torch.uint8).any()


def _name(node: Node) -> str:
    return node.meta.get("weight_name", node.name)


def _check_type(name: str, example: torch.Tensor) -> None:
    try:
        supported(example.dtype)
    except NotImplementedError as error:
        raise CompileError(f"'{name}': {error}") from error


def _sort_inputs(
    program: ExportedProgram,
) -> tuple[list[Node], dict[Node, torch.Tensor], dict[Node, torch.Tensor]]:
    """The tensor arguments, the weights, and the buffers that the model changes."""
    specs, stored = program.graph_signature, program.state_dict | program.constants
    changed = {spec.target for spec in specs.output_specs if spec.kind != OutputKind.USER_OUTPUT}
    arguments: list[Node] = []
    weights: dict[Node, torch.Tensor] = {}
    buffers: dict[Node, torch.Tensor] = {}
    for node, spec in zip(_inputs(program), specs.input_specs, strict=True):
        if not isinstance(spec.arg, TensorArgument | ConstantArgument):
            raise CompileError(f"'{node.name}' is neither a tensor nor fixed; pass it as a tensor")
        if spec.kind != InputKind.USER_INPUT:
            node.meta["weight_name"] = spec.target
            (buffers if spec.target in changed else weights)[node] = stored[spec.target].detach()
        elif isinstance(spec.arg, TensorArgument):
            arguments.append(node)
    for node, values in buffers.items():
        for other, each in (weights | buffers).items():
            if other is not node and other.users and values.numel() and _overlap(values, each):
                one, two = node.meta["weight_name"], other.meta["weight_name"]
                raise CompileError(f"the model changes '{one}', which shares memory with '{two}'")
    return arguments, weights, buffers


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _inputs(program: ExportedProgram) -> list[Node]:
    return program.graph.find_nodes(op="placeholder")


@contextmanager
def _function(
    unit: Unit, name: str, examples: Sequence[torch.Tensor]
) -> Iterator[tuple[ir.Block, list[Any]]]:
    """Yields the body, and a list for the tensors that it returns."""
    types = [
        tensors.tensor_type(list(map(static, each.shape)), element_type(each.dtype))
        for each in examples
    ]
    with ir.InsertionPoint(ops.body(unit.op)):
        function = func.FuncOp(name, (types, []))
    returned: list[Traced] = []
    with ir.InsertionPoint(function.add_entry_block()):
        yield function.entry_block, returned
        values = [each.operand() for each in returned]
        func.ReturnOp(values)
    function_type = ir.FunctionType.get(types, [each.type for each in values])
    function.attributes["function_type"] = ir.TypeAttr.get(function_type)


def _bind_inputs(state: Recording, examples: list[torch.Tensor], block: ir.Block) -> list[Traced]:
    traced = []
    for example, value in zip(examples, block.arguments, strict=True):
        shape = [state.symbols.adopt(size) for size in example.shape]
        traced.append(Traced(value, shape, example.dtype))
        for axis, size in enumerate(shape):
            if static(size) is None:
                state.symbols.bind(size, tensors.size(value, axis))
    return traced


def _load(name: str, values: torch.Tensor) -> torch.Tensor:
    _check_type(name, values)
    return primitives.constant(values, name)


def _placeholders(
    program: ExportedProgram, traced: dict[Node, Any], weights: dict[Node, torch.Tensor]
) -> dict[str, Any]:
    specs = zip(_inputs(program), program.graph_signature.input_specs, strict=True)
    return {
        **{n.name: spec.arg.value for n, spec in specs if isinstance(spec.arg, ConstantArgument)},
        **{node.name: value for node, value in traced.items()},
        **{node.name: _load(_name(node), values) for node, values in weights.items()},
    }


def _sort_outputs(
    program: ExportedProgram, outputs: list[Any], inputs: list[tuple[str, torch.Tensor]]
) -> tuple[list[torch.Tensor], dict[int, torch.Tensor]]:
    """The results, and the new values of inputs by their position."""
    positions = {name: at for at, (name, _) in enumerate(inputs)}
    results, updates = [], {}
    for spec, value in zip(program.graph_signature.output_specs, outputs, strict=True):
        if spec.kind != OutputKind.USER_OUTPUT:
            for name, new in _by_name({spec.target: value}).items():
                _, old = inputs[positions[name]]
                if list(map(static, old.shape)) != list(map(static, new.shape)):
                    raise CompileError(f"the model changes the shape of '{name}'")
                updates[positions[name]] = new.to(old.dtype)
        elif isinstance(value, torch.Tensor):
            results.append(value)
        elif not isinstance(spec.arg, ConstantArgument):
            is_float = isinstance(value, float | torch.SymFloat)
            results.append(torch.full([], value, dtype=torch.float64 if is_float else None))
    return results, dict(sorted(updates.items()))
