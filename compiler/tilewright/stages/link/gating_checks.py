"""Tells the host code which failed checks leave the program's state as it was.

The pass `guard-writes` lets every check turn off the writes in place. The exception is a state that
is a mere cache, where a check may depend on what was written, or lie inside a branch or a loop.
"""

from tilewright.mlir import attributes, ir, ops, tags
from tilewright.stages.link.ownership import WRITERS, storage, updated_operands
from tilewright_runtime.format.signature import Signature


def mark_gating_checks(entry: ir.Operation, signature: Signature, is_cache: bool) -> None:
    """Marks the checks of an entry point whose dispatches are formed.

    The checks of a GPU's limits are added after `guard-writes`, so they gate nothing.
    """
    if not signature.in_place:
        return
    body = ops.body(entry)
    state = {body.arguments[len(signature.inputs) + at] for at in signature.in_place}
    late = _after_writes(body, state) if is_cache else set()
    for op in ops.operations(body):
        if op.name == "cf.assert" and op not in late and tags.LIMIT not in op.attributes:
            attributes.put(op, tags.GATES_WRITES, True)


def _after_writes(body: ir.Block, state: set[ir.Value]) -> set[ir.Operation]:
    """Finds the writes to these arguments, and the operations that depend on them."""
    found: set[ir.Operation] = set()
    for op in ops.operations(body):
        targets = updated_operands(op) if op.name in WRITERS else []
        imports = (ops.producer(storage(each), "hal.tensor.import") for each in targets)
        is_write = any(each and each.operands[0] in state for each in imports)
        if is_write or any(ops.producer(each) in found for each in ops.all_operands(op)):
            found.add(op)
    return found
