"""Cuts a long reduction into parts, if it has too few results to give every core some.

On a CPU it also does so where each result reads a column of a tensor that outgrows the cache.

    %y = linalg.generic ins(%x : tensor<1048576xf32>) outs(%start : tensor<f32>) { maximumf }

becomes

    %parts = linalg.generic ins(%x' : tensor<128x8192xf32>) outs(%lowest : tensor<128xf32>)
    %y = linalg.generic ins(%parts : tensor<128xf32>) outs(%start : tensor<f32>) { maximumf }

The parts depend on the sizes alone and no atomics are needed, so every run gives the same bits.
"""

import math
from dataclasses import dataclass, field, replace

from tilewright.analysis.affinities import Affinities
from tilewright.analysis.fusions import Combiner, combiner_of
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.loops.cost_model import elements_of
from tilewright.mlir import attributes, ir, linalg, ops, tags, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import Scalar
from tilewright.mlir.structured import Operand, Structured, as_structured, generic, rebuild
from tilewright.patterns.attention import attentions
from tilewright.patterns.checks import as_range_check
from tilewright.patterns.contraction import contractions
from tilewright.patterns.views import reads_windows
from tilewright.targets import Cpu, Gpu

Lengths = dict[int, int | None]
"""The size of each reduced loop, if it is static, in the order of memory."""

# One workgroup reads so many elements in the time that two further launches take.
_LONG_ELEMENTS = 1 << 16
# A part has at least so many elements. Each thread of a GPU's workgroup then loads eight quads.
_PART_ELEMENTS = 1 << 13
_PART = -1
"""The loop over the parts of a loop that is cut."""

# A file does not know how many cores its CPU has, so this is those of a large one.
_CPU_CORES = 16
# More parts than this for each core would only lengthen the second reduction.
_PARTS_PER_CPU_CORE, _PARTS_PER_GPU_CORE = 4, 8
# Where the innermost axis is kept, a workgroup takes so many of its elements.
_CPU_COLUMNS, _GPU_COLUMNS = 64, 32
# So many f32 outgrow a core's cache.
_FAR_ELEMENTS = 1 << 17
# A part of this size fits the scratch of a chain. With the least rows, its results are negligible.
_NEAR_ELEMENTS, _LEAST_ROWS = 1 << 15, 32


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
    """Decides how to split a reduction, if at all. A dynamic loop counts as long."""
    lengths = {x: op.holder(x).static_size(x) for x in _memory_order(op) if x in op.reduced}
    if not lengths or not all(tensors.static_shape(op.init.value)) or 0 in lengths.values():
        return _Split()
    if isinstance(processor, Gpu):
        return _on_gpu(op, lengths, processor)
    *others, last = order = _memory_order(op)
    is_short = len(lengths) > 1 and (lengths.get(last) or math.inf) < _CPU_COLUMNS
    inner = {last: lengths.pop(last) or 1} if is_short and others[-1] not in lengths else {}
    row, length = _row(op, order, lengths), math.prod(filter(None, lengths.values()))
    columns = min(_CPU_COLUMNS, row)
    workgroups = math.ceil(elements_of(op.init.value) * math.prod(inner.values()) / columns)
    is_strided = row > columns and columns * length >= _FAR_ELEMENTS
    if workgroups >= _CPU_CORES and not inner and not is_strided:
        return _Split()
    for_cores = _PARTS_PER_CPU_CORE * _CPU_CORES // workgroups
    wanted = max(2, for_cores, row * length // max(_NEAR_ELEMENTS, row * _LEAST_ROWS))
    if None in lengths.values():
        wanted = 1 if tags.SHORT_IN_PRACTICE in combiner.op.attributes else min(wanted, _CPU_CORES)
    else:
        is_long = columns * length >= _LONG_ELEMENTS
        wanted = min(wanted, row * length // _PART_ELEMENTS) if is_long else 1
    split = _divided(lengths, wanted, _can_pad(op, combiner)) if wanted > 1 else _Split()
    return replace(split, inner=list(inner))


def _on_gpu(op: Structured, lengths: Lengths, gpu: Gpu) -> _Split:
    columns = min(_GPU_COLUMNS, _row(op, _memory_order(op), lengths))
    workgroups, loops = math.ceil(elements_of(op.init.value) / columns), list(lengths)
    if workgroups >= gpu.cores:
        return _Split()
    if dynamic := [at for at, loop in enumerate(loops) if lengths[loop] is None]:
        inner = [lengths[loop] or 1 for loop in loops[dynamic[-1] + 1 :]]
        is_worth_it = inner and columns * math.prod(inner) >= _PART_ELEMENTS // 8
        return _Split(loops[: dynamic[-1] + 1] if is_worth_it else [])
    if (elements := columns * math.prod(filter(None, lengths.values()))) < _LONG_ELEMENTS:
        return _Split()
    wanted = max(2, _PARTS_PER_GPU_CORE * gpu.cores // workgroups)
    return _divided(lengths, min(wanted, elements // _PART_ELEMENTS), may_pad=False)


def _row(op: Structured, order: list[int], lengths: Lengths) -> int:
    """Counts the elements that lie inside the reduced loops in memory."""
    inside = order[order.index([*lengths][-1]) + 1 :]
    return math.prod(op.holder(loop).static_size(loop) or 1 for loop in inside)


def _divided(lengths: Lengths, wanted: int, may_pad: bool) -> _Split:
    """Makes up to so many parts, from the outermost loop in."""
    split = _Split()
    for loop, size in lengths.items():
        if size is not None and size <= wanted:
            split.whole.append(loop)
            wanted //= size
            continue
        parts = next(each for each in range(wanted, 0, -1) if (size or 1) % each == 0)
        parts = wanted if may_pad and 2 * parts <= wanted else parts
        split.cut = (loop, parts) if parts > 1 else None
        break
    return split


def _memory_order(op: Structured) -> list[int]:
    return max((each.moving for each in op.inputs), key=len)


def _can_pad(op: Structured, combiner: Combiner) -> bool:
    """Tells whether the terms are one input's elements, so that neutral ones can be appended."""
    return len(op.inputs) == 1 and op.source(ops.origin(combiner.term, "arith.extf")) is not None


def _in_parts(op: Structured, combiner: Combiner, split: _Split) -> Operand:
    cut = [_PART] if split.cut else []
    inputs = [_cut(each, *split.cut, combiner.neutral) if split.cut else each for each in op.inputs]
    # The parts follow the kept axes that lie outside them in memory.
    order, added = _memory_order(op), [*split.whole, *cut]
    outside = order[: order.index(split.whole[0] if split.whole or not split.cut else split.cut[0])]
    at = max((at for at, loop in enumerate(op.init.axes, 1) if loop in outside), default=0)
    axes = (*op.init.axes[:at], *added, *op.init.axes[at:], *split.inner)
    holders = {loop: each for each in reversed([op.init, *inputs]) for loop in each.loops}
    sizes = [Index(1) if loop is None else holders[loop].size(loop) for loop in axes]
    blank = tensors.empty(sizes, combiner.term.type)
    start = linalg.fill(Scalar.constant(combiner.neutral, combiner.term.type).value, outs=[blank])
    parts = rebuild(op.op, inputs, Operand(start, axes))
    attributes.put(parts.owner, tags.STORED, "the parts of a reduction are shared among the cores")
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
