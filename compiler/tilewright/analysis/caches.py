"""Tells a KV cache from the keys and values that one call computes."""

from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops
from tilewright.mlir.contraction import as_contraction
from tilewright.mlir.structured import is_tensor


def state_of(unit: Unit) -> set[ir.Value]:
    """The arguments through which the entry points get the state, after their own inputs."""
    return {
        argument
        for name, signature in unit.signatures.items()
        for argument in list(ops.body(unit.entries[name]).arguments)[len(signature.inputs) :]
    }


def is_cached(value: ir.Value, state: set[ir.Value]) -> bool:
    """Whether a matrix of the state reaches the value, other than through a contraction."""
    pending, seen = [value], {value}
    while pending:
        if (current := pending.pop()) in state and current.type.rank > 1:
            return True
        if (op := ops.producer(current)) and not as_contraction(op):
            sources = set(filter(is_tensor, ops.all_operands(op))) - seen
            pending += sources
            seen |= sources
    return False
