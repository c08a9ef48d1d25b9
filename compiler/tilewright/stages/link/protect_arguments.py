"""Gives a later reader to each argument or weight that IREE would update in place, but must not.

    %new = flow.tensor.update %part, %argument[...]

becomes

    %new = flow.tensor.update %part, %argument[...]
    util.optimization_barrier %argument

IREE then updates a copy. A copy that we made ourselves would be optimized away.
"""

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops, util
from tilewright.stages.link.ownership import WRITERS, storage, updated_operands


def protect_arguments(unit: Unit, _options: Options) -> None:
    writable = []
    for name, signature in unit.signatures.items():
        body = ops.body(unit.entries[name])
        state = [body.arguments[len(signature.inputs) + at] for at in signature.in_place]
        # IREE returns an argument as it came, and does not count that as a use of its old values.
        writable += [each for each in state if ops.terminator(body) not in ops.users(each)]
    for op in ops.walk(unit.op, *WRITERS):
        for value in updated_operands(op):
            source = ops.producer(storage(value), "hal.tensor.import", "util.global.load")
            if source and not any(each in writable for each in source.operands):
                with ir.InsertionPoint.after(op), op.location:
                    util.OptimizationBarrierOp([value.type], [value])
