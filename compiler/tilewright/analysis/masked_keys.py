"""Decides whether a NaN or an infinity at a key that attention masks must reach the results.

Eager PyTorch multiplies a masked value by zero, which keeps a NaN, whereas a kernel that skips the
key loses it.
"""

from collections.abc import Iterator

from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops
from tilewright.mlir.attention import Attention
from tilewright.mlir.contraction import as_contraction
from tilewright.mlir.structured import is_tensor, number_of


def masked_keys_count(op: Attention, unit: Unit) -> bool:
    """Tells whether the attention is written out by hand, and reads no cache.

    `scaled_dot_product_attention` leaves the choice to its kernels, of which some skip masked keys.
    It is recognized by its softmax, whose sum starts just above zero.
    """
    return bool(op.masks) and number_of(op.first_total) == 0 and not _reads_cache(op, unit)


def _reads_cache(op: Attention, unit: Unit) -> bool:
    """Tells whether the values come from a matrix that the program updates, and by no matmul."""
    updated = set[ir.Value]()
    for name, signature in unit.signatures.items():
        arguments = list(ops.body(unit.entries[name]).arguments)
        updated.update(arguments[len(signature.inputs) :])
        updated.update(arguments[at] for at in signature.updates)
    return any(each in updated and each.type.rank > 1 for each in _sources(op.value.value))


def _sources(value: ir.Value) -> Iterator[ir.Value]:
    """Yields the value and the tensors from which it is computed, back to any contraction."""
    pending, seen = [value], {value}
    while pending:
        yield (current := pending.pop())
        if (op := ops.producer(current)) and not as_contraction(op):
            operands = set(filter(is_tensor, ops.all_operands(op))) - seen
            pending += operands
            seen |= operands
