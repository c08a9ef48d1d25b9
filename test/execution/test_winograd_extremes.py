"""Winograd's form gives the direct convolution's answer for inputs that its transforms spoil."""

import math

import pytest
import torch
from torch import nn

import tilewright as tw
from support import (
    DYNAMIC,
    dispatches,
    fenced,
    kinds,
    reference_bodies,
    stored_weights,
)
from tilewright.stages.tiling import transform_convolutions
from together import compiled, example

pytestmark = pytest.mark.slow


def convolution(channels, features, kind=nn.Conv2d, groups=1):
    """Returns a layer with many taps that are zero or tiny. An infinite input tells those apart."""
    torch.manual_seed(0)
    layer = kind(channels, features, 3, padding=1, groups=groups).requires_grad_(False)
    factors = torch.tensor([0, 1e-9, 1, 1, 1, 1])
    layer.weight *= factors[torch.randint(len(factors), layer.weight.shape)]
    return layer


def assert_like_direct(program, layer, shape):
    for extreme in (math.nan, math.inf, -math.inf, 3e38):
        x = torch.randn(shape)
        x[0, 3, ..., 0, 0] = x[-1, 5, ..., 4, 3] = x[-1, -1, ..., -1, -1] = extreme
        x[0, 7, ..., 1, 1] = -extreme
        expected = layer(x)
        assert expected.isfinite().any()
        assert bool(expected.isfinite().all()) == math.isfinite(extreme)
        scale = expected.nan_to_num(0, 0, 0).abs().max().item()
        result = program(fenced(x))
        torch.testing.assert_close(result, expected, rtol=0, atol=2e-5 * scale, equal_nan=True)


@pytest.mark.parametrize(
    ("tile", "shape", "dynamic"), [(4, (2, 32, 13, 10), (0, 2, 3)), (2, (1, 256, 7, 6), ())]
)
def test_a_tile_that_is_not_finite_is_convolved_directly(tile, shape, dynamic, monkeypatch):
    monkeypatch.setattr(transform_convolutions, "_best_tile", lambda *_: tile)
    layer, shapes = convolution(shape[1], 48), (dict.fromkeys(dynamic, DYNAMIC),)
    program = tw.compile(layer, (torch.randn(shape),), dynamic_shapes=shapes)
    transform = [each for each in dispatches(program) if "winograd" in each.name][-1]
    assert f"F({tile}x{tile}, 3x3)" in transform.schedule[0]
    assert_like_direct(program, layer, shape)
    sizes = sorted(each.bytes // 4 for each in stored_weights(program))
    assert sizes == [48, (tile + 2) ** 2 * 48 * shape[1]]


def large_convolution(shape, kind, groups):
    layer = convolution(shape[1], 48 * groups, kind, groups)
    if groups > 1:  # which needs the channels innermost, as an earlier layer leaves them
        layer = nn.Sequential(nn.Conv2d(shape[1], shape[1], 1), layer).requires_grad_(False)
    return example(layer, shape)


@pytest.mark.parametrize(
    ("shape", "kind", "groups", "kernels"),
    [
        ((1, 32, 61, 70), nn.Conv2d, 1, 1),
        ((2, 96, 45, 42), nn.Conv2d, 3, 1),
        ((1, 96, 28, 25), nn.Conv2d, 3, 2),
        ((1, 16, 9, 22, 27), nn.Conv3d, 1, 1),
    ],
)
@compiled(large_convolution)
def test_large_images_groups_and_volumes(shape, kind, groups, kernels, case):
    """On a large image, one kernel takes a block of tiles through all three steps."""
    assert sum("winograd" in each for each in kinds(case.program)) == kernels
    case.check_module(tolerance=2e-5)
    assert_like_direct(case.program, case.entry.model, shape)


@compiled(lambda: example(convolution(32, 32), (1, 32, 16, 16)))
def test_the_reference_body_convolves_directly_too(case):
    layer, shape = case.entry.model, (1, 32, 16, 16)
    assert "winograd_output" in kinds(case.program)
    with reference_bodies():
        program = tw.compile(layer, (torch.randn(shape),))
    assert_like_direct(program, layer, shape)
