"""Shares out a long reduction among a GPU's workgroups, if it has too few results to fill them.

    %y = linalg.generic ins(%x : tensor<1048576xf32>) outs(%start : tensor<f32>) { maximumf }

becomes

    %parts = linalg.generic ins(%x' : tensor<128x8192xf32>) outs(%lowest : tensor<128xf32>)
    %y = linalg.generic ins(%parts : tensor<128xf32>) outs(%start : tensor<f32>) { maximumf }

No atomics are needed, so every run gives the same bits.
"""

import math

from tilewright.analysis.affinities import Affinities
from tilewright.analysis.fusions import Combiner, combiner_of
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ir, linalg, ops, tensors
from tilewright.mlir.attention import attentions
from tilewright.mlir.contraction import contractions
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import Scalar
from tilewright.mlir.starts import resized
from tilewright.mlir.structured import (
    Operand,
    Structured,
    as_elementwise,
    as_structured,
    generic,
    rebuild,
)
from tilewright.targets import Gpu

# One workgroup reads so many elements in the time that two further launches take.
_LONG_ELEMENTS = 1 << 16
# Each thread of a part's workgroup then loads eight quads.
_PART_ELEMENTS = 1 << 13
# More parts than this for each core would only lengthen the second reduction.
_PARTS_PER_CORE = 8
# Where the innermost axis is kept, a workgroup takes so many of its elements.
_COLUMNS = 32
_PART = -1
"""The loop over the parts of a loop that is cut."""


def split_reductions(unit: Unit, _options: Options) -> None:
    affinities = Affinities(unit.op)
    if not affinities.targets.gpu:
        return
    others = {each.op for each in contractions(unit.op)}
    others.update(op for each in attentions(unit.op) for op in each.softmax)
    for op in ops.walk(unit.op, "linalg.generic", "linalg.reduce"):
        reduction, gpu = as_structured(op), affinities.processor(op)
        if op in others or not isinstance(gpu, Gpu) or not reduction or not reduction.reduced:
            continue
        if (combiner := combiner_of(reduction)) and not ops.walk(op, "linalg.index"):
            kept, cut = _choose_parts(reduction, gpu)
            if kept or cut:
                with ops.before(op):
                    merged = _merge(_in_parts(reduction, combiner, kept, cut), reduction, combiner)
                    op.result.replace_all_uses_with(merged)
    ops.erase_unused(unit.op)


def _choose_parts(op: Structured, gpu: Gpu) -> tuple[list[int], tuple[int, int] | None]:
    """Returns the outer loops that become parts whole, and the next loop with its count of parts.

    A dynamic loop cannot be cut. It is taken to be long, and becomes parts if its rows are too.
    """
    order = max((each.moving for each in op.inputs), key=len)
    sizes = {loop: op.holder(loop).static_size(loop) for loop in op.reduced}
    loops, shape = [x for x in order if x in sizes], tensors.static_shape(op.init.value)
    if not loops or not all(shape) or 0 in sizes.values():
        return [], None
    results = math.prod(filter(None, shape))
    columns = 1 if order[-1] in sizes else min(_COLUMNS, results)
    workgroups, elements = (
        math.ceil(results / columns),
        columns * math.prod(filter(None, sizes.values())),
    )
    if workgroups >= gpu.cores:
        return [], None
    if dynamic := [at for at, loop in enumerate(loops) if sizes[loop] is None]:
        inner = [sizes[loop] or 1 for loop in loops[dynamic[-1] + 1 :]]
        is_worth_it = columns * math.prod(inner) >= _PART_ELEMENTS // 8
        return loops[: dynamic[-1] + 1] if is_worth_it and inner else [], None
    if elements < _LONG_ELEMENTS:
        return [], None
    wanted = min(elements // _PART_ELEMENTS, _PARTS_PER_CORE * gpu.cores // workgroups)
    kept: list[int] = []
    for loop in loops:
        if (size := sizes[loop] or 1) > wanted:
            parts = next(each for each in range(wanted, 0, -1) if size % each == 0)
            return kept, (loop, parts) if parts > 1 else None
        kept.append(loop)
        wanted //= size
    return kept, None


def _in_parts(
    op: Structured, combiner: Combiner, kept: list[int], cut: tuple[int, int] | None
) -> Operand:
    inputs = [_cut(each, *cut) if cut else each for each in op.inputs]
    sizes = [*(op.holder(loop).size(loop) for loop in kept), *([Index(cut[1])] if cut else [])]
    axes = (*kept, *([_PART] if cut else []), *op.init.axes)
    blank = tensors.empty([*sizes, *tensors.shape(op.init.value)], combiner.term.type)
    start = linalg.fill(Scalar.constant(combiner.neutral, combiner.term.type).value, outs=[blank])
    return Operand(rebuild(op.op, inputs, Operand(start, axes)), axes)


def _cut(operand: Operand, loop: int, parts: int) -> Operand:
    """Splits an axis in two. Elementwise work with no other user is split too, to stay fused."""
    if loop not in operand.axes:
        return operand
    at, groups = operand.axes.index(loop), [[x] for x in tensors.shape(operand.value)]
    groups[at] = [Index(parts), operand.size(loop) // parts]
    axes = (*operand.axes[:at], _PART, *operand.axes[at:])
    op = as_elementwise(ops.producer(operand.value))
    if op is None or len(ops.users(operand.value)) > 1 or ops.walk(op.op, "linalg.index"):
        return Operand(tensors.split_axes(operand.value, groups), axes)
    inputs = [
        _cut(Operand(each.value, op.input_axes(position, operand.axes)), loop, parts)
        for position, each in enumerate(op.inputs)
    ]
    blank = resized(op.init.value, [size for group in groups for size in group])
    return Operand(rebuild(op.op, inputs, Operand(blank, axes)), axes)


def _merge(parts: Operand, op: Structured, combiner: Combiner) -> ir.Value:
    def combine(part: ir.Value, total: ir.Value) -> ir.Value:
        return ir.Operation.create(combiner.op.name, [total.type], [total, part]).result

    return generic([parts], op.init, combine)
