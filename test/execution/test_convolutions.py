"""Convolution and pooling, on kernels of our own."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw
from emulation import emulated
from support import (
    DYNAMIC,
    assert_like_eager,
    assert_like_module,
    dispatches,
    fenced,
    generators,
    kinds,
)
from tilewright.targets.table import AVX2, AVX512, NEON
from together import compiled, example

IMAGE = (dict.fromkeys((0, 2, 3), DYNAMIC),)


def batch_norm(channels):
    norm = nn.BatchNorm2d(channels).eval()
    for values in (norm.running_mean, norm.weight.data, norm.bias.data):
        values.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm


def random_layer(choose, rank, channels, is_dynamic):
    """Returns a layer and the number of its output channels."""

    def each(*values):
        return tuple(choose(values) for _ in range(rank))

    kind = choose(["dense", "dense", "grouped", "depthwise", "max", "average"])
    if kind in ("max", "average"):
        pool = getattr(nn, f"{'Max' if kind == 'max' else 'Avg'}Pool{rank}d")
        return pool(
            each(2, 3), each(1, 2), each(0, 1), ceil_mode=choose([False, not is_dynamic])
        ), channels
    groups = {"dense": 1, "depthwise": channels}.get(kind, 2 - channels % 2)
    features = groups * (choose([1, 1, 2]) if kind == "depthwise" else choose([1, 5, 16, 35, 64]))
    settings = each(1, 2, 3, 3), each(1, 1, 2), each(0, 1, 2), each(1, 1, 2), groups
    layer = getattr(nn, f"Conv{rank}d")(channels, features, *settings, choose([False, True]))
    return nn.Sequential(layer, choose([nn.Identity, nn.ReLU, nn.SiLU])()), features


@pytest.mark.slow
def test_random_networks(seed):
    choose = random.Random(seed).choice
    rank, first = choose([1, 2, 2]), choose([1, 3, 16, 20])
    # Export fixes the length in 1-D pooling, and its parity with ceil_mode.
    layers, channels, is_dynamic = [], first, choose([False, rank == 2])
    for _ in range(3):
        layer, channels = random_layer(choose, rank, channels, is_dynamic)
        layers.append(layer)
    model = nn.Sequential(*layers)
    x = torch.randn(choose([2, 3] if is_dynamic else [1, 2]), first, *[41, 46][:rank])
    shapes = (dict.fromkeys([0, *range(2, 2 + rank)], DYNAMIC),) if is_dynamic else None
    with emulated(choose([AVX2, AVX512, NEON])):
        program = tw.compile(model, (x,), None, shapes)
    assert set(generators(program)) == {"tilewright"}
    assert_like_module(program, model, x)
    if is_dynamic:
        assert_like_module(program, model, torch.randn(1, first, *[55, 43][:rank]))


def padded_and_normed():
    layers = nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(3, 24, 3, 2), batch_norm(24), nn.ReLU6()
    return example(nn.Sequential(*layers), (2, 3, 17, 20))


@compiled(padded_and_normed)
def test_a_convolution_takes_its_padding_its_batch_norm_and_its_activation(case):
    assert kinds(case.check_module()) == ["convolution"]


def with_given_filters(x, dense, depthwise):
    y = F.conv2d(F.pad(x, (1, 2, 2, 0), value=1.5), dense, padding=1)
    return F.conv2d(y, depthwise, padding=2, groups=21)


@pytest.mark.slow
@compiled(lambda: example(with_given_filters, (2, 18, 9, 8), (21, 18, 3, 2), (21, 1, 5, 5)))
def test_filters_that_are_arguments_and_padding_that_is_not_zero(case):
    assert set(generators(case.check_module())) == {"tilewright"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unit", "channels", "features", "weights"),
    [
        (AVX512, 32, 70, None),
        (AVX2, 21, 5, None),
        (NEON, 640, 600, None),
        (None, 72, 64, "int8"),
    ],
)
def test_a_depthwise_convolution_joins_the_product_after_it(unit, channels, features, weights):
    depthwise = nn.Conv2d(channels, channels, 3, (2, 1), 1, groups=channels)
    layers = nn.Sequential(depthwise, nn.ReLU6(), nn.Conv2d(channels, features, 1))

    def model(x):
        return layers(x.movedim(3, 1)).movedim(1, 3)

    x, shapes = torch.randn(2, 13, 11, channels), (dict.fromkeys(range(3), DYNAMIC),)
    with emulated(unit):
        program = tw.compile(model, (x,), None, shapes, weights=weights)
    assert kinds(program) == ["mmt4d"]
    for each in (x, torch.randn(1, 4, 2, channels), torch.randn(1, 40, 31, channels)):
        assert_like_module(program, model, each, tolerance=2e-2 if weights else 1e-5)


def with_three_paddings(channels, side):
    layers = [nn.Conv2d(channels, channels, 3, padding=padding) for padding in (1, 0, 2)]
    return example(nn.Sequential(*layers, nn.ReLU()), torch.randn(1, channels, side, side + 1) + 3)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [AVX2, AVX512])
@pytest.mark.parametrize(("channels", "side"), [(64, 30), (256, 7)])
def test_winograd_stays_within_its_error(unit, channels, side, together):
    with emulated(unit):
        case = together(with_three_paddings)
    tile = {64: 4, 256: 2}[channels]
    assert f"F({tile}x{tile}, 3x3)" in dispatches(case.program)[1].schedule[0]
    case.check_module(tolerance=2e-5)


def for_any_image():
    model = nn.Sequential(nn.Conv2d(32, 48, 3, padding=1), nn.ReLU())
    return example(model, (2, 32, 8, 8), dynamic=IMAGE)


@pytest.mark.slow
@compiled(for_any_image)
def test_winograd_at_every_size(case):
    assert kinds(case.program) == ["copy", "winograd"]
    for shape in [(1, 1, 1), (3, 4, 9), (1, 14, 3), (2, 33, 18), (0, 5, 5)]:
        assert_like_module(case.program, case.entry.model, torch.randn(shape[0], 32, *shape[1:]))


@pytest.mark.slow
@compiled(lambda: example(nn.Conv2d(16, 8, 3, 2), (1, 16, 9, 9)))
def test_a_transposed_input_is_listed_with_its_reason(case):
    copy, _ = dispatches(case.program)
    assert copy.only_moves_data
    assert "channels of its input side by side" in copy.reason


@pytest.mark.slow
@compiled(lambda: example(nn.Sequential(nn.Conv2d(1, 20, 1), nn.MaxPool2d(3, 2, 1)), (1, 1, 9, 9)))
def test_a_maximum_keeps_nan_and_ignores_its_padding(case):
    x = torch.randn(1, 1, 9, 9) - 100
    x[0, 0, 4, 4] = torch.nan
    assert_like_module(case.program, case.entry.model, x)


@pytest.mark.slow
@compiled(lambda: example(nn.AvgPool2d(50_000, ceil_mode=True), (2, 5, 7, 7)))
def test_a_window_far_larger_than_the_image(case):
    case.check_module()


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "dtype"), [(AVX2, torch.float32), (AVX512, torch.float16)])
def test_rows_of_windows_that_the_padding_cuts(unit, dtype):
    """In a narrow image it cuts both ends of one row, and may take all of it."""
    filters = torch.randn(20, 3, 2, 7).to(dtype)

    def function(x):
        return F.conv2d(F.pad(x, (9, 4, 1, 1), value=2.0), filters.to(x.dtype), stride=(1, 2))

    with emulated(unit):
        program = tw.compile(function, (torch.ones(2, 3, 5, 30).to(dtype),), None, IMAGE)
    for shape in [(2, 3, 5, 30), (1, 3, 2, 3), (1, 3, 3, 2)]:
        assert_like_eager(program, function, fenced(torch.randn(shape).to(dtype)))
