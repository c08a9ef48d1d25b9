"""The weights that `weights=` may quantize: those that only contractions and lookups read."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilewright.core.options import Options
from tilewright.mlir import ir, tags, tensors
from tilewright.mlir.structured import Operand
from tilewright.patterns.contraction import as_contraction
from tilewright.schedule.roles import extent
from tilewright.weights.constants import Constants
from tilewright.weights.uses import Uses, float_weights


@dataclass(frozen=True)
class Candidate:
    uses: Uses
    matrix: np.ndarray
    """Its values, with a row for each feature of its first use."""


def candidates(module: ir.Operation, constants: Constants, options: Options) -> Iterator[Candidate]:
    for uses in float_weights(module, constants).values():
        if any(map(options.excludes, [*uses.lookups, *(op for op, _ in uses.contractions)])):
            continue
        is_short = tensors.is_float8(tensors.element_type(uses.value))
        if is_short or uses.has_others or not all(_is_tiled(*each) for each in uses.contractions):
            continue
        if uses.contractions:
            weight, depth = summed_operand(*uses.contractions[0])
            features = (loop for loop in weight.moving if loop not in depth)
            values, columns = constants.arranged(weight, (*features, *depth)), extent(weight, depth)
        elif uses.lookups and uses.value.type.rank > 1:
            values, columns = constants.values(uses.value), uses.value.type.shape[-1]
        else:
            continue
        if np.isfinite(values).all():
            yield Candidate(uses, values.reshape(-1, columns or 1))


def summed_operand(contraction: ir.Operation, position: int) -> tuple[Operand, list[int]]:
    """The operand, and its loops that are summed over, in the order of the other's."""
    op = as_contraction(contraction)
    assert op is not None
    own, other = (op.lhs, op.rhs) if position == 0 else (op.rhs, op.lhs)
    return own, [loop for loop in other.moving if loop not in op.init.axes]


def _is_tiled(contraction: ir.Operation, position: int) -> bool:
    """Whether the contraction kernel will read that operand as its weights."""
    op = as_contraction(contraction)
    if op is None or op.is_depthwise or tags.ATTENTION in contraction.attributes:
        return False
    return position == 1 or not op.is_convolution
