"""Finds the attention that `tile-attention` has scheduled."""

from tilewright.mlir import ir, ops
from tilewright.patterns.attention import Attention, as_attention
from tilewright.patterns.contraction import as_contraction
from tilewright.schedule.schedules import is_scheduled


def scheduled_attention(root: ir.Operation) -> list[Attention]:
    found = []
    for op in ops.walk(root, "linalg.generic"):
        if is_scheduled(op) and (contraction := as_contraction(op)):
            attention = as_attention(contraction)
            assert attention is not None
            found.append(attention)
    return found
