"""Lets a division by a norm multiply by its reciprocal, which many elements then share.

    %norms = linalg.generic ins(%squares : tensor<100xf32>) { math.sqrt }
    %y = linalg.generic ins(%x : tensor<100x96xf32>, %norms) { arith.divf }

becomes

    %y = linalg.generic ins(%x : tensor<100x96xf32>, %norms) { arith.divf fastmath<arcp> }

The reciprocal of a square root neither overflows nor loses digits, so that costs only one more
rounding. Nothing is known of the range of other divisors, and they stay as they are.
"""

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops
from tilewright.mlir.scalars import allow_reciprocal
from tilewright.mlir.structured import as_elementwise, as_structured, is_tensor, number_of
from tilewright.patterns.views import RESHAPES

# A constant in this range has a reciprocal that is as safe as that of an f32's square root.
_LEAST, _MOST = 1e-30, 1e30
# These operations keep nonnegative operands in a safe range. The numbers say which to check.
_KEEP_RANGE = {"arith.select": (1, 2), "arith.maximumf": (0, 1), "arith.addf": (0, 1)}
# The depth of the search. A norm, its lower bound and a broadcast take no more operations.
_MOST_STEPS = 8


def allow_reciprocals(unit: Unit, _options: Options) -> None:
    for division in ops.walk(unit.op, "arith.divf"):
        op, divisor = as_elementwise(division.parent), division.operands[1]
        source = op.source(divisor) if op and isinstance(divisor.type, ir.F32Type) else None
        if op and source and not source.covers(op.init) and _is_moderate(divisor, _MOST_STEPS):
            allow_reciprocal(division)


def _is_moderate(value: ir.Value, steps: int) -> bool:
    """Whether the value has a safe reciprocal: it is a square root, perhaps with an epsilon."""
    op = ops.producer(value)
    if not steps:
        return False
    if op is None:
        holder = as_structured(value.owner.owner.operation)
        source = holder.source(value) if holder else None
        return source is not None and _is_moderate(source.value, steps)
    if is_tensor(value):
        maker = as_elementwise(ops.producer(ops.origin(value, *RESHAPES)))
        return maker is not None and _is_moderate(maker.yielded, steps - 1)
    if (number := number_of(value)) is not None:
        return _LEAST <= number <= _MOST
    if op.name in _KEEP_RANGE:
        return all(_is_moderate(op.operands[at], steps - 1) for at in _KEEP_RANGE[op.name])
    return op.name == "math.sqrt"
