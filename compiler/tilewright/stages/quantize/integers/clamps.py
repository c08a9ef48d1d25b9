"""Recognizes a ReLU and its relatives, which the frontend writes as a comparison and a choice."""

from dataclasses import dataclass

from tilewright.mlir import arith, attributes, ir, ops
from tilewright.mlir.structured import as_elementwise, as_structured, number_of
from tilewright.patterns.views import reads_windows, viewed

_IS_LOWER = {arith.CmpFPredicate.OLT: True, arith.CmpFPredicate.OGT: False}
_SIGN_KEEPING = [f"arith.{name}" for name in ("addf", "mulf", "maximumf", "extf", "truncf")]
_FARTHEST = 6


@dataclass(frozen=True)
class Clamp:
    source: ir.Value
    bound: float
    is_lower: bool


def as_clamp(value: ir.Value) -> Clamp | None:
    """Matches `bound if source < bound else source`, and the same with `>`."""
    choice = as_elementwise(ops.producer(value))
    if choice is None or (select := choice.only_op("arith.select")) is None:
        return None
    condition, _, kept = map(choice.source, select.operands)
    test = condition and as_elementwise(ops.producer(condition.value))
    if not test or not kept or (compare := test.only_op("arith.cmpf")) is None:
        return None
    tested, bound = test.source(compare.operands[0]), number_of(select.operands[1])
    is_lower = _IS_LOWER.get(attributes.get(compare, "predicate"))
    is_plain = all(x.axes == op.init.axes for op in (choice, test) for x in op.inputs)
    if not tested or tested.value != kept.value or not is_plain or is_lower is None:
        return None
    is_same = bound is not None and bound == number_of(compare.operands[1])
    return Clamp(kept.value, bound or 0, is_lower) if is_same else None


def is_never_negative(value: ir.Value, reach: int = _FARTHEST) -> bool:
    """Tells whether a tensor comes from a ReLU, through a few operations that keep the sign."""
    op = ops.producer(value)
    if clamp := as_clamp(value):
        return clamp.bound >= 0 and (clamp.is_lower or is_never_negative(clamp.source, reach))
    if source := viewed(op):
        return is_never_negative(source, reach)
    structured = as_structured(op)
    if not reach or structured is None or (step := structured.only_op(*_SIGN_KEEPING)) is None:
        return False
    # A maximum over a window passes over its padding, which any other operation would read.
    is_pool = not structured.is_elementwise and step.name == "arith.maximumf"
    if not is_pool and (
        not structured.is_elementwise or any(reads_windows(x.value) for x in structured.inputs)
    ):
        return False
    others = [x for x in step.operands if not ops.is_inside(x, structured.op)]
    sources = (is_never_negative(each.value, reach - 1) for each in structured.inputs)
    return all((x := number_of(each)) is not None and x >= 0 for each in others) and all(sources)
