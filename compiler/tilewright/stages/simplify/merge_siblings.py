"""Merges contractions that multiply one tensor by several weights, such as Q, K and V.

    %q = linalg.generic ins(%x, %wq) + %bq
    %k = linalg.generic ins(%x, %wk) + %bk

becomes

    %all = linalg.generic ins(%x, %wq.merged) + %wq.shift
    %q = tensor.extract_slice %all[0, 0]
    %k = tensor.extract_slice %all[0, 384]

A contraction stays apart if it would lose an epilogue, or if its slice would have to be copied.
Siblings that meet in one epilogue, such as gate and up, are joined by `form-dispatches`.
"""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from tilewright.analysis.affine_tails import AffineTail, affine_tail, shifted
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.core.weight_table import record_model_scales
from tilewright.mlir import ir, ops, tensors
from tilewright.mlir.structured import Operand, as_elementwise, as_structured, converted
from tilewright.patterns.contraction import Contraction, build_contraction, contractions
from tilewright.patterns.scatters import as_scatter
from tilewright.patterns.views import viewed
from tilewright.weights.constants import Constants


@dataclass(frozen=True)
class _Sibling:
    contraction: Contraction
    tail: AffineTail
    result: ir.Value
    """The tail's value, or its rounding to 16 bits if that is its only user."""

    @property
    def weight_axes(self) -> tuple[int, ...]:
        depth = (loop for loop in self.contraction.lhs.moving if loop in self.contraction.rhs.axes)
        return (*self.tail.features, *depth)

    @property
    def family(self) -> Hashable:
        """A key that is equal for contractions that differ only in their output features."""
        lhs, rhs = self.contraction.lhs, self.contraction.rhs
        lhs_axes = (lhs.axes.index(x) if x in lhs.moving else None for x in self.tail.axes)
        types = tensors.element_type(rhs.value), tensors.element_type(self.result)
        return lhs.value, self.contraction.op.parent, tuple(lhs_axes), types


def merge_siblings(unit: Unit, options: Options) -> None:
    constants, families = Constants(unit), dict[Hashable, list[_Sibling]]()
    for contraction in contractions(unit.op):
        if sibling := _as_sibling(contraction, constants):
            has_scales = constants.model_scales(contraction.rhs.value) is not None
            family = sibling.family, options.excludes(contraction.op), has_scales
            families.setdefault(family, []).append(sibling)
    for siblings in families.values():
        if len(siblings) > 1 and len({each.contraction.op.block for each in siblings}) == 1:
            with ops.before(siblings[0].contraction.op):
                _merge(siblings, constants)
    constants.drop_unused()


def _as_sibling(contraction: Contraction, constants: Constants) -> _Sibling | None:
    if not contraction.is_supported or not constants.is_exclusive(contraction.rhs.value):
        return None
    tail = affine_tail(contraction, contraction.rhs, constants)
    if tail.features != tail.axes[-1:] or not tail.axes or tail.axes[-1] in contraction.lhs.axes:
        return None
    result, users = tail.value, ops.users(tail.value)
    cast = as_elementwise(users[0]) if len(users) == 1 else None
    if cast and cast.only_op("arith.truncf") and cast.inputs[0].axes == cast.init.axes:
        result = cast.op.result
    is_free = (tail.scale == 1).all() and _is_only_read(result, directly=True)
    return _Sibling(contraction, tail, result) if is_free else None


def _is_only_read(value: ir.Value, directly: bool = False) -> bool:
    """Whether every user can read the value as a strided view. With `directly`, an elementwise user
    does not count, since it would have been the contraction's epilogue."""

    def reads(user: ir.Operation) -> bool:
        if viewed(user) is not None:
            return _is_only_read(user.result)
        if user.name == "tensor.insert_slice":
            return user.operands[1] != value
        if scatter := as_scatter(user):
            return scatter.target != value
        op = as_structured(user)
        return op is not None and not (directly and op.is_elementwise)

    return all(map(reads, ops.users(value)))


def _merge(siblings: list[_Sibling], constants: Constants) -> None:
    first = siblings[0]
    name, axes = constants.name(first.contraction.rhs.value), first.tail.axes
    parts = [constants.arranged(each.contraction.rhs, each.weight_axes) for each in siblings]
    element = tensors.element_type(first.contraction.rhs.value)
    weight = constants.load(f"{name}.merged", np.concatenate(parts), element)
    if constants.model_scales(first.contraction.rhs.value) is not None:
        sides = [(each.contraction.rhs, each.weight_axes) for each in siblings]
        scales = [constants.arranged(x, at, constants.model_scales(x.value)) for x, at in sides]
        record_model_scales(constants.declaration(weight), np.concatenate(scales))
    # An earlier merge may have replaced the left-hand side.
    lhs = Operand(first.contraction.op.operands[0], first.contraction.lhs.axes)
    sums = build_contraction(lhs, Operand(weight, first.weight_axes), axes, ir.F32Type.get())
    shift = np.concatenate([each.tail.shift for each in siblings])
    merged = shifted(Operand(sums, axes), shift, first.tail, name, constants)
    if first.result != first.tail.value:
        merged = converted(merged, tensors.element_type(first.result))
    start = 0
    for sibling, part in zip(siblings, parts, strict=True):
        own = tensors.narrow(merged, len(axes) - 1, start, len(part))
        sibling.result.replace_all_uses_with(own)
        start += len(part)
