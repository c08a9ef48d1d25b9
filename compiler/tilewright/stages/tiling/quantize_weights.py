"""Under `weights="int8"` or `"int4"`, marks the weights to quantize, and those to keep wider.

    util.global @w : tensor<64x64xf32>

becomes

    util.global @w {tilewright.quantized = {bits = 4, is_sensitive = false}} : tensor<64x64xf32>

`tile-contractions` then schedules their contractions for integers, and `pack-weights` quantizes
them.
"""

import math
import statistics
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ir, ops, tags
from tilewright.patterns.contraction import as_contraction
from tilewright.schedule.schedules import PANEL
from tilewright.stages.tiling.candidates import candidates
from tilewright.stages.tiling.layers import Layer
from tilewright.weights.constants import Constants
from tilewright.weights.integer_formats import IntegerFormat, grouped
from tilewright.weights.quantization import Quantization
from tilewright.weights.uses import Uses

_BITS = {"int8": 8, "int4": 4}
# The error of the last contraction reaches the results whole, and later layers damp that of the
# others. In language models the last counts about this many times more than a typical one.
_LAST_CONTRACTION = 4
# A weight is sensitive if its error counts this many times the median.
_SENSITIVE = 2
# Keeping weights in 8 bits may add this share to the bytes: enough for a language model's head.
_WIDER_SHARE = 0.3
_SAMPLED_ROWS = 256


def quantize_weights(unit: Unit, options: Options) -> None:
    if options.weights not in _BITS:
        return
    constants, int_format = Constants(unit), IntegerFormat(_BITS[options.weights])
    later = _contractions_after(unit.op)
    shapes, scores, observed = {}, {}, {}
    for each in candidates(unit.op, constants, options):
        uses, matrix = each.uses, each.matrix
        if _gains(matrix, int_format):
            distance = min((later[op] for op, _ in uses.contractions), default=math.inf)
            shapes[uses.value], observed[uses.value] = matrix.shape, _observation(uses)
            scores[uses.value] = _peakedness(matrix) * (1 + _LAST_CONTRACTION / (1 + distance))
    for value, chosen in _choose(shapes, scores, int_format).items():
        replace(chosen, observed=observed[value]).record(value, constants)


def _observation(uses: Uses) -> int | None:
    """For a weight that only one matmul reads. Rounding it to suit that could harm other uses."""
    if len(uses.contractions) != 1 or uses.lookups:
        return None
    ((op, position),) = uses.contractions
    contraction = as_contraction(op)
    assert contraction is not None
    is_matmul = not contraction.is_convolution and not Layer(contraction, position).groups
    return attributes.get(op, tags.OBSERVED) if is_matmul else None


def _choose(
    shapes: Mapping[ir.Value, tuple[int, ...]],
    scores: Mapping[ir.Value, float],
    int_format: IntegerFormat,
) -> dict[ir.Value, Quantization]:
    chosen = dict.fromkeys(shapes, Quantization(int_format.bits))
    capacity = _WIDER_SHARE * sum(int_format.bytes_for(*shape) for shape in shapes.values())
    typical = statistics.median(scores.values() or [0])
    for value in sorted(scores, key=scores.__getitem__, reverse=True):
        growth = IntegerFormat(8).bytes_for(*shapes[value]) - int_format.bytes_for(*shapes[value])
        if scores[value] > _SENSITIVE * typical and growth <= capacity:
            chosen[value], capacity = (
                Quantization(8, is_sensitive=int_format.bits == 8),
                capacity - growth,
            )
    return chosen


def _gains(matrix: np.ndarray, int_format: IntegerFormat) -> bool:
    """Whether quantizing it saves bytes, once its rows are padded to whole groups."""
    rows, depth = matrix.shape
    return int_format.bytes_for(math.ceil(rows / PANEL) * PANEL, depth) < 2 * matrix.size


def _peakedness(matrix: np.ndarray) -> float:
    """The squared error, relative to the weights, is proportional to this."""
    squares = grouped(matrix[:: max(1, len(matrix) // _SAMPLED_ROWS)]).astype(np.float64) ** 2
    return float(squares.max(0).mean() / (squares.mean() or 1))


def _contractions_after(module: ir.Operation) -> dict[ir.Operation, int]:
    """For each operation, the most contractions that lie on a path from it to a result."""
    after: dict[ir.Operation, int] = {}
    for op in reversed(ops.statements(module)):
        users = [user for result in op.results for user in ops.users(result)]
        after[op] = max((after.get(x, 0) + bool(as_contraction(x)) for x in users), default=0)
    return after
