"""Decides whether a NaN or an infinity at a key that attention masks must reach the results.

Eager PyTorch multiplies a masked value by zero, which keeps a NaN, whereas a kernel that skips the
key loses it.
"""

from collections.abc import Callable, Iterator

from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops
from tilewright.mlir.attention import Attention
from tilewright.mlir.contraction import as_contraction
from tilewright.mlir.structured import is_tensor, number_of


def masked_keys_count(op: Attention, unit: Unit) -> bool:
    """They do not under `is_causal`, where PyTorch's own kernels skip them, nor in a cache."""
    if not op.masks or _reads_cache(op, unit):
        return False
    # The softmax of `scaled_dot_product_attention` starts its sum just above zero.
    is_by_hand = number_of(op.first_total) == 0
    return is_by_hand or not all(_is_positional(each.operand.value) for each in op.masks)


def _reads_cache(op: Attention, unit: Unit) -> bool:
    """Tells whether the values come from a matrix that the program updates, and by no matmul."""
    updated = set[ir.Value]()
    for name, signature in unit.signatures.items():
        arguments = list(ops.body(unit.entries[name]).arguments)
        updated.update(arguments[len(signature.inputs) :])
        updated.update(arguments[at] for at in signature.updates)
    sources = _sources(op.value.value, stops_at=as_contraction)
    return any(each in updated and each.type.rank > 1 for each in sources)


def _is_positional(mask: ir.Value) -> bool:
    """Tells whether a mask is computed from its indices alone, and from no argument or weight."""
    producers = map(ops.producer, _sources(mask, stops_at=lambda _: False))
    return all(op is not None and op.name != "util.global.load" for op in producers)


def _sources(value: ir.Value, stops_at: Callable[[ir.Operation], object]) -> Iterator[ir.Value]:
    """Yields the value and the tensors from which it is computed."""
    pending, seen = [value], {value}
    while pending:
        yield (current := pending.pop())
        if (op := ops.producer(current)) and not stops_at(op):
            operands = set(filter(is_tensor, ops.all_operands(op))) - seen
            pending += operands
            seen |= operands
