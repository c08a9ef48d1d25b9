"""Gives a later reader to each argument or weight that IREE would update in place, but must not.

    %new = flow.tensor.update %part, %argument[...]

becomes

    %new = flow.tensor.update %part, %argument[...]
    util.optimization_barrier %argument

IREE then updates a copy. A copy that we made ourselves would be optimized away.
"""

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ir, ops, util
from tilewright.stages.link.ownership import WRITERS, storage


def protect_arguments(unit: Unit, _options: Options) -> None:
    module, signature, body = unit.op, unit.signature, ops.body(unit.entry)
    assert signature is not None
    state = [body.arguments[len(signature.inputs) + at] for at in signature.in_place]
    # IREE returns an argument as it came, and does not count that as a use of its old values.
    writable = [each for each in state if ops.terminator(body) not in ops.users(each)]
    for op in ops.walk(module, *WRITERS):
        for value in _updated_operands(op):
            source = ops.producer(storage(value), "hal.tensor.import", "util.global.load")
            if source and not any(each in writable for each in source.operands):
                with ir.InsertionPoint.after(op), op.location:
                    util.OptimizationBarrierOp([value.type], [value])


def _updated_operands(op: ir.Operation) -> list[ir.Value]:
    if op.name == "flow.tensor.update":
        return [op.operands[0]]
    return [op.opview.arguments[at] for at in attributes.get(op, "tied_operands") or [] if at >= 0]
