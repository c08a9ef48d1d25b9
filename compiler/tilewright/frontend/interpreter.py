"""Runs the nodes of a graph under a recording, and collects those that cannot be compiled."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental import _config as symbolic_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, optimization_hint
from torch.utils._pytree import tree_map

from tilewright.core.errors import UnsupportedModelError
from tilewright.frontend.decomposing import Decomposing
from tilewright.frontend.decompositions import Unsupported
from tilewright.frontend.export import summary
from tilewright.frontend.frames import frame_of, submodule_of
from tilewright.frontend.recording import primitives
from tilewright.frontend.recording.symbols import expression_of, static
from tilewright.frontend.recording.traced import CURRENT, Recording, Traced, element_type
from tilewright.mlir import cf, ir, scf, tensors
from tilewright.mlir.locations import located
from tilewright.mlir.scalars import Scalar

aten = torch.ops.aten

_STRIDED = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)

_Problems = list[tuple[Node, str | None]]
"""A node that only depends on another's failure has no text."""


class _Lost:
    """Stands for the result of a node that failed, where nothing can take its place."""


@contextmanager
def recording(state: Recording) -> Iterator[None]:
    token = CURRENT.set(state)
    try:
        with (
            torch.inference_mode(),  # lets composite operators reach us whole
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
            symbolic_config.patch(backed_size_oblivious=True),
            Decomposing(),
        ):
            yield
    finally:
        CURRENT.reset(token)


def run_graph(graph: Graph, inputs: dict[str, Any]) -> list[Any]:
    """The graph's results. One error lists every operator that fails."""
    problems: _Problems = []
    results = _run(graph, inputs, problems)
    if texts := list(dict.fromkeys(text for _, text in problems if text)):
        heading = [f"{len(texts)} operations cannot be compiled:"] * (len(texts) > 1)
        error = UnsupportedModelError("\n  ".join([*heading, *texts]))
        error.nodes = [node.meta.get("custom", {}) for node, _ in problems]
        raise error
    return results


def _run(graph: Graph, inputs: dict[str, Any], problems: _Problems) -> list[Any]:
    values = {}
    for node in graph.nodes:
        if node.op == "placeholder":
            values[node] = inputs[node.name]
        elif node.op == "get_attr":
            values[node] = getattr(graph.owning_module, node.target)
        elif node.op == "call_function":
            with _location(node):
                known = len(problems)
                try:
                    if any(values[each] is _Lost for each in node.all_input_nodes):
                        values[node] = _stand_in(node)
                        problems.append((node, None))
                    else:
                        values[node] = _call(node, values, problems)
                        problems += [(node, None)] * (len(problems) > known)  # in a branch
                except Exception as error:
                    problems.append((node, located(_describe(node, error))))
                    values[node] = _stand_in(node)
    if not problems:
        _report_checks()
    return list(torch.fx.map_arg(graph.output_node().args[0], values.get))


def _call(node: Node, values: dict[Node, Any], problems: _Problems) -> Any:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.get)
    if node.target is torch.ops.higher_order.cond:
        return _cond(node, problems, *args)
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        raise Unsupported(node.target)
    if node.target in _STRIDED:
        args = _relative_to_input(node, args, kwargs)
    CURRENT.get().reads_channels_last = "upsample" in str(node.target) and _is_channels_last(node)
    return node.target(*args, **kwargs)


def _is_channels_last(node: Node) -> bool:
    channels, *sides = map(optimization_hint, node.args[0].meta["val"].stride()[1:])
    return channels == 1 < min(sides)


def _relative_to_input(node: Node, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """as_strided counts from the start of the storage, which a traced tensor does not have."""
    source, symbols = node.args[0].meta["val"], CURRENT.get().symbols
    with torch.utils._python_dispatch._disable_current_modes():
        if not source.is_contiguous():
            raise NotImplementedError("its input is not contiguous")
    at = len(node.target._schema.arguments) - 1
    if len(args) > at and args[at] is not None:
        return [*args[:at], args[at] - symbols.adopt(source.storage_offset())]
    return list(args)


def _cond(
    node: Node,
    problems: _Problems,
    predicate: Any,
    then: GraphModule,
    otherwise: GraphModule,
    operands: Sequence[Any],
) -> list[Tensor]:
    state, examples = CURRENT.get(), node.meta["val"]
    if isinstance(predicate, Tensor):
        condition = primitives.read_scalar((predicate != 0).int()).differs(0)
    else:
        condition = state.symbols.scalar(predicate)
    types = [
        tensors.tensor_type([static(size) for size in each.shape], element_type(each.dtype))
        for each in examples
    ]
    op, shapes = scf.IfOp(condition.value, types, has_else=True), []
    for block, branch in ((op.then_block, then), (op.else_block, otherwise)):
        outer, state.checks = state.checks, []
        with ir.InsertionPoint(block):
            names = [each.name for each in branch.graph.find_nodes(op="placeholder")]
            results = _run(branch.graph, dict(zip(names, operands, strict=True)), problems)
            state.checks = outer
            if any(each is _Lost for each in results):
                return _stand_in(node)
            shapes.append([each.shape for each in results])
            pairs = zip(results, op.results, strict=True)
            scf.YieldOp([tensors.cast(x.value, tensors.static_shape(to)) for x, to in pairs])

    def size(value: ir.Value, axis: int, a: Any, b: Any) -> Any:
        if expression_of(a) == expression_of(b) and state.symbols.is_known_at_call(a):
            return a
        return state.symbols.unknown(Scalar.of_index(tensors.size(value, axis)))

    return [
        Traced(value, [size(value, i, *ab) for i, ab in enumerate(zip(a, b, strict=True))], x.dtype)
        for value, x, a, b in zip(op.results, examples, *shapes, strict=True)
    ]


def _report_checks() -> None:
    """All flags become one number, so that the host waits for the device only once."""
    checks = CURRENT.get().checks
    if checks:
        first = primitives.full([], 0, torch.int32)
        for number, (failed, _) in reversed(list(enumerate(checks, 1))):
            first = first.masked_fill(failed > 0, number)
        code = primitives.read_scalar(first)
        for number, (_, message) in enumerate(checks, 1):
            cf.AssertOp(code.differs(number).value, message)


def _stand_in(node: Node) -> Any:
    """Something of the node's type, so that the nodes after it are examined too."""

    def like(example: Any) -> Any:
        if example is None:
            return None
        shape = [CURRENT.get().symbols.adopt(size) for size in example.shape]
        return primitives.full(shape, 0, example.dtype)

    try:
        return tree_map(like, node.meta["val"])
    except (KeyError, AttributeError, NotImplementedError):
        return _Lost


def _location(node: Node) -> ir.Location:
    frame = frame_of(node)
    location = ir.Location.file(*frame, 0) if frame else ir.Location.unknown()
    path = submodule_of(node)
    return ir.Location.name(path, location) if path else location


def _describe(node: Node, error: Exception) -> str:
    name = getattr(node.target, "overloadpacket", None) or node.target
    what = (
        f"the operator {name if isinstance(name, torch._ops.OpOverloadPacket) else name.__name__}"
    )
    if isinstance(error, Unsupported):
        inner = getattr(error.operator, "overloadpacket", error.operator)
        return f"{what} is not supported" + (f": it needs {inner}" if inner is not name else "")
    if isinstance(error, GuardOnDataDependentSymNode):
        return f"{what} would have to branch on a number that depends on the data"
    return f"{what} is not supported with these arguments: {summary(error).splitlines()[0]}"
