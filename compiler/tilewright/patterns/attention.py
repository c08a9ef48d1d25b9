"""Recognizing attention: a contraction, elementwise work, a softmax, and a second contraction.

`scaled_dot_product_attention` and attention that is written out by hand both come to this.
"""

import math
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from tilewright.mlir import ir, ops, tags, tensors
from tilewright.mlir.extents import ZERO, Extent, of_axis, product
from tilewright.mlir.structured import (
    Operand,
    Structured,
    as_elementwise,
    as_structured,
    number_of,
    splat_of,
)
from tilewright.patterns.contraction import Contraction, as_contraction, contractions
from tilewright.patterns.vectorizable import vectorizable
from tilewright.patterns.views import before_reshapes, reads_windows, view_of

LOWEST = float(np.finfo(np.float32).min)
"""The initial value of a softmax's maximum. With minus infinity, a fully masked row gives NaN."""
# The most elementwise operations between the scores and the softmax. A scale, a bias, a soft cap
# and two masks, with conversions between them, take fewer.
_MAX_MODIFIERS = 16
# The most heads that a kernel runs together. Their queries and accumulators must fit the scratch.
_MAX_SHARING = 16

Labels = tuple[Hashable, ...]


HIDING = -1e38
"""A logit this low counts as masked. Masks often use f32's lowest number, not minus infinity."""


class Hidden(Enum):
    """The elements of a mask that hide their keys."""

    WHERE_TRUE = auto()
    WHERE_FALSE = auto()
    WHERE_LOW = auto()
    """The mask is added to the logits, and hides a key where it is `HIDING` or less."""


@dataclass(frozen=True)
class Mask:
    operand: Operand
    hides: Hidden
    may_be_finite: bool
    """Whether a masked logit may be finite. A fully masked row then has uniform weights."""
    is_added: bool
    """Whether the mask is added to the logit, so that a NaN there survives, or replaces it."""


@dataclass(frozen=True)
class Attention:
    """A matched attention. Its operands' axes are labelled by the loops of `value_product`, the
    product of the softmax with V."""

    scores: Contraction
    modifiers: list[ir.Operation]
    """The elementwise operations from the scores to the logits."""
    softmax: list[ir.Operation]
    value_product: Contraction
    query: Operand
    key: Operand
    value: Operand
    logits: Operand
    masks: list[Mask]
    unmasked: Operand
    """The logits before the masks."""
    biases: list[Operand]
    """The other floats that the modifiers read for each key, including any added mask."""
    largest: Operand
    total: Operand
    """The softmax's sum. `largest` is its maximum."""
    first_total: ir.Value
    """The scalar at which the softmax's sum starts."""
    keys: Labels

    @property
    def result(self) -> Operand:
        return Operand(self.value_product.op.result, self.value_product.init.axes)

    @property
    def shown(self) -> list[Operand]:
        return [x for x in (self.largest, self.total) if tags.SHOWN in x.value.owner.attributes]

    @property
    def features(self) -> Labels:
        return tuple(x for x in self.result.moving if x not in self.logits.axes)

    @property
    def queries(self) -> Labels:
        return tuple(x for x in self.result.moving if x not in (*self.key.axes, *self.value.axes))

    @property
    def batch(self) -> Labels:
        return tuple(x for x in self.result.moving if x not in (*self.queries, *self.features))

    @property
    def depth(self) -> Labels:
        return tuple(x for x in self.query.moving if x not in self.logits.axes)

    @property
    def sizes(self) -> dict[Hashable, Extent]:
        operands = self.query, self.value, self.logits, self.result
        return {x: of_axis(each.value, each.axes.index(x)) for each in operands for x in each.loops}

    @property
    def sharing(self) -> int:
        """The number of neighbouring heads that read the same keys and values, as in GQA."""

        def repeats(operand: Operand) -> int:
            if not self.batch or self.batch[-1] not in operand.axes:
                return 1
            heads = view_of(operand.value).address.axes[operand.axes.index(self.batch[-1])]
            size, stride = heads.axes[-1]
            return (size.static or 1) if stride == ZERO else 1

        common = math.gcd(repeats(self.key), repeats(self.value))
        return max(count for count in range(1, _MAX_SHARING + 1) if common % count == 0)

    @property
    def scale(self) -> float | None:
        """The constant by which the scores are scaled, if all other modifiers are boolean masks."""
        if not self.modifiers or self.unmasked.value != self.modifiers[0].result:
            return None
        if any(each.hides is Hidden.WHERE_LOW for each in self.masks):
            return None
        scaled = self.modifiers[0].result
        factors = _arguments(Operand(scaled, tuple(range(scaled.type.rank))), "arith.mulf")
        numbers = (number_of(splat_of(x.value)) if isinstance(x, Operand) else x for x in factors)
        return next(filter(None, numbers), None)

    def extent(self, labels: Labels) -> Extent:
        return product(map(self.sizes.__getitem__, labels))


