"""The checks of a call's data. Each reduces to a flag of rank 0, which is 1 if the check fails.

A check of indices is a single operation, so that the kernel which gathers at them can make it on
the way. Such a kernel is given a cleared flag, and any workgroup that meets a bad index sets it.
"""

from collections.abc import Sequence

from tilewright.mlir import arith, attributes, ir, linalg, ops, tags, tensors
from tilewright.mlir.scalars import Scalar, integer, where
from tilewright.mlir.structured import Operand, Structured, as_structured, generic, number_of


def build_range_check(indices: ir.Value, size: ir.Value) -> ir.Value:
    """Gives a flag that is 1 if an index lies outside `0 <= index < size`."""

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
    """Makes the check run along these axes of its kernel. Returns the flag that it will set.

    The flags of one kernel start from different numbers, since IREE would merge equal ones.
    """
    attributes.put(check, tags.JOINED, [-1 if each is None else each for each in axes])
    with ops.before(check):
        clear = Scalar.constant(-number, integer(32)).value
        check.operands[1] = linalg.fill(clear, outs=[tensors.empty([], integer(32))])
    return check.operands[1]


def joined_axes(op: ir.Operation | None) -> dict[int, int] | None:
    """Maps some loops of a check to the axes of the kernel that it has joined, if it has."""
    if op is None or tags.JOINED not in op.attributes or not (check := as_range_check(op)):
        return None
    pairs = zip(check.inputs[0].axes, attributes.get(op, tags.JOINED), strict=True)
    return {loop: axis for loop, axis in pairs if axis >= 0}


def flag_of(op: ir.Operation) -> ir.Value | None:
    """Matches the assertion that a flag is clear."""
    test = ops.producer(op.operands[0], "arith.cmpi") if op.name == "cf.assert" else None
    read = ops.producer(test.operands[0], "tensor.extract") if test else None
    if (
        test is None
        or read is None
        or read.operands[0].type != ir.RankedTensorType.get([], integer(32))
    ):
        return None
    differs = attributes.get(test, "predicate") == arith.CmpIPredicate.ne
    return read.operands[0] if differs and number_of(test.operands[1]) == 1 else None
