"""Splits the many keys of a single query into parts, which different workers can take.

    %y = attention(%q, %k, %v : tensor<9x?x64xf32>)

becomes

    %parts, %largest, %totals = attention(%q, %k, %v : tensor<9x?x256x64xf32>)
    %y = the sum of %parts, weighted by %totals * exp(%largest - max(%largest))

A GPU's workgroup takes one head, and a CPU's worker all the heads that share their keys, so the
heads alone would leave cores idle.
"""

from collections.abc import Callable, Hashable

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import arith, attributes, extents, ir, linalg, math, ops, tags, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import ONE
from tilewright.mlir.scalars import Scalar
from tilewright.mlir.starts import resized
from tilewright.mlir.structured import Operand, as_structured, generic, number_of, rebuild
from tilewright.patterns.attention import LOWEST, Attention, attentions

# Starting and merging a part takes as long as reading about ten keys.
_PART_KEYS = 256
# Fewer are not worth the dispatch that merges them.
_LEAST_PARTS = 4
# A denominator that starts this low only spares masked keys a division by zero.
_TINY = 1e-30
_PART = "part"


def split_attention(unit: Unit, _options: Options) -> None:
    for op in attentions(unit.op):
        if _can_split(op):
            with ops.before(op.value_product.op):
                merged = tensors.cast(_merge(*_in_parts(op)), tensors.static_shape(op.result.value))
                op.result.value.replace_all_uses_with(merged)
    ops.erase_unused(unit.op)


def _can_split(op: Attention) -> bool:
    """Matches one query over many keys. Its softmax must give zeros for a fully masked part."""
    keys = op.extent(op.keys)
    if op.extent(op.queries) != ONE or not 0 < (number_of(op.first_total) or 0) < _TINY:
        return False
    if any(ops.walk(each, "linalg.index") for each in op.modifiers):
        return False
    if keys.static is not None:
        return keys.static % _PART_KEYS == 0 and keys.static >= _LEAST_PARTS * _PART_KEYS
    return extents.divisor(keys) % _PART_KEYS == 0


def _in_parts(op: Attention) -> list[Operand]:
    """Builds each part's result, its largest logit, and its softmax's denominator."""
    count = op.extent(op.keys).evaluate(extents.value_of) // _PART_KEYS
    made: dict[ir.Value, ir.Value] = {}

    def split(operand: Operand, key: Hashable) -> Operand:
        if operand.value in made:
            return Operand(made[operand.value], (_PART, *operand.axes))
        if key not in operand.axes:
            return operand
        at, groups = operand.axes.index(key), [[x] for x in tensors.shape(operand.value)]
        groups[at] = [count, Index(_PART_KEYS)]
        axes = (*operand.axes[:at], _PART, *operand.axes[at:])
        return Operand(tensors.split_axes(operand.value, groups), axes)

    for step, key in _with_key_loops(op):
        old = as_structured(step)
        assert old is not None
        sizes = zip(old.init.axes, tensors.shape(old.init.value), strict=True)
        shape = [count, *(Index(_PART_KEYS) if loop == key else size for loop, size in sizes)]
        init = Operand(resized(old.init.value, shape), (_PART, *old.init.axes))
        with step.location:
            made[step.result] = rebuild(step, [split(x, key) for x in old.inputs], init)
    for each in (op.largest, op.total):
        attributes.put(made[each.value].owner, tags.SHOWN, True)
    return [Operand(made[x.value], (_PART, *x.axes)) for x in (op.result, op.largest, op.total)]


def _with_key_loops(op: Attention) -> list[tuple[ir.Operation, Hashable]]:
    """Lists the operations in order, each with its own loop that runs over the keys."""
    (key,) = op.keys
    steps, axes = [], {op.key.value: op.key.axes.index(key)}
    for step in [op.scores.op, *op.modifiers, *op.softmax, op.value_product.op]:
        structured = as_structured(step)
        assert structured is not None
        loop = next(x.axes[axes[x.value]] for x in structured.inputs if x.value in axes)
        if loop in structured.init.axes:
            axes[step.result] = structured.init.axes.index(loop)
        steps.append((step, loop))
    return steps


def _merge(parts: Operand, largest: Operand, totals: Operand) -> ir.Value:
    """Combines the parts. Each reduction has the result's shape, so that all share a kernel."""
    blank = tensors.empty(tensors.shape(parts.value)[1:], f32 := ir.F32Type.get())

    def over_parts(inputs: list[Operand], start: float, add: Callable[..., Scalar]) -> Operand:
        init = Operand(linalg.fill(Scalar.constant(start, f32).value, outs=[blank]), parts.axes[1:])
        return Operand(generic(inputs, init, lambda *x: add(*map(Scalar, x)).value), init.axes)

    def share(own: Scalar, total: Scalar, top: Scalar) -> Scalar:
        return (own - top).call(math.exp) * total

    top = over_parts([largest], LOWEST, lambda x, so_far: so_far.call(arith.maximumf, x))
    shares = [largest, totals, top]
    total = over_parts(shares, 0, lambda *x: x[-1] + share(*x[:-1]))
    weighted = over_parts([parts, *shares], 0, lambda part, *x: x[-1] + share(*x[:-1]) * part)
    return generic([weighted, total], Operand(blank, total.axes), lambda x, y, _: arith.divf(x, y))