def as_attention(value_product: Contraction) -> Attention | None:
    """Matches the attention that ends in this product with V."""
    lhs, rhs = _unrounded(value_product.lhs), _unrounded(value_product.rhs)
    for weights, value in ((lhs, rhs), (rhs, lhs)):
        keys = tuple(loop for loop in weights.moving if loop not in value_product.init.axes)
        found = _softmax(weights, keys[0]) if len(keys) == 1 else None
        path = found and _path_to_scores(found[0], _MAX_MODIFIERS)
        if not found or not path:
            continue
        (logits, softmax, reductions), (*modifiers, sums) = found, path
        scores = as_contraction(ops.producer(sums.value))
        assert scores is not None
        if _is_convolution(scores):
            continue
        labels = dict(zip(scores.init.axes, sums.axes, strict=True)) | {None: None}
        query, key = sorted(
            (
                Operand(each.value, tuple(labels.get(x, ("depth", x)) for x in each.axes))
                for each in map(_unrounded, (scores.lhs, scores.rhs))
            ),
            key=lambda each: keys[0] in each.axes,
        )
        steps = [each.value.owner.operation for each in reversed(modifiers)]
        members = [scores.op, *steps, *softmax, value_product.op]
        inner = (op for op in members[:-1] if tags.SHOWN not in op.attributes)
        users = (user for op in inner for user in ops.users(op.result))
        is_closed = all(user in members or tags.ROUNDS in user.attributes for user in users)
        is_local = all(op.block == value_product.op.block for op in members)
        is_apart = all(value.value != op.result for op in members)
        if is_closed and is_local and is_apart and _is_in_step(path) and keys[0] not in query.axes:
            operands = query, key, value, logits, *_masks(path), _biases(path, keys[0])
            return Attention(scores, steps, softmax, value_product, *operands, *reductions, keys)
    return None


def attentions(root: ir.Operation) -> Iterator[Attention]:
    return filter(None, (as_attention(each) for each in contractions(root) if each.is_supported))


def _is_convolution(op: Contraction) -> bool:
    """Whether it applies constant filters to windows, which rules out attention's scores."""
    filters = before_reshapes(op.rhs.value)[-1]
    return reads_windows(op.lhs.value) and ops.producer(filters, "util.global.load") is not None


def _unrounded(operand: Operand) -> Operand:
    op = ops.producer(operand.value)
    return Operand(op.operands[0], operand.axes) if op and tags.ROUNDS in op.attributes else operand


def _inputs(op: Structured, result: Operand) -> list[Operand]:
    return [Operand(x.value, op.input_axes(at, result.axes)) for at, x in enumerate(op.inputs)]


def _arguments(result: Operand, name: str) -> list[Operand | float | None]:
    """Matches an elementwise operation whose body is just the named scalar operation.

    Returns its operands as tensors or as constant numbers, or an empty list if it does not match.
    """
    op = as_elementwise(ops.producer(result.value))
    step = op.only_op(name) if op else None
    if op is None or step is None:
        return []
    inputs = dict(zip(op.body.arguments, _inputs(op, result), strict=False))
    return [inputs[each] if each in inputs else number_of(each) for each in step.operands]


def _tensors(result: Operand, name: str) -> list[Operand]:
    """Matches as `_arguments` does, but only an operation whose operands are all tensors."""
    arguments = _arguments(result, name)
    found = [each for each in arguments if isinstance(each, Operand)]
    return found if len(found) == len(arguments) else []


def _is_same(a: object, b: Operand) -> bool:
    return isinstance(a, Operand) and a.value == b.value and a.moving == b.moving


def _start(total: Operand, terms: Operand, key: Hashable, name: str) -> ir.Value | None:
    """Matches a reduction of `terms` along the keys by the named scalar operation.

    Returns the scalar from which `total` starts, or None if it does not match.
    """
    op = as_structured(ops.producer(total.value))
    if op is None or len(op.inputs) != 1:
        return None
    step, labels = op.only_op(name), dict(zip(op.init.axes, total.axes, strict=True))
    read = Operand(op.inputs[0].value, tuple(labels.get(x, key) for x in op.inputs[0].axes))
    is_plain = step is not None and set(step.operands) == set(op.body.arguments)
    matches = is_plain and _is_same(read, terms) and key not in total.axes
    return splat_of(op.init.value) if matches else None


