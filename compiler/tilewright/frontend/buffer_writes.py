"""Functionalizes the writes to buffers and to their slices, without tracing the graph again."""

from dataclasses import dataclass

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Node

from tilewright.frontend.programs import copied, may_alias

aten = torch.ops.aten
_WRITES = {
    aten.index_copy_.default: aten.index_copy.default,
    aten.index_put_.default: aten.index_put.default,
    aten.copy_.default: aten.copy.default,
}
_PUT_BACK = {
    aten.select.int: aten.select_scatter.default,
    aten.slice.Tensor: aten.slice_scatter.default,
}


@dataclass(frozen=True)
class _Alias:
    """A tensor that may share a buffer's memory."""

    buffer: Node
    seen: Node
    """The node that held the buffer's current value when this alias was made."""


def without_buffer_writes(program: ExportedProgram, effects: list[Node]) -> ExportedProgram | None:
    """Returns a copy of the program in which the `effects` are pure, with the buffers as outputs.

    Returns None if an effect is no buffer write, or if an earlier view would have to see a write.
    """
    if not all(node.target in _WRITES for node in effects):
        return None
    program = copied(program)
    graph, signature = program.graph, program.graph_signature
    output, names = graph.output_node(), signature.inputs_to_buffers
    current = {x: x for x in graph.find_nodes(op="placeholder") if x.name in names}
    aliases = {buffer: _Alias(buffer, buffer) for buffer in current}
    for node in list(graph.nodes):
        for source in [x for x in node.all_input_nodes if x in aliases]:
            buffer, seen = aliases[source].buffer, aliases[source].seen
            if source not in (buffer, seen) and seen is not current[buffer]:
                return None
            if source in (buffer, seen):
                node.replace_input_with(source, current[buffer])
        shared = [aliases[x] for x in node.all_input_nodes if x in aliases]
        if node.target in _WRITES:
            if node.args[0] not in aliases or not _write_back(node, current, aliases):
                return None
        elif shared and node is not output and may_alias(node.target):
            if node.args[0] not in aliases:
                return None
            aliases[node] = _Alias(shared[0].buffer, current[shared[0].buffer])
    changed = {names[x.name]: new for x, new in current.items() if new is not x}
    output.args = ((*changed.values(), *output.args[0]),)
    specs = [
        OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(new.name), name)
        for name, new in changed.items()
    ]
    signature.output_specs[:0] = specs
    return program


def _write_back(write: Node, current: dict[Node, Node], aliases: dict[Node, _Alias]) -> bool:
    """Makes a write pure, and scatters its result back into the buffer. Returns False if unable."""
    view, new = write.args[0], write
    buffer, made = aliases[view].buffer, [write]
    write.target = _WRITES[write.target]
    while view is not current[buffer]:
        if view.target not in _PUT_BACK or view.kwargs:
            return False
        base, *where = view.args
        with write.graph.inserting_after(new):
            new = write.graph.call_function(_PUT_BACK[view.target], (base, new, *where))
        new.meta, view = write.meta | {"val": base.meta["val"]}, base
        made.append(new)
    current[buffer] = new
    aliases.update(dict.fromkeys(made, _Alias(buffer, new)))
    return True
