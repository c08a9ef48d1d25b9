"""How the operations of one fusion relate: the axes that they share, and how they reduce."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tilewright.mlir import ir, ops
from tilewright.mlir.extents import Extent, of_axis
from tilewright.mlir.structured import Axes, Operand, Structured

_NEUTRAL: dict[str, Callable[[int], float]] = {
    **dict.fromkeys(["addf", "addi", "ori", "xori", "maxui"], lambda _bits: 0),
    **dict.fromkeys(["mulf", "muli"], lambda _bits: 1),
    **dict.fromkeys(["andi", "minui"], lambda _bits: -1),
    "maximumf": lambda _bits: -math.inf,
    "minimumf": lambda _bits: math.inf,
    "maxsi": lambda bits: -(1 << bits - 1),
    "minsi": lambda bits: (1 << bits - 1) - 1,
}


@dataclass(frozen=True)
class Combiner:
    """The commutative operation that ends a reduction's body, and the term that it takes in."""

    op: ir.Operation
    term: ir.Value

    @property
    def neutral(self) -> float:
        return _NEUTRAL[self.op.name.removeprefix("arith.")](self.term.type.width)


def combiner_of(op: Structured) -> Combiner | None:
    total, last = op.body.arguments[len(op.body.arguments) - 1], ops.producer(op.yielded)
    if not last or ops.users(total) != [last] or last.name.removeprefix("arith.") not in _NEUTRAL:
        return None
    (term,) = (each for each in last.operands if each != total)
    return Combiner(last, term) if ops.is_inside(term, op.op) else None


def loop_extent(op: Structured, loop: int) -> Extent:
    holder = op.holder(loop)
    return of_axis(holder.value, holder.axes.index(loop))


def follow(op: Structured, known: Mapping[ir.Value, Axes]) -> Axes | None:
    """Propagates axis labels from the `known` inputs to the result. Returns None unless each
    element of the result maps one-to-one to the same element of all those inputs."""
    namings = []
    for each in op.inputs:
        if each.value in known:
            labels = Operand(each.value, known[each.value]).moving
            namings.append(dict(zip(each.moving, labels, strict=True)))
    if not namings or any(each != namings[0] for each in namings):
        return None
    return tuple(map(namings[0].get, op.init.axes)) if {*namings[0]} == {*op.init.moving} else None
