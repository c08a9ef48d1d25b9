"""Keeps IREE from copying the tensors that a loop carries, in every round.

    %blank = flow.tensor.empty
    scf.for ... iter_args(%stack = %blank) { flow.tensor.update %row, %stack[...] }

becomes

    %blank = flow.tensor.alloca
    scf.for ... iter_args(%stack = %blank) {
      %own = util.optimization_barrier %stack
      flow.tensor.update %row, %own[...]
    }

IREE copies a block's argument before it writes to it, which makes a scan's time quadratic. It does
not look through the barrier, so the loop must be the only owner of that memory.

IREE also copies a carried tensor before a dispatch reads it, and that copy must stay. Without it,
IREE's range analysis can take the tensor's offset in its buffer for 0.
"""

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import flow, ir, ops
from tilewright.stages.link.ownership import WRITERS, shield, updated_operands


def spare_loop_copies(unit: Unit, _options: Options) -> None:
    for loop in ops.walk(unit.op, "scf.for", "scf.while"):
        first = len(loop.operands) - len(ops.terminator(_body(loop)).operands)
        for position, initial in enumerate(list(loop.operands)[first:]):
            blank = ops.producer(initial, "flow.tensor.empty")
            if blank and (use := _only_write(loop, position)):
                with ops.before(loop):
                    own = flow.TensorAllocaOp(initial.type, list(blank.operands))
                loop.operands[first + position] = own.result
                shield(use.owner.operation, use.operand_number)


def _body(loop: ir.Operation) -> ir.Block:
    return loop.regions[len(loop.regions) - 1].blocks[0]


def _only_write(loop: ir.Operation, position: int) -> ir.OpOperand | None:
    """Finds the write that updates a carried tensor, if nothing else sees either value."""
    body = _body(loop)
    new = ops.terminator(body).operands[position]
    if (write := ops.producer(new, *WRITERS)) is None or write.block != body:
        return None
    if loop.name == "scf.for":
        old = body.arguments[position + 1]
    else:
        uses = list(ops.body(loop).arguments[position].uses)
        if [each.owner.name for each in uses] != ["scf.condition"]:
            return None
        old = body.arguments[uses[0].operand_number - 1]
    is_alone = len(ops.users(old)) == len(ops.users(new)) == len(write.results) == 1
    return next(iter(old.uses)) if is_alone and updated_operands(write) == [old] else None
