"""Models for the tests of int8, and the operators that PT2E's quantizers leave in a graph."""

from itertools import pairwise

import torch
import torch.ao.quantization.fx._decomposed
from torch import nn

from tilewright import pipeline
from tilewright.analysis.layers import recorded_layers
from tilewright.calibration.calibrator import calibrator_for
from tilewright.core import weight_table
from tilewright.core.options import Options
from tilewright.frontend.sources import import_model

OPERATORS = torch.ops.quantized_decomposed


def dequantized(x, scale=1.0, zero=0):
    limits = torch.iinfo(x.dtype)
    return OPERATORS.dequantize_per_tensor(x, scale, zero, limits.min, limits.max, x.dtype)


def error_of(result, expected):
    return float((result - expected).norm() / expected.norm())


def after_quantize(model, args, calibration=None, **options):
    """Stops after the stage quantize. Returns the layers' records, and the weights by name."""
    options = Options(calibration=calibrator_for(calibration), **options)
    with pipeline.compilation(options):
        unit = import_model(model, args, {}, None)
        pipeline.run_stages(unit, options, "quantize")
        declared = weight_table.declarations(unit.op)
        return recorded_layers(unit.op), {k: unit.weights.values(x) for k, x in declared.items()}


def stored(weights, suffix):
    """The weights whose names end so, in the order of their names."""
    return [torch.tensor(x) for name, x in sorted(weights.items()) if name.endswith(suffix)]


def mlp(*sizes):
    layers = [x for pair in pairwise(sizes) for x in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).eval().requires_grad_(False)


class Residual(nn.Module):
    """A stem and a pooling, a block with a grouped and a depthwise convolution, and a stride."""

    def __init__(self, width=32):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 5, 1, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, groups=2),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1, groups=width),
            nn.ReLU6(),
            nn.Conv2d(width, width, 1),
        )
        self.head = nn.Conv2d(width, 24, 3, 2)
        self.eval().requires_grad_(False)

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.block(x)).relu())


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(self.query(x), self.key(x), self.value(x))


def stock():
    """For the command line."""
    torch.manual_seed(0)
    return mlp(32, 48, 16)
