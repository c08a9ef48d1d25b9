"""Cuts a long reduction into parts, if it has too few results to give every core some.

    %y = linalg.generic ins(%x : tensor<1048576xf32>) outs(%start : tensor<f32>) { maximumf }

becomes

    %parts = linalg.generic ins(%x' : tensor<128x8192xf32>) outs(%lowest : tensor<128xf32>)
    %y = linalg.generic ins(%parts : tensor<128xf32>) outs(%start : tensor<f32>) { maximumf }

The parts depend on the sizes alone and no atomics are needed, so every run gives the same bits.
"""

import math
from dataclasses import dataclass, field

from tilewright.analysis.affinities import Affinities
from tilewright.analysis.fusions import SHORT_IN_PRACTICE, Combiner, combiner_of
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ir, linalg, ops, tensors
from tilewright.mlir.attention import attentions
from tilewright.mlir.checks import as_range_check
from tilewright.mlir.contraction import contractions
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import Scalar
from tilewright.mlir.structured import Operand, Structured, as_structured, generic, rebuild
from tilewright.mlir.views import STORED, reads_windows
from tilewright.targets import Cpu, Gpu

# One workgroup reads so many elements in the time that two further launches take.
_LONG_ELEMENTS = 1 << 16
# A part has at least so many elements. Each thread of a GPU's workgroup then loads eight quads.
_PART_ELEMENTS = 1 << 13
# So many f32 outgrow a core's cache. A part of a slab of rows has a quarter of them, so that a chain
# can keep it in the scratch, but enough rows that the parts' own results are negligible.
_FAR_ELEMENTS, _SLAB_ELEMENTS, _LEAST_ROWS = 1 << 17, 1 << 15, 32
_PART = -1
"""The loop over the parts of a loop that is cut."""


@dataclass(frozen=True)
class _Machine:
    cores: int
    parts_per_core: int
    """More would only lengthen the second reduction."""
    columns: int
    """Where the innermost axis is kept, a workgroup takes so many of its elements."""


# A file does not know how many cores its CPU has, so this is those of a large one.
_CPU = _Machine(cores=16, parts_per_core=4, columns=64)


@dataclass
class _Split:
    whole: list[int] = field(default_factory=list)
    """The outer reduced loops that become parts as they are."""
    cut: tuple[int, int] | None = None
    """The next loop, and the number of its parts."""
    inner: list[int] = field(default_factory=list)
    """A short innermost loop that the parts keep, so that vectors can run along the one before."""


def split_reductions(unit: Unit, _options: Options) -> None:
    affinities = Affinities(unit.op)
    others = {each.op for each in contractions(unit.op)}
    others.update(op for each in attentions(unit.op) for op in each.softmax)
    for op in ops.walk(unit.op, "linalg.generic", "linalg.reduce"):
        reduction = as_structured(op)
        if op in others or not reduction or not reduction.reduced or ops.walk(op, "linalg.index"):
            continue
        if not (combiner := combiner_of(reduction)) or reads_windows(op.operands[0]):
            continue
        if as_range_check(op) and affinities.cpus(op):  # any of its workgroups can set the flag
            continue
        split = _choose(reduction, combiner, affinities.processor(op))
        if split.whole or split.cut:
            with ops.before(op):
                merged = _merge(_in_parts(reduction, combiner, split), reduction, combiner)
                op.result.replace_all_uses_with(merged)
    ops.erase_unused(unit.op)


