"""Completes the earlier readers of a tensor before an operation overwrites it.

    %sums = flow.dispatch @sum(%y)
    %new = flow.dispatch @scatter(%y) -> %y

becomes

    %sums = flow.dispatch @sum(%y)
    util.optimization_barrier %sums
    %new = flow.dispatch @scatter(%y) -> %y

IREE decides from the order of the program that it may write in place. If the host waits for the
write, as for a check of what was written, IREE may then postpone a reader until after that.
"""

from collections.abc import Iterator

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops, util
from tilewright.mlir.structured import is_tensor
from tilewright.stages.link.ownership import SAME_MEMORY, WRITERS, updated_operands

_VIEWS = (*SAME_MEMORY, "flow.tensor.slice")


def finish_readers(unit: Unit, _options: Options) -> None:
    for writer in ops.walk(unit.op, *WRITERS):
        sources = (ops.origin(each, *_VIEWS) for each in updated_operands(writer))
        readers = dict.fromkeys(op for each in sources for op in _readers(each, writer))
        for reader in (each for each in readers if not _feeds(each, writer)):
            with ops.before(writer):
                for result in filter(is_tensor, reader.results):
                    util.OptimizationBarrierOp([result.type], [result])


def _readers(value: ir.Value, writer: ir.Operation) -> Iterator[ir.Operation]:
    """Lists the dispatches and updates that read the value's memory before the writer."""
    if ops.producer(value, "flow.tensor.empty", "flow.tensor.splat"):  # each user makes its own
        return
    for user in (each for each in ops.users(value) if _comes_before(each, writer)):
        if user.name in _VIEWS:
            yield from _readers(user.result, writer)
        elif user.name in WRITERS:
            yield user


def _feeds(op: ir.Operation, writer: ir.Operation) -> bool:
    """Tells whether the writer needs the operation's results, and so follows it anyway."""
    pending, seen = [op], {op}
    while pending:
        users = {user for result in pending.pop().results for user in ops.users(result)}
        if writer in users:
            return True
        fresh = {each for each in users - seen if _comes_before(each, writer)}
        pending += fresh
        seen |= fresh
    return False


def _comes_before(op: ir.Operation, other: ir.Operation) -> bool:
    return op.block == other.block and op.is_before_in_block(other)
