"""How the operations of one fusion relate: the axes that they share, and how they reduce."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

from tilewright.mlir import ir, ops
from tilewright.mlir.scatters import as_scatter
from tilewright.mlir.structured import Axes, Operand, Structured, as_structured, is_tensor

ROW_SCALE = "tilewright.row_scale"
"""On a value for each row, which the kernel that quantizes the rows is to store beside them."""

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
    """The last operation of a reduction's body, whose operands can come in any order."""

    op: ir.Operation
    term: ir.Value

    @property
    def neutral(self) -> float:
        return _NEUTRAL[self.op.name.removeprefix("arith.")](self.term.type.width)


def combiner_of(op: Structured) -> Combiner | None:
    total, last = op.body.arguments[len(op.body.arguments) - 1], ops.producer(op.yielded)
    if (
        last is None
        or last.name.removeprefix("arith.") not in _NEUTRAL
        or ops.users(total) != [last]
    ):
        return None
    (term,) = (each for each in last.operands if each != total)
    return Combiner(last, term) if ops.is_inside(term, op.op) else None


def label_loops(op: Structured, axes: Axes) -> dict[int, Hashable]:
    """Given the labels of the result's axes. Each reduced loop gets a label of its own."""
    labels = {
        loop: label for loop, label in zip(op.init.axes, axes, strict=True) if loop is not None
    }
    return labels | {loop: (op.op.result, loop) for loop in op.reduced}


def reads(op: ir.Operation, axes: Axes) -> list[tuple[ir.Value, Axes]]:
    """The tensors whose elements it reads in step with its loops, and their labels."""
    structured = as_structured(op)
    if scatter := as_scatter(op):
        operands = [Operand(x, axes[: x.type.rank]) for x in scatter.read]
    elif structured is None:
        operands = [Operand(x, axes) for x in op.operands if is_tensor(x)]
    else:
        labels = label_loops(structured, axes)
        read = structured.inputs + ([] if structured.is_elementwise else [structured.init])
        operands = [Operand(x.value, tuple(map(labels.get, x.axes))) for x in read]
    return [(x.value, _moving_only(x)) for x in operands if is_tensor(x.value)]


def _moving_only(operand: Operand) -> Axes:
    sizes = zip(operand.axes, operand.value.type.shape, strict=True)
    return tuple(None if size == 1 else label for label, size in sizes)


def follow(op: Structured, known: Mapping[ir.Value, Axes]) -> Axes | None:
    """The axes of its result, if each element needs the known tensors at one place only."""
    namings = []
    for each in op.inputs:
        if each.value in known:
            labels = Operand(each.value, known[each.value]).moving
            namings.append(dict(zip(each.moving, labels, strict=True)))
    if not namings or any(each != namings[0] for each in namings):
        return None
    return tuple(map(namings[0].get, op.init.axes)) if {*namings[0]} == {*op.init.moving} else None