def _softmax(
    weights: Operand, key: Hashable
) -> tuple[Operand, list[ir.Operation], tuple[Operand, Operand, ir.Value]] | None:
    """Matches a softmax along `key`. Returns its logits, its operations in program order, and its
    maximum, its sum and that sum's initial value."""
    made = [weights, *_tensors(weights, "arith.truncf")]
    quotient = _tensors(made[-1], "arith.divf")
    exponent = quotient and _tensors(quotient[0], "math.exp")
    difference = exponent and _tensors(exponent[0], "arith.subf")
    if not difference:
        return None
    (powers, total), (shifted,), (logits, largest) = quotient, exponent, difference
    if set(logits.moving) != set(weights.moving) or str(logits.value.type.element_type) != "f32":
        return None
    first_total = _start(total, powers, key, "arith.addf")
    floor = number_of(_start(largest, logits, key, "arith.maximumf"))
    if first_total is None or floor is None or floor > LOWEST:
        return None
    made += [total, powers, shifted, largest]
    operations = [each.value.owner.operation for each in reversed(made)]
    return logits, operations, (largest, total, first_total)


def _path_to_scores(value: Operand, steps: int) -> list[Operand]:
    """Lists the tensors from `value` back through elementwise operations to a contraction's result,
    or none. Of several paths it takes the longest, which may include the others."""
    producer = ops.producer(value.value)
    if scores := as_contraction(producer):
        return [value] if scores.is_supported else []
    op = vectorizable(producer)
    paths = [
        _path_to_scores(source, steps - 1)
        for source in (_inputs(op, value) if op and op.is_elementwise and steps else [])
        if set(source.moving) == set(value.moving) and len(ops.users(source.value)) <= 2
    ]
    paths = [each for each in paths if each]
    to_first = [each for each in paths if each[-1].value == paths[0][-1].value]
    return [value, *max(to_first, key=len)] if paths else []


def _read_along(path: list[Operand]) -> list[Operand]:
    """Lists the inputs of the operations that lead from the scores to the logits."""
    steps = ((as_structured(ops.producer(each.value)), each) for each in path[:-1])
    return [x for op, result in steps if op for x in _inputs(op, result)]


def _is_in_step(path: list[Operand]) -> bool:
    """Whether each logit depends only on the score at its own indices."""
    own = {each.value: each for each in path}
    return all(_is_same(x, own[x.value]) for x in _read_along(path) if x.value in own)


def _biases(path: list[Operand], key: Hashable) -> list[Operand]:
    own = {each.value for each in path}
    others = [x for x in _read_along(path) if x.value not in own and key in x.moving]
    return [x for x in others if isinstance(tensors.element_type(x.value), ir.FloatType)]


def _masks(path: list[Operand]) -> tuple[list[Mask], Operand]:
    """Returns the masks that are applied last before the softmax, and the logits before them."""
    masks, logits, own = list[Mask](), path[0], {each.value: each for each in path}
    while logits is not path[-1] and (found := _last_mask(logits, own.keys())):
        mask, masked = found
        if mask.operand.value in own:  # it depends on the scores, so no key can be skipped
            break
        masks, logits = [*masks, mask], own[masked.value]
    return masks, logits


def _last_mask(result: Operand, path: Collection[ir.Value]) -> tuple[Mask, Operand] | None:
    """Returns the mask that the step to `result` applies, if any, and the logits before it."""
    match _arguments(result, "arith.select") or _arguments(result, "arith.addf"):
        case [Operand() as mask, float(low), Operand() as b] if low <= HIDING and b.value in path:
            return Mask(mask, Hidden.WHERE_TRUE, low > -np.inf, False), b
        case [Operand() as mask, Operand() as a, float(low)] if low <= HIDING and a.value in path:
            return Mask(mask, Hidden.WHERE_FALSE, low > -np.inf, False), a
        case [Operand() as mask, Operand() as a, Operand() as b] if a.value in path:
            match _arguments(b, "arith.addf"):
                case [lowered, float(low)] if low == -np.inf and _is_same(lowered, a):
                    return Mask(mask, Hidden.WHERE_FALSE, False, True), a
        case [Operand() as a, Operand() as b]:
            mask, logits = (b, a) if a.value in path else (a, b)
            return Mask(mask, Hidden.WHERE_LOW, True, True), logits
    return None
