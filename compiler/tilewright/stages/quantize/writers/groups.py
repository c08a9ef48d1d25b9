"""Assigns weights small integers with a scale for each group along K, and keeps some wider.

    util.global @w : tensor<64x64xf32>

becomes

    util.global @w {tilewright.scheme = {bits = 4, is_sensitive = false, ...}} : tensor<64x64xf32>

The assignment is all that the IR gets in this stage, since the stored form depends on the layout.
`tile-contractions` schedules the weight's contractions for integers, and `pack-weights` stores it.
"""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.mlir import ir, ops
from tilewright.patterns.contraction import as_contraction
from tilewright.schedule.schedules import PANEL
from tilewright.stages.quantize.layers import Layer
from tilewright.stages.quantize.writer import Choice, Writer
from tilewright.weights.integer_formats import IntegerFormat, grouped
from tilewright.weights.quantization import Quantization

# The error of the last contraction reaches the results whole, and later layers damp that of the
# others. In language models the last counts about this many times more than a typical one.
_LAST_CONTRACTION = 4
# A weight is sensitive if its error counts this many times the median.
_SENSITIVE = 2
# Keeping weights in 8 bits may add this share to the bytes: enough for a language model's head.
_WIDER_SHARE = 0.3
# So many of a weight's rows serve to score it, and to measure its error.
_SAMPLED_ROWS, _MEASURED_ROWS = 256, 128


class Groups(Writer):
    def choose(self, layers: Sequence[Layer]) -> Iterator[Choice]:
        assert self.scheme.bits is not None
        int_format, later = IntegerFormat(self.scheme.bits), _contractions_after(self.unit.op)
        shapes, scores, only_readers = {}, {}, {}
        for uses, readers, matrix in self.own_weights(layers):
            if _gains(matrix, int_format):
                distance = min((later[each.op] for each in readers), default=math.inf)
                shapes[uses.value] = matrix.shape
                scores[uses.value] = _peakedness(matrix) * (1 + _LAST_CONTRACTION / (1 + distance))
                # Integers that are fitted to one layer's inputs could harm any other use.
                if len(readers) == 1 and not uses.lookups:
                    only_readers[uses.value] = readers[0]
        for weight, chosen in _choose(shapes, scores, int_format).items():
            fitted = _fitted(only_readers[weight], chosen) if weight in only_readers else {}
            yield Choice(self.constants.declaration(weight), vars(chosen) | fitted)


def _fitted(layer: Layer, chosen: Quantization) -> dict[str, Any]:
    """Encodes a calibrated matmul's weight for the least error in its output, and measures that."""
    is_matmul = not layer.contraction.is_convolution and not layer.groups
    if not is_matmul or not layer.seen or not (moments := layer.seen.moments):
        return {}
    matrix = layer.values(None)[0, :, 0]
    words, scales = chosen.int_format.encode(matrix, moments)
    some = slice(None, None, max(1, len(matrix) // _MEASURED_ROWS))
    rounded = chosen.int_format.decode(words[some], scales[some])[:, : matrix.shape[1]]
    error = moments.relative_error(matrix[some].astype(np.float32), rounded)
    return {"words": words, "scales": scales, "error": error}


def _choose(
    shapes: Mapping[ir.Value, tuple[int, ...]],
    scores: Mapping[ir.Value, float],
    int_format: IntegerFormat,
) -> dict[ir.Value, Quantization]:
    """Gives the sensitive weights 8 bits, the most sensitive first, while the budget lasts."""
    chosen = dict.fromkeys(shapes, Quantization(int_format.bits))
    capacity = _WIDER_SHARE * sum(int_format.bytes_for(*shape) for shape in shapes.values())
    typical = statistics.median(scores.values() or [0])
    for value in sorted(scores, key=scores.__getitem__, reverse=True):
        growth = IntegerFormat(8).bytes_for(*shapes[value]) - int_format.bytes_for(*shapes[value])
        if scores[value] > _SENSITIVE * typical and growth <= capacity:
            chosen[value] = Quantization(8, is_sensitive=int_format.bits == 8)
            capacity -= growth
    return chosen


def _gains(matrix: np.ndarray, int_format: IntegerFormat) -> bool:
    """Tells whether the integers, padded to whole panels and groups, take less than 16 bits."""
    rows, depth = matrix.shape
    return int_format.bytes_for(math.ceil(rows / PANEL) * PANEL, depth) < 2 * matrix.size


def _peakedness(matrix: np.ndarray) -> float:
    """Measures how far each group's peak stands out, to which the squared error is proportional."""
    squares = grouped(matrix[:: max(1, len(matrix) // _SAMPLED_ROWS)]).astype(np.float64) ** 2
    return float(squares.max(0).mean() / (squares.mean() or 1))


def _contractions_after(module: ir.Operation) -> dict[ir.Operation, int]:
    """Counts, for each operation, the most contractions on any path from it to a result."""
    after: dict[ir.Operation, int] = {}
    for op in reversed(ops.statements(module)):
        users = [user for result in op.results for user in ops.users(result)]
        after[op] = max((after.get(x, 0) + bool(as_contraction(x)) for x in users), default=0)
    return after
