"""Stores an f32 weight in 16 bits, if that changes none of its values.

    %w = util.global.load @w : tensor<64x64xf32>

becomes

    %narrow = util.global.load @w.bf16 : tensor<64x64xbf16>
    %w = linalg.generic ins(%narrow) { extf }

`fold-decoding` and `fold-producers` then move the widening into the kernels that read it.
"""

import numpy as np

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops
from tilewright.mlir.structured import converted
from tilewright.weights.constants import Constants
from tilewright.weights.uses import float_weights, hoisted
from tilewright_runtime.dtypes import DTYPES

# A smaller weight would save less than a page. The first elements also tend to rule a type out.
_LEAST_ELEMENTS = 1024


def narrow_weights(unit: Unit, _options: Options) -> None:
    constants, narrowed = Constants(unit), {}
    for name, uses in float_weights(unit.op, constants).items():
        values = constants.values(uses.value)
        if values.dtype != np.float32 or values.size < _LEAST_ELEMENTS:
            continue
        if constants.model_scales(uses.value) is not None:  # it may be stored as bytes
            continue
        for element in ("bf16", "f16"):
            may_fit = _narrowed(element, values.flat[:_LEAST_ELEMENTS]) is not None
            if may_fit and (narrow := _narrowed(element, values)) is not None:
                with ops.before(uses.value.owner.operation):
                    narrowed[name] = constants.load(
                        f"{name}.{element}", narrow, ir.Type.parse(element)
                    )
                break
    for load in ops.walk(unit.op, "util.global.load"):
        if stored := narrowed.get(constants.name(load.result)):
            with ops.before(load):
                ops.replace(load, [converted(hoisted(stored, load), ir.F32Type.get())])
    constants.drop_unused()


def _narrowed(element: str, values: np.ndarray) -> np.ndarray | None:
    """Converts to the narrower type, or returns None if that would change any bit."""
    with np.errstate(all="ignore"):
        narrow = values.astype(DTYPES[element].numpy)
    is_same = np.array_equal(narrow.astype(np.float32).view(np.int32), values.view(np.int32))
    return narrow if is_same else None
