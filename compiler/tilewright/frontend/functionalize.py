"""Takes the writes out of an exported program, and notes which of its results are one object."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.export.passes import move_to_device_pass
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_and

from tilewright.core.errors import UnsupportedModelError
from tilewright.frontend.buffer_writes import without_buffer_writes
from tilewright.frontend.composites import reveal_composites
from tilewright.frontend.frames import located_at
from tilewright.frontend.programs import copied, make_buffers, may_alias, named_arguments
from tilewright.frontend.region_writes import lift_region_writes

# These operators always return a new tensor, although their schemas do not promise it.
_LAYERS = ("conv1d", "conv2d", "linear", "batch_norm", "layer_norm", "group_norm")
# These operators are pointwise, but lack `torch.Tag.pointwise`.
_ACTIVATIONS = ("hardswish_", "relu6_", "gelu_")


def functionalized(program: ExportedProgram) -> ExportedProgram:
    """Returns the program without in-place writes. Common cases avoid PyTorch's slow retrace."""
    is_on_cuda = any(getattr(x.meta.get("val"), "is_cuda", False) for x in program.graph.nodes)
    must_trace = is_on_cuda or torch.is_autocast_enabled("cpu")
    if not must_trace and not any(map(_has_effect, program.graph.nodes)):
        return program
    _refuse_overlapping_writes(program)
    program = copied(program)
    make_buffers(program)
    lift_region_writes(program)
    if not reveal_composites(program) and not must_trace:
        effects = list(filter(_has_effect, program.graph.nodes))
        if pure := without_buffer_writes(program, effects):
            return pure
    program = program.run_decompositions({})
    # The move comes last, so that the trace on the GPU has recorded the casts of CUDA's autocast.
    return move_to_device_pass(program, "cpu") if is_on_cuda else program


def _refuse_overlapping_writes(program: ExportedProgram) -> None:
    """Refuses a write to an expanded tensor: eager `fill_` allows it, but the trace sums copies."""
    values = (each.meta.get("val") for each in program.graph.find_nodes(op="placeholder"))
    examples = list(filter(_overlaps, values))  # exempt: a program copies its arguments
    for node in (x for x in program.graph.nodes if _written_by(x) is not x and _has_effect(x)):
        target = node.args[0].meta.get("val") if isinstance(node.args[0], Node) else None
        if _overlaps(target) and not any(torch._C._is_alias_of(target, x) for x in examples):
            problem = (
                f"{_name(node)} writes to an expanded tensor, whose every element has memory "
                "that it shares with others; clone the tensor first"
            )
            raise UnsupportedModelError(located_at(node, problem))


def _overlaps(value: Any) -> bool:
    if not torch.is_tensor(value) or value.layout is not torch.strided:
        return False
    if statically_known_true(value.numel() == 0):
        return False
    axes = zip(value.shape, value.stride(), strict=True)
    return any(statically_known_true(sym_and(size > 1, stride == 0)) for size, stride in axes)


def _has_effect(node: Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return isinstance(node.target, torch._ops.HigherOrderOperator)
    schema = node.target._schema
    if any(each.name == "running_mean" for each in schema.arguments):
        # Norms update their statistics without declaring so.
        return any(map(named_arguments(node).get, ("training", "use_input_stats")))
    if node.target is torch.ops.aten.dropout_.default:
        return bool(node.args[2])
    return schema.is_mutable and not _updates_a_temporary(node)


def _updates_a_temporary(node: Node) -> bool:
    """Tells whether a write, such as `y += x`, goes to a new tensor that nothing else reads."""
    target, written = node.args[0], [x.name for x in node.target._schema.arguments if x.is_write]
    is_pointwise = torch.Tag.pointwise in node.target.tags or _name(node) in _ACTIVATIONS
    if not is_pointwise or written != ["self"] or len(target.users) > 1:
        return False
    maker = target.target
    if not isinstance(maker, torch._ops.OpOverload):
        return False
    if maker._schema.is_mutable:
        return _updates_a_temporary(target)
    return (torch.Tag.pointwise in maker.tags and not may_alias(maker)) or _name(target) in _LAYERS


def _name(node: Node) -> str:
    return node.target.overloadpacket.__name__


def identical_results(program: ExportedProgram) -> tuple[tuple[int, int], ...]:
    """Pairs each result that is the same object as an input or earlier result with that one.

    The pairs become `Signature.repeats`.
    """
    specs = program.graph_signature
    nodes = {node.name: node for node in program.graph.nodes}

    def of_kind(listed: list[Any], kind: InputKind | OutputKind) -> list[Node]:
        given = (spec.arg for spec in listed if spec.kind == kind)
        return [nodes[each.name] for each in given if not isinstance(each, ConstantArgument)]

    arguments = of_kind(specs.input_specs, InputKind.USER_INPUT)
    results = list(map(_written_by, of_kind(specs.output_specs, OutputKind.USER_OUTPUT)))
    objects = [*arguments, *results]
    return tuple(
        (position, objects.index(node))
        for position, node in enumerate(results)
        if objects.index(node) < len(arguments) + position and torch.is_tensor(node.meta["val"])
    )


def _written_by(node: Node) -> Node:
    """Follows in-place operators, which return their first argument, back to the written tensor."""
    while isinstance(node.target, torch._ops.OpOverload) and node.args:
        is_write = node.target._schema.arguments[0].is_write
        if not is_write or torch.Tag.inplace_view in node.target.tags:
            break
        node = node.args[0]
    return node
