"""Folds batch norm, and any scaling of a contraction's features, into its weight and one bias.

    %acc = linalg.generic ins(%x, %w)
    %y = (%acc - %mean) * %gain + %bias

becomes

    %acc = linalg.generic ins(%x, %w.scaled)
    %y = %acc + %w.shift

A weight that has other users, is not f32, or has a quantized model's scales, stays as it is.
"""

import numpy as np

from tilewright.analysis.affine_tails import affine_tail, shifted
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops, tensors
from tilewright.mlir.structured import Operand
from tilewright.patterns.contraction import Contraction, build_contraction, contractions
from tilewright.weights.constants import Constants

# A larger scale could make terms overflow whose sum would not.
_SAFE_SCALE = 2.0**40


def fold_scales(unit: Unit, _options: Options) -> None:
    constants = Constants(unit)
    for contraction in contractions(unit.op):
        if contraction.is_supported:
            for weight in (contraction.rhs, contraction.lhs):
                is_f32 = isinstance(tensors.element_type(weight.value), ir.F32Type)
                is_own = is_f32 and constants.is_exclusive(weight.value)
                if is_own and constants.model_scales(weight.value) is None:
                    _fold(contraction, weight, constants)
                    break
    constants.drop_unused()


def _fold(contraction: Contraction, weight: Operand, constants: Constants) -> None:
    tail, f32 = affine_tail(contraction, weight, constants), ir.F32Type.get()
    if (tail.scale == 1).all() or np.abs(tail.scale).max() > _SAFE_SCALE:
        return
    axes = (*tail.features, *(loop for loop in weight.moving if loop not in tail.features))
    factor = tail.scale.reshape(tail.scale.shape + (1,) * (len(axes) - tail.scale.ndim))
    values = constants.arranged(weight, axes) * factor.astype(np.float32)
    values = values.transpose([axes.index(loop) for loop in weight.moving])
    name = constants.name(weight.value)
    with ops.before(tail.value.owner.operation):
        scaled = Operand(constants.load(f"{name}.scaled", values, f32), tuple(weight.moving))
        lhs, rhs = (
            scaled if each is weight else each for each in (contraction.lhs, contraction.rhs)
        )
        with contraction.op.location:
            sums = Operand(build_contraction(lhs, rhs, tail.axes, f32), tail.axes)
        tail.value.replace_all_uses_with(shifted(sums, tail.shift, tail, name, constants))
