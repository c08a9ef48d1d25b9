"""Chooses the elementwise operations that run in the kernel of a contraction or attention."""

from collections.abc import Collection, Sequence

from tilewright.analysis.fusions import follow
from tilewright.mlir import ir, ops, tensors
from tilewright.mlir.structured import Structured, as_elementwise, as_structured
from tilewright.patterns.contraction import as_contraction
from tilewright.patterns.vectorizable import is_costly, is_free, vectorizable
from tilewright.patterns.views import is_window
from tilewright.stages.dispatch.outline import MAX_OPERANDS, count_operands


def choose_epilogue(
    result: ir.Value, taken: Collection[ir.Operation], before: Sequence[ir.Operation] = ()
) -> list[ir.Operation]:
    """Picks the elementwise users of `result` to fuse, and the producers of their other operands.
    The operations in `before` are included, and so are their producers."""
    fused: list[ir.Operation] = []
    known = {result: tuple(range(result.type.rank))}
    # Stop at the first unfusable user, so that the group can run where its last member is.
    while user := _first_user(list(known), fused):
        consumer = None if user in taken else _fusable(user)
        axes = follow(consumer, known) if consumer else None
        if axes is None or count_operands([*before, *fused, user]) > MAX_OPERANDS:
            break
        if any(value in known for op in ops.walk(user) for value in op.operands):  # a gather
            break
        fused.append(user)
        known[user.result] = axes
    while fused and _is_better_later(fused, known):
        del known[fused.pop().result]
    fused += before
    for member in fused:  # the list grows during the loop
        for operand in list(member.operands)[:-1]:
            producer = _fusable(ops.producer(operand)) if operand not in known else None
            if producer is None or producer.op in fused or producer.op.block != member.block:
                continue
            fits = count_operands([*fused, producer.op]) <= MAX_OPERANDS
            if fits and producer.op not in taken and _is_worth_fusing(producer, fused):
                fused.append(producer.op)
    return fused


def results_of(anchor: ir.Value, epilogue: list[ir.Operation]) -> list[ir.Value]:
    """Lists the values derived from `anchor` that are read outside the group. Fused producers are
    not results, since their originals stay for their other users."""
    computed = [anchor]
    for op in epilogue:
        if any(operand in computed for operand in op.operands):
            computed.append(op.result)
    return [each for each in computed if any(user not in epilogue for user in ops.users(each))]


def _fusable(op: ir.Operation | None) -> Structured | None:
    return vectorizable(op) if as_elementwise(op) and not is_window(op) else None


def _first_user(values: list[ir.Value], fused: list[ir.Operation]) -> ir.Operation | None:
    block, first = values[0].owner.operation.block, None
    for user in (user for value in values for user in ops.users(value)):
        while user.block != block:
            user = user.parent
        if user not in fused and (first is None or user.is_before_in_block(first)):
            first = user
    return first


def _is_better_later(fused: list[ir.Operation], known: Collection[ir.Value]) -> bool:
    """Whether the last operation is better left to the reductions that use it: its inputs are
    stored anyway, so fusing it here would only store one more tensor."""
    last = fused[-1]
    is_stored = all(
        any(user not in fused for user in ops.users(value))
        for value in last.operands
        if value in known
    )
    users = [as_structured(user) for user in ops.users(last.result)]
    return is_stored and all(x and not x.is_elementwise and not as_contraction(x.op) for x in users)


def _is_worth_fusing(producer: Structured, fused: list[ir.Operation]) -> bool:
    """Whether a producer is free, or else has no other user and repeats no costly work if fused."""
    if is_free(producer):
        return True
    users = ops.users(producer.op.result)
    if not all(each in fused and not _is_shared(each, fused) for each in users):
        return False
    sizes = [[n for n in tensors.static_shape(x.result) if n != 1] for x in (producer.op, fused[0])]
    return not is_costly(producer) or sizes[0] == sizes[1]


def _is_shared(op: ir.Operation, fused: list[ir.Operation]) -> bool:
    """Whether it is a free operation that other kernels will recompute from the same operands."""
    return is_free(as_structured(op)) and any(x not in fused for x in ops.users(op.result))
