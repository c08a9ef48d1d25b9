"""`precision="bf16"`: products see rounded inputs, and everything else stays exact."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from emulation import emulated
from support import DYNAMIC, assert_like_module, dispatches, kinds
from tilewright.targets.table import AVX512_BF16, NEON_BF16

UNITS = [None, *(pytest.param(x, marks=pytest.mark.slow) for x in (AVX512_BF16, NEON_BF16))]


def rounded(x):
    return x.bfloat16().float()


def compile_in_bf16(unit, *args):
    if unit is None:
        return tw.compile(*args, precision="bf16")
    with emulated(unit):
        return tw.compile(*args, precision="bf16")


@pytest.mark.slow
@pytest.mark.exhaustive(but="37-None|1100-unit2")
@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("depth", [pytest.param(37, marks=pytest.mark.slow), 1100])
def test_a_product(unit, depth):
    weight, bias = torch.randn(70, depth), torch.randn(70)

    def layer(x, prepare=lambda x: x):
        return F.linear(prepare(x), prepare(weight), bias).relu()

    program = compile_in_bf16(unit, layer, (torch.ones(3, depth),), None, ({0: DYNAMIC},))
    if unit:
        assert dispatches(program)[1].name.endswith("bf16bf16")
    for rows in (1, 7, 300):
        assert_like_module(program, lambda x: layer(x, rounded), torch.randn(rows, depth))


@pytest.mark.exhaustive(but="3-None|34-unit2")
@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("channels", [3, pytest.param(34, marks=pytest.mark.slow)])
def test_a_convolution(unit, channels):
    filters, x = torch.randn(40, channels, 3, 3), torch.randn(2, channels, 11, 9)

    def layer(x, prepare=lambda x: x):
        return F.conv2d(prepare(x), prepare(filters), padding=1)

    assert_like_module(compile_in_bf16(unit, layer, (x,)), lambda x: layer(x, rounded), x)


@pytest.mark.slow
def test_rounding_joins_the_kernel_that_makes_the_value():
    first, second = torch.randn(2, 32, 32)

    def block(x):
        y = F.layer_norm(x, [32])
        return y + F.linear(F.linear(y, first).relu(), second)

    x = torch.randn(9, 32)
    program = compile_in_bf16(AVX512_BF16, block, (x,))
    assert kinds(program) == ["reduction", "mmt4d", "mmt4d"]
    assert_like_module(program, block, x, tolerance=1e-2)


def test_an_unknown_precision():
    with pytest.raises(tw.UsageError, match="choose 'exact' or 'bf16'"):
        tw.compile(torch.relu, (torch.ones(2),), precision="fp16")


def test_rounding_that_the_model_asks_for_is_kept():
    x = torch.cat([torch.randn(99), torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, -torch.nan])])
    result = tw.compile(lambda x: rounded(x) * 0.5, (x,))(x)
    torch.testing.assert_close(result, rounded(x) * 0.5, rtol=0, atol=0, equal_nan=True)
