"""Lets intermediate results of many dynamic sizes take turns in a few buffers.

IREE reuses a buffer of dynamic size only for a tensor whose size is the same SSA value. An image
network has dozens of sizes, and would hold them all at once. A kernel sees flat memory, so each
result that only our kernels read can instead be given the size of the largest.
"""

from collections import Counter
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate

from tilewright.mlir import ir, ops, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent, of_index, product, shape_of, value_of

# With no more sizes than this for each tensor that is alive at one time, little would be gained.
_SIZES_PER_BUFFER = 2


def shared_sizes(calls: Sequence[tuple[ir.Operation, ir.Operation]]) -> dict[ir.Value, ir.Value]:
    """Returns a common byte length for some results of these calls, which lie in one block."""
    order = {call: at for at, (call, _) in enumerate(calls)}
    sizes: dict[ir.Value, Extent] = {}
    for call, function in calls:
        for result, own in zip(call.results, ops.returned(function), strict=True):
            size = product([Extent(tensors.byte_width(own.type.element_type)), *shape_of(own)])
            factors = (of_index(call.operands[x.arg_number]) for x, _ in size.symbols)
            size = product([Extent(size.factor), *factors])
            is_private = all(user in order for user in ops.users(result))
            if size.symbols and is_private and all(_is_known_at_start(x) for x, _ in size.symbols):
                sizes[result] = size
    if not sizes or len(set(sizes.values())) <= _SIZES_PER_BUFFER * _most_alive(list(sizes), order):
        return {}
    with ops.before(calls[0][0]):
        moved: dict[ir.Value, ir.Value] = {}
        distinct = dict.fromkeys(sizes.values())
        lengths = (
            x.evaluate(lambda symbol: value_of((_again(symbol[0], moved), symbol[1])))
            for x in distinct
        )
        return dict.fromkeys(sizes, reduce(Index.max, lengths).value)


def _most_alive(results: Sequence[ir.Value], order: dict[ir.Operation, int]) -> int:
    changes = Counter[int]()
    for result in results:
        first = order[result.owner.operation]
        changes[first] += 1
        changes[max((order[user] for user in ops.users(result)), default=first) + 1] -= 1
    return max(accumulate(changes[at] for at in sorted(changes)))


def _is_known_at_start(value: ir.Value) -> bool:
    """Tells whether a value is computed from the sizes of the arguments alone."""
    pending, seen = [value], {value}
    while pending:
        op = ops.producer(pending.pop())
        if op is not None and not op.name.startswith(("arith.", "affine.", "tensor.dim")):
            return False
        fresh = set(op.operands if op else ()) - seen
        pending += fresh
        seen |= fresh
    return True


def _again(value: ir.Value, moved: dict[ir.Value, ir.Value]) -> ir.Value:
    """Computes a value again at the insertion point, and returns the copy."""
    if (op := ops.producer(value)) is not None and value not in moved:
        for operand in op.operands:
            _again(operand, moved)
        ops.clone(op, moved)
    return moved.get(value, value)
