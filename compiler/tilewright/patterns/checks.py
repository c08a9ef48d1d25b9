"""Run-time checks of a call's data. Each reduces to a flag of rank 0, which is 1 if it fails.

A range check of indices is a single operation, so that it can be fused into the kernel that gathers
at those indices. That kernel gets a cleared flag, and any workgroup that meets a bad index sets it.
"""

from collections.abc import Sequence

from tilewright.mlir import arith, attributes, ir, linalg, ops, tags, tensors
from tilewright.mlir.scalars import Scalar, integer, where
from tilewright.mlir.structured import Operand, Structured, as_structured, generic, number_of


def build_range_check(indices: ir.Value, size: ir.Value) -> ir.Value:
    """Builds a flag that is 1 if any index lies outside `0 <= index < size`."""

    def test(index: ir.Value, flag: ir.Value) -> ir.Value:
        is_outside = Scalar(index, is_unsigned=True) >= Scalar(size, is_unsigned=True)
        neutral = Scalar.constant(-(2**31), flag.type)
        raised = Scalar(flag).max(where(is_outside, 1, neutral)).value
        attributes.put(raised.owner, tags.RANGE_CHECK, True)
        return raised

    source = Operand(indices, tuple(range(indices.type.rank)))
    return generic([source], Operand(tensors.zeros([], integer(32)), ()), test)


def as_range_check(op: ir.Operation | None) -> Structured | None:
    if op is None or op.name != "linalg.generic" or len(op.operands) != 2:
        return None
    last = ops.producer(ops.terminator(ops.body(op)).operands[0])
    return as_structured(op) if last and tags.RANGE_CHECK in last.attributes else None


def join(check: ir.Operation, axes: Sequence[int | None], number: int) -> ir.Value:
    """Marks a check as fused into a kernel, along these axes, and returns its cleared flag.

    Each flag of a kernel needs its own `number` to start from, since IREE would merge equal fills.
    """
    attributes.put(check, tags.JOINED, [-1 if each is None else each for each in axes])
    with ops.before(check):
        clear = Scalar.constant(-number, integer(32)).value
        check.operands[1] = linalg.fill(clear, outs=[tensors.empty([], integer(32))])
    return check.operands[1]


def joined_axes(op: ir.Operation | None) -> dict[int, int] | None:
    """Maps a fused check's loops to its kernel's axes. Returns None for any other operation."""
    if op is None or tags.JOINED not in op.attributes or not (check := as_range_check(op)):
        return None
    pairs = zip(check.inputs[0].axes, attributes.get(op, tags.JOINED), strict=True)
    return {loop: axis for loop, axis in pairs if axis >= 0}


def flag_of(op: ir.Operation) -> ir.Value | None:
    """Returns the flag that `op` asserts to be clear, or None if it is no such assertion."""
    test = ops.producer(op.operands[0], "arith.cmpi") if op.name == "cf.assert" else None
    read = ops.producer(test.operands[0], "tensor.extract") if test else None
    flag_type = ir.RankedTensorType.get([], integer(32))
    if test is None or read is None or read.operands[0].type != flag_type:
        return None
    differs = attributes.get(test, "predicate") == arith.CmpIPredicate.ne
    return read.operands[0] if differs and number_of(test.operands[1]) == 1 else None
