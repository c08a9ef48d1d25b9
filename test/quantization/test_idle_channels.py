"""Calibration on inputs some of whose features never vary."""

import pytest
import torch
from torch import nn

import tilewright as tw
from quantized_models import error_of


def calibrated(width, draw, count):
    torch.manual_seed(0)
    model, examples = nn.Linear(width, width), [(draw(),) for _ in range(count)]
    program = tw.compile(model, examples[0], precision="int8", calibration=examples)
    (layer,) = program.manifest.layers
    assert layer.type.startswith("int8")
    return model.requires_grad_(False), program


@pytest.mark.parametrize("idle", [8, 64])
def test_a_channel_that_was_idle_has_the_range_of_the_others(idle):
    def draw():
        return torch.cat([torch.rand(32, 64 - idle), torch.zeros(32, idle)], 1)

    model, program = calibrated(64, draw, 24)
    for x in (draw(), torch.rand(32, 64)):
        assert error_of(program(x), model(x)) < 0.02


def test_large_features_that_are_constant_or_nearly_so():
    def draw():
        constant = torch.tensor([2024.1, 1013.3]).expand(256, 2)
        return torch.cat([torch.randn(256, 28), constant, constant + torch.randn(256, 2) / 100], 1)

    model, program = calibrated(32, draw, 8)
    x = draw()
    result, expected = program(x), model(x)
    assert error_of(result - expected.mean(0), expected - expected.mean(0)) < 0.03
