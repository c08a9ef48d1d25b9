"""Decides when attention may skip the keys that its masks hide.

Eager PyTorch multiplies a masked value by zero, and may add minus infinity to a masked score. Both
turn a NaN or an infinity into NaN, so skipping gives the same answer only if no operand has an
*extreme* element: a NaN, or a number so large that a score could overflow.
"""

from tilewright.mlir import ir, ops, tags
from tilewright.mlir.structured import Operand, as_structured, number_of
from tilewright.patterns.attention import Attention

EXTREME = 2.0**40
"""The least extreme magnitude. Below it, a sum of 1,024 products is under 2**90, safe to scale."""


def exposed_operands(op: Attention) -> list[Operand]:
    """Lists the operands whose extreme elements reach the results in spite of the masks."""
    module = ops.statement_of(op.value_product.op).parent.parent
    if not op.masks or tags.MASKS_ISOLATE in module.attributes:
        return []
    if any(each.is_added for each in op.masks):
        return [op.query, op.key, op.value]
    # A softmax whose sum starts above zero is that of `scaled_dot_product_attention`. Its mask is
    # then `is_causal`, under which PyTorch's own kernels skip keys.
    return [] if number_of(op.first_total) else [op.value]


def exposed_biases(op: Attention) -> list[Operand]:
    """Lists the biases whose extreme elements reach the results. If the only bias is an added mask,
    none is listed, since the kernel examines the mask in any case."""
    if op.query not in exposed_operands(op) or op.biases == [x.operand for x in op.masks]:
        return []
    return op.biases


def guard_of(op: Attention) -> ir.Value | None:
    """Returns the guard, a tensor of rank 0, that `guard-caches` gave the attention, if any."""
    last = as_structured(op.modifiers[-1]) if op.modifiers else None
    return last.inputs[-1].value if last and tags.GUARDED in last.op.attributes else None


def skips_without_search(op: Attention) -> bool:
    """Whether a kernel can skip masked keys without first scanning them for extreme elements."""
    return bool(op.masks) and (guard_of(op) is not None or not exposed_operands(op))
