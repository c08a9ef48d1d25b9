"""Keeps the caller's memory and the program's apart, once IREE has formed its dispatches.

To IREE a tensor is a value. It returns an argument, a weight or another result whenever the values
are the same, and it updates an argument in place if nothing else reads it.
"""

from tilewright.mlir import attributes, ir, ops, util
from tilewright.unit import ENTRY
from tilewright_runtime.signature import Signature

_SAME_MEMORY = (
    "hal.tensor.export",
    *(f"flow.tensor.{name}" for name in ("reshape", "bitcast", "clone", "tie_shape")),
)
_WRITERS = ("flow.dispatch", "flow.tensor.update")


def protect_arguments(module: ir.Operation, signature: Signature) -> None:
    """Gives a later reader to each argument or weight that is updated in place, but must not be.

    IREE then updates a copy. A copy that we made ourselves would be optimized away.
    """
    body = ops.body(ir.SymbolTable(module)[ENTRY].operation)
    state = [body.arguments[len(signature.inputs) + at] for at in signature.in_place]
    # IREE returns an argument as it came, and does not count that as a use of its old values.
    writable = [each for each in state if ops.terminator(body) not in ops.users(each)]
    for op in ops.walk(module, *_WRITERS):
        for value in _updated_operands(op):
            source = ops.producer(storage(value), "hal.tensor.import", "util.global.load")
            if source and not any(each in writable for each in source.operands):
                with ir.InsertionPoint.after(op), op.location:
                    util.OptimizationBarrierOp([value.type], [value])


def separate_updates(module: ir.Operation) -> None:
    """Completes a new part before it is written to a tensor that is also read elsewhere.

    IREE would compute `y[1:] = y[:-1] + 1` straight into y, while it is still reading y.
    """
    for op in ops.walk(module, "flow.tensor.update"):
        if _has_other_readers(op.operands[0]):
            shield(op, list(op.operands).index(op.opview.update, 1))


def shield(op: ir.Operation, position: int) -> None:
    """Makes IREE give an operand memory of its own, and complete it before the operation."""
    value = op.operands[position]
    with ops.before(op):
        op.operands[position] = util.OptimizationBarrierOp([value.type], [value]).result


def _has_other_readers(value: ir.Value) -> bool:
    if ops.producer(value, "flow.tensor.empty", "flow.tensor.splat"):
        return False
    view = ops.producer(value, *_SAME_MEMORY)
    readers = [op for op in ops.users(value) if op.name != "util.optimization_barrier"]
    return len(readers) > 1 or (view is not None and _has_other_readers(view.operands[0]))


def borrowed_results(module: ir.Operation, signature: Signature) -> list[int]:
    """The results that the runtime must copy, since a caller may write to them."""
    entry = ir.SymbolTable(module)[ENTRY].operation
    if len(entry.regions[0].blocks) > 1:  # only in IR that was written elsewhere
        return list(range(len(entry.attributes["function_type"].value.results)))
    borrowed, seen = [], set[object]()
    results = list(enumerate(map(storage, ops.returned(entry))))
    # The state comes last among the results, and has the first claim to its memory.
    state = len(results) - len(signature.state)
    own = dict(enumerate(list(ops.body(entry).arguments)[len(signature.inputs) :], state))
    for position, value in [*results[state:], *results[:state]]:
        if position in own and value == own[position]:  # such as an unwritten part of a stack
            continue
        # Two launches of one kernel may yet be merged.
        launch = ops.producer(value, "flow.dispatch")
        kernel = (launch.attributes["entry_points"], value.result_number) if launch else None
        names = {value} if position - state in signature.in_place else {value, kernel} - {None}
        if not ops.producer(value, *_WRITERS) or names & seen:
            borrowed.append(position)
        seen |= names
    return sorted(borrowed)


def storage(value: ir.Value) -> ir.Value:
    return ops.origin(value, *_SAME_MEMORY)


def _updated_operands(op: ir.Operation) -> list[ir.Value]:
    if op.name == "flow.tensor.update":
        return [op.operands[0]]
    return [op.opview.arguments[at] for at in attributes.get(op, "tied_operands") or [] if at >= 0]
