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

# A constant in this range is as harmless as the square root of an f32.
_LEAST, _MOST = 1e-30, 1e30
# These keep their operands' range, since none is negative. The numbers are the operands that count.
_KEEP_RANGE = {"arith.select": (1, 2), "arith.maximumf": (0, 1), "arith.addf": (0, 1)}
# A norm with its lower bound, and a broadcast, takes no more operations in a row than this.
_MOST_STEPS = 8


def allow_reciprocals(unit: Unit, _options: Options) -> None:
    for division in ops.walk(unit.op, "arith.divf"):
        op, divisor = as_elementwise(division.parent), division.operands[1]
        source = op.source(divisor) if op and isinstance(divisor.type, ir.F32Type) else None
        if op and source and not source.covers(op.init) and _is_moderate(divisor, _MOST_STEPS):
            allow_reciprocal(division)


def _is_moderate(value: ir.Value, steps: int) -> bool:
    """Whether a scalar or a tensor is a square root, perhaps raised to a least value."""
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
