"""Finds the attention that will become one kernel, and that which has its schedule already."""

from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops, tags
from tilewright.patterns.attention import Attention, as_attention, attentions
from tilewright.patterns.contraction import as_contraction, contractions
from tilewright.schedule.schedules import is_scheduled
from tilewright.weights.constants import Constants

# With wider heads, a useful block of keys and values would not fit the scratch.
_MAX_FEATURES = 1024


def fusable_attention(unit: Unit) -> list[Attention]:
    """Finds the attentions that become kernels. No contraction belongs to two of them."""
    chosen, fused = list[Attention](), set[ir.Operation]()
    for op in attentions(unit.op):
        sizes = [op.extent(each).static for each in (op.depth, op.features)]
        is_free = op.scores.op not in fused and tags.ATTENTION not in op.scores.op.attributes
        if is_free and all(size and size <= _MAX_FEATURES for size in sizes):
            chosen.append(op)
            fused |= {op.scores.op, op.value_product.op}
    return _without_packed_weights(chosen, unit) if chosen else []


def _without_packed_weights(chosen: list[Attention], unit: Unit) -> list[Attention]:
    """Drops those that share a weight with a contraction outside any attention kernel.

    That contraction packs the weight, which attention reads as it is, so it would be stored twice.
    """
    constants = Constants(unit)
    weights = {
        op.op: {constants.name(x.value) for x in (op.lhs, op.rhs) if x.value in constants}
        for op in contractions(unit.op)
        if tags.ATTENTION not in op.op.attributes
    }
    # The other weights of a dropped attention get packed too, which can rule out more.
    while True:
        fused = {each.op for op in chosen for each in (op.scores, op.value_product)}
        packed = {name for op, names in weights.items() if op not in fused for name in names}
        kept = [
            x for x in chosen if not packed & (weights[x.scores.op] | weights[x.value_product.op])
        ]
        if len(kept) == len(chosen):
            return kept
        chosen = kept


def scheduled_attention(root: ir.Operation) -> list[Attention]:
    found = []
    for op in ops.walk(root, "linalg.generic"):
        if is_scheduled(op) and (contraction := as_contraction(op)):
            attention = as_attention(contraction)
            assert attention is not None
            found.append(attention)
    return found
