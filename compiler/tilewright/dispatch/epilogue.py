"""Chooses the elementwise operations that run inside a product's kernel."""

from tilewright.mlir import attributes, ir, ops, tensors
from tilewright.mlir.structured import Structured, as_elementwise
from tilewright_runtime.dtypes import DTYPES

# The lanes past the edge of a tile hold arbitrary values, on which these could trap or spin.
_UNSAFE = frozenset(
    [f"arith.{name}{sign}i" for name in ("div", "rem", "ceildiv") for sign in "su"]
    + ["arith.floordivsi", "math.ipowi"]
)
# A dispatch holds at most 32 buffers and 32 scalars of 64 bits, and the product needs some.
_MAX_OPERANDS = 16


def choose_epilogue(sums: ir.Value) -> list[ir.Operation]:
    """The users of `sums` to fuse, and then the producers of their other operands."""
    fused: list[ir.Operation] = []
    values = [sums]
    # Stopping at the first other user lets the whole group run in the place of its last member.
    while user := _first_user(values, fused):
        consumer = _vectorizable(user)
        if consumer is None or not _keeps_position(consumer, values, sums):
            break
        if _outer_operands([*fused, user]) > _MAX_OPERANDS:
            break
        fused.append(user)
        values.append(user.result)
    for member in fused:  # grows on the way
        for operand in list(member.operands)[:-1]:
            producer = _vectorizable(ops.producer(operand)) if operand not in values else None
            if producer is None or producer.op in fused or producer.op.block != member.block:
                continue
            fits = _outer_operands([*fused, producer.op]) <= _MAX_OPERANDS
            if fits and _is_worth_fusing(producer, fused, sums):
                fused.append(producer.op)
    return fused


def scalar_inputs(op: ir.Operation) -> list[ir.Value]:
    """The scalars that an elementwise op reads from outside, apart from constants."""
    return [
        value
        for value in ops.all_operands(op)
        if not isinstance(value.type, ir.ShapedType) and not ops.producer(value, "arith.constant")
    ]


def _first_user(values: list[ir.Value], fused: list[ir.Operation]) -> ir.Operation | None:
    block, first = values[0].owner.operation.block, None
    for user in (user for value in values for user in ops.users(value)):
        while user.block != block:
            user = user.parent
        if user not in fused and (first is None or user.is_before_in_block(first)):
            first = user
    return first


def _vectorizable(op: ir.Operation | None) -> Structured | None:
    elementwise = as_elementwise(op)
    if elementwise is None:
        return None
    for value in ops.all_operands(elementwise.op):
        element = str(tensors.element_type(value))
        if element not in DTYPES and (element != "index" or isinstance(value.type, ir.ShapedType)):
            return None
    for inner in ops.operations(elementwise.body)[:-1]:
        is_arithmetic = inner.name.startswith(("arith.", "math.")) and not _may_trap(inner)
        if not is_arithmetic and inner.name != "linalg.index":
            return None
    return elementwise


def _may_trap(op: ir.Operation) -> bool:
    if op.name not in _UNSAFE:
        return False
    constant = ops.producer(op.operands[1], "arith.constant")
    return constant is None or attributes.get(constant, "value") <= 0


def _keeps_position(consumer: Structured, values: list[ir.Value], sums: ir.Value) -> bool:
    """Whether each element of the result needs only the group's elements at the same place."""
    shape = tensors.static_shape(sums)
    if tensors.static_shape(consumer.op.result) != shape:
        return False
    return all(
        size == 1 or read == written
        for operand in consumer.inputs
        if operand.value in values
        for size, read, written in zip(shape, operand.axes, consumer.init.axes, strict=True)
    )


def _is_worth_fusing(producer: Structured, fused: list[ir.Operation], sums: ir.Value) -> bool:
    """Copies are free. Other work moves in if nothing else needs it, and it is not repeated."""
    if producer.moved_input("arith.extf") is not None:
        return True
    if not all(user in fused for user in ops.users(producer.op.result)):
        return False
    is_costly = any(op.name.startswith("math.") for op in ops.operations(producer.body))
    return not is_costly or producer.op.result.type.shape == sums.type.shape


def _outer_operands(group: list[ir.Operation]) -> int:
    inner = {op.result for op in group}
    read = {value for op in group for value in [*list(op.operands)[:-1], *scalar_inputs(op)]}
    escaping = [value for value in inner if any(user not in group for user in ops.users(value))]
    return len(read - inner) + len(escaping)
