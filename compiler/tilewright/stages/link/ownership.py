"""Keeps the caller's memory and the program's apart, once IREE has formed its dispatches.

To IREE a tensor is a value. It returns an argument, a weight or another result whenever the values
are the same, and it updates an argument in place if nothing else reads it.
"""

from tilewright.mlir import ir, ops, util
from tilewright.mlir.structured import is_tensor
from tilewright_runtime.format.signature import Signature

SAME_MEMORY = (
    "hal.tensor.export",
    *(f"flow.tensor.{name}" for name in ("reshape", "bitcast", "clone", "tie_shape")),
)
WRITERS = ("flow.dispatch", "flow.tensor.update")


def shield(op: ir.Operation, position: int) -> None:
    """Makes IREE give an operand memory of its own, and complete it before the operation."""
    value = op.operands[position]
    with ops.before(op):
        op.operands[position] = util.OptimizationBarrierOp([value.type], [value]).result


def updated_operands(op: ir.Operation) -> list[ir.Value]:
    if op.name == "flow.tensor.update":
        return [op.operands[0]]
    return [op.opview.arguments[at] for at in ops.tied_operands(op) if at >= 0]


def borrowed_results(entry: ir.Operation, signature: Signature) -> list[int]:
    """Lists the results that may share memory, which the runtime copies for the caller."""
    if len(entry.regions[0].blocks) > 1:  # only in IR that was written elsewhere
        return list(range(len(entry.attributes["function_type"].value.results)))
    borrowed, seen, numbers = [], set[object](), _value_numbers(entry)
    results = list(enumerate(map(storage, ops.returned(entry))))
    # The state comes last among the results, and has the first claim to its memory.
    state = len(results) - len(signature.state)
    own = dict(enumerate(list(ops.body(entry).arguments)[len(signature.inputs) :], state))
    for position, value in [*results[state:], *results[:state]]:
        if position in own and value == own[position]:  # such as an unwritten part of a stack
            continue
        names: set[object] = {value}
        if position - state not in signature.in_place and ops.producer(value, "flow.dispatch"):
            names.add(numbers[value])
        if not ops.producer(value, *WRITERS) or names & seen:
            borrowed.append(position)
        seen |= names
    return sorted(borrowed)


def _value_numbers(entry: ir.Operation) -> dict[ir.Value, int]:
    """Numbers the tensors, so that those that IREE may yet find equal and merge share a number.

    They are made by the same kernels from the same arguments, whatever the scalars and weights.
    """
    body = ops.body(entry)
    known: dict[object, int] = {each: at for at, each in enumerate(body.arguments)}
    numbers = {each: known[each] for each in body.arguments}
    for op in ops.operations(body):
        sources = frozenset(numbers[x] for x in map(storage, op.operands) if x in numbers)
        for at, result in enumerate(op.results):
            if is_tensor(result):
                key = (op.attributes["entry_points"], at) if op.name == "flow.dispatch" else None
                # A slice of all of a tensor, or an update of all of it, may fold to its source.
                is_source = key is None and len(sources) == 1
                number = min(sources) if is_source else known.setdefault((key, sources), len(known))
                numbers[result] = number
    return numbers


def storage(value: ir.Value) -> ir.Value:
    return ops.origin(value, *SAME_MEMORY)
