"""From an exported program to the torch dialect, with its weights in the table."""

import numpy as np
import torch
from iree.compiler.extras.fx_importer import FxImporter
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, TensorArgument
from torch.fx import Node

from tilewright.frontend import contractions
from tilewright.frontend.export import tracing
from tilewright.frontend.fold_constants import fold_constants
from tilewright.frontend.signature import DimensionNames, record_signature, supported_dtype
from tilewright.mlir import ir, ops
from tilewright.mlir.torch_types import builtin_type, from_builtin
from tilewright.unit import ENTRY, Unit
from tilewright.weights import load_weight
from tilewright_runtime import CompileError

aten = torch.ops.aten

# Operators that torch-mlir cannot lower, and that PyTorch knows how to decompose.
_LEFT_TO_PYTORCH = (
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_no_training,
    aten.index_copy,
    aten.squeeze.dims,
)


def import_torch(program: ExportedProgram, name: str, names: DimensionNames) -> Unit:
    table = torch._decomp.get_decompositions(_LEFT_TO_PYTORCH) | contractions.DECOMPOSITIONS
    with tracing("PyTorch cannot decompose the model"):
        program = program.run_decompositions(table)  # also makes the copy that is edited below
        signature = record_signature(program, names)
        weights = _keep_only_tensors(program)
        fold_constants(program.graph, weights)
    unit = Unit(ir.Module.create())
    try:
        FxImporter(module=unit.module).import_graph_module(program.graph_module, func_name=ENTRY)
    except Exception as error:
        raise CompileError(f"the model cannot be imported into MLIR: {error}") from error
    placeholders = program.graph.find_nodes(op="placeholder")
    _load_weights(unit, {placeholders.index(node): (node, weights[node]) for node in weights})
    unit.name, unit.signature = name, signature
    return unit


def _keep_only_tensors(program: ExportedProgram) -> dict[Node, torch.Tensor]:
    """Drops the arguments and results that the signature holds as constants; finds the weights."""
    graph, weights = program.graph, {}
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    stored = program.state_dict | program.constants
    placeholders = graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if not isinstance(spec.arg, TensorArgument):
            graph.erase_node(node)
        elif spec.kind != InputKind.USER_INPUT:
            weights[node] = stored[spec.target].detach()
            node.meta["weight_name"] = spec.target
    output = graph.output_node()
    output.args = (tuple(each for each in output.args[0] if isinstance(each, Node)),)
    return weights


def _load_weights(unit: Unit, weights: dict[int, tuple[Node, torch.Tensor]]) -> None:
    """Replaces the function arguments at the given positions by loads of globals."""
    entry = ir.SymbolTable(unit.op)[ENTRY].operation
    block = ops.body(entry)
    declared: dict[object, ir.Operation] = {}
    for position, (node, values) in sorted(weights.items(), reverse=True):
        argument, name = block.arguments[position], node.meta["weight_name"]
        # Tied weights, and equal views of one weight, are stored once.
        identity = (values.data_ptr(), values.dtype, values.shape, values.stride())
        if identity not in declared:
            array = _as_numpy(values, name)
            declared[identity] = unit.weights.declare(
                unit.op, name, builtin_type(argument.type), array
            )
        with ir.InsertionPoint.at_block_begin(block):
            loaded = from_builtin(load_weight(declared[identity]), argument.type)
        argument.replace_all_uses_with(loaded)
        block.erase_argument(position)
    results = entry.attributes["function_type"].value.results
    inputs = [argument.type for argument in block.arguments]
    entry.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, results))
    # Export has already proved that sizes agree, so no dynamic size of 1 needs to broadcast.
    entry.attributes["torch.assume_strict_symbolic_shapes"] = ir.UnitAttr.get()


def _as_numpy(values: torch.Tensor, name: str) -> np.ndarray:
    dtype = supported_dtype(values, name)
    if values.is_meta or values.layout is not torch.strided:
        raise CompileError(f"the weight '{name}' holds no dense values; load real weights first")
    # torch cannot hand bf16 to numpy, but it can hand over the bits.
    bits = values.view(torch.int16) if values.dtype == torch.bfloat16 else values
    return bits.numpy(force=True).view(dtype.numpy)