def _choose(op: Structured, combiner: Combiner, processor: Cpu | Gpu) -> _Split:
    """Takes a dynamic loop to be long."""
    machine = _Machine(processor.cores, 8, 32) if isinstance(processor, Gpu) else _CPU
    order = _memory_order(op)
    sizes = {loop: op.holder(loop).static_size(loop) for loop in op.reduced}
    loops, shape = [x for x in order if x in sizes], tensors.static_shape(op.init.value)
    if not loops or not all(shape) or 0 in sizes.values():
        return _Split()
    results, split = math.prod(filter(None, shape)), _Split()
    is_short = (sizes.get(order[-1]) or math.inf) < machine.columns
    if machine is _CPU and is_short and len(loops) > 1 and order[-2] not in sizes:
        split.inner, results = [loops.pop()], results * (sizes.pop(order[-1]) or 1)
    row = math.prod(op.holder(x).static_size(x) or 1 for x in order[order.index(loops[-1]) + 1 :])
    columns = min(machine.columns, row)
    workgroups = math.ceil(results / columns)
    elements = columns * math.prod(filter(None, sizes.values()))
    # Strips of columns that outgrow the cache are slow to read, unlike parts that lie in one piece.
    slab = elements // columns * row
    is_strided = machine is _CPU and row > columns and elements >= _FAR_ELEMENTS
    if workgroups >= machine.cores and not split.inner and not is_strided:
        return _Split()
    wanted = max(2, machine.parts_per_core * machine.cores // workgroups)
    wanted = (
        max(wanted, slab // max(_SLAB_ELEMENTS, row * _LEAST_ROWS)) if machine is _CPU else wanted
    )
    if dynamic := [at for at, loop in enumerate(loops) if sizes[loop] is None]:
        inner = [sizes[loop] or 1 for loop in loops[dynamic[-1] + 1 :]]
        if machine is not _CPU:
            is_worth_it = inner and columns * math.prod(inner) >= _PART_ELEMENTS // 8
            return _Split(loops[: dynamic[-1] + 1] if is_worth_it else [])
        if SHORT_IN_PRACTICE in combiner.op.attributes:
            return _Split()
        wanted = min(wanted, machine.cores)
    elif elements < _LONG_ELEMENTS:
        return _Split()
    else:
        wanted = min(wanted, (slab if machine is _CPU else elements) // _PART_ELEMENTS)
    for loop in loops:
        if (size := sizes[loop]) is not None and size <= wanted:
            split.whole.append(loop)
            wanted //= size
            continue
        parts = next(each for each in range(wanted, 0, -1) if (size or 1) % each == 0)
        if 2 * parts <= wanted and machine is _CPU and _can_pad(op, combiner):
            parts = wanted
        split.cut = (loop, parts) if parts > 1 else None
        break
    return split


def _memory_order(op: Structured) -> list[int]:
    return max((each.moving for each in op.inputs), key=len)


def _can_pad(op: Structured, combiner: Combiner) -> bool:
    """Whether the terms are the elements of one input, so that neutral ones can be appended."""
    return len(op.inputs) == 1 and op.source(ops.origin(combiner.term, "arith.extf")) is not None


def _in_parts(op: Structured, combiner: Combiner, split: _Split) -> Operand:
    cut = [_PART] if split.cut else []
    inputs = [_cut(each, *split.cut, combiner.neutral) if split.cut else each for each in op.inputs]
    # The parts follow the kept axes that lie outside them in memory.
    order, added = _memory_order(op), [*split.whole, *cut]
    outside = order[: order.index(split.whole[0] if split.whole or not split.cut else split.cut[0])]
    at = max((at for at, loop in enumerate(op.init.axes, 1) if loop in outside), default=0)
    axes = (*op.init.axes[:at], *added, *op.init.axes[at:], *split.inner)
    sizes = [
        Index(1)
        if loop is None
        else next(x for x in [op.init, *inputs] if loop in x.axes).size(loop)
        for loop in axes
    ]
    blank = tensors.empty(sizes, combiner.term.type)
    start = linalg.fill(Scalar.constant(combiner.neutral, combiner.term.type).value, outs=[blank])
    parts = rebuild(op.op, inputs, Operand(start, axes))
    attributes.put(parts.owner, STORED, "the parts of a reduction are shared among the cores")
    return Operand(parts, axes)


def _cut(operand: Operand, loop: int, parts: int, neutral: float) -> Operand:
    """Splits an axis in two, after padding it to a multiple of the parts."""
    if loop not in operand.axes:
        return operand
    at, sizes, value = operand.axes.index(loop), tensors.shape(operand.value), operand.value
    length = sizes[at].ceildiv(parts)
    if length.static is None or length.static * parts != sizes[at].static:
        length = Index(length.value) if length.static is None else length
        filling = Scalar.constant(neutral, tensors.element_type(value)).value
        value = tensors.pad(
            value, filling, [0] * len(sizes), [*sizes[:at], length * parts, *sizes[at + 1 :]]
        )
    groups = [[Index(parts), length] if axis == at else [x] for axis, x in enumerate(sizes)]
    return Operand(
        tensors.split_axes(value, groups), (*operand.axes[:at], _PART, *operand.axes[at:])
    )


def _merge(parts: Operand, op: Structured, combiner: Combiner) -> ir.Value:
    def combine(part: ir.Value, total: ir.Value) -> ir.Value:
        return ir.Operation.create(combiner.op.name, [total.type], [total, part]).result

    return generic([parts], op.init, combine)
