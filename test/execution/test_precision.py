"""`precision="bf16"`: products see rounded inputs, and everything else stays exact."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from emulation import emulated
from quantized_models import Residual
from support import DYNAMIC, assert_like_module, dispatches, exhaustive, kinds
from tilewright.targets.table import AMX, AVX512_BF16, NEON_MMLA

# The queries, the keys, and the widths of keys and of values.
STATIC, ANY = (77, 301, 41, 24), (None, None, 64, 80)


def rounded(x):
    return x.bfloat16().float()


def compile_in_bf16(unit, *args):
    if unit is None:
        return tw.compile(*args, precision="bf16")
    with emulated(unit):
        return tw.compile(*args, precision="bf16")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unit", "depth"),
    [
        (None, 37),
        (NEON_MMLA, 1100),
        *exhaustive((AMX, 37), (AMX, 1100), (AVX512_BF16, 1100), (NEON_MMLA, 37)),
    ],
)
def test_a_product(unit, depth):
    weight, bias = torch.randn(70, depth), torch.randn(70)

    def layer(x, prepare=lambda x: x):
        return F.linear(prepare(x), prepare(weight), bias).relu()

    program = compile_in_bf16(unit, layer, (torch.ones(3, depth),), None, ({0: DYNAMIC},))
    if unit:
        assert dispatches(program)[1].name.endswith("bf16bf16")
    for rows in (1, 7, 300):
        assert_like_module(program, lambda x: layer(x, rounded), torch.randn(rows, depth))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unit", "channels"),
    [
        (None, 3),
        (NEON_MMLA, 34),
        *exhaustive((AMX, 3), (AMX, 34), (AVX512_BF16, 34), (NEON_MMLA, 3)),
    ],
)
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unit", "sizes"),
    [
        (AMX, STATIC),
        (NEON_MMLA, ANY),
        *exhaustive((AMX, ANY), (AVX512_BF16, STATIC), (AVX512_BF16, ANY), (NEON_MMLA, STATIC)),
    ],
)
def test_attention(unit, sizes):
    """The keys that no query sees hold NaNs, as a cache may."""
    queries, keys, depth, width = sizes

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def operands(queries, keys):
        return [torch.randn(1, 2, *x) for x in ((queries, depth), (keys, depth), (keys, width))]

    shapes = None if queries else [{2: DYNAMIC}] * 3
    program = compile_in_bf16(unit, attend, operands(queries or 5, keys or 7), None, shapes)
    assert "bf16 tile" in dispatches(program)[-1].schedule[-1]
    for counts in [(queries, keys)] if queries else [(1, 9), (2, 1), (33, 33), (300, 531)]:
        q, k, v = operands(*counts)
        expected = attend(rounded(q), rounded(k), rounded(v))
        v[:, :, counts[0] + 32 :] = torch.nan
        assert_like_module(program, lambda *_, x=expected: x, q, k, v, tolerance=2**-7)


@pytest.mark.slow
def test_a_large_image_is_stored_in_bf16_alone():
    model, x = Residual(), torch.randn(1, 3, 112, 112)
    program = compile_in_bf16(AVX512_BF16, model, (x,))
    assert dispatches(program)[1].name.endswith("x90_bf16bf16")  # 3 planes, by 5 rows of 5 + 1
    assert not [each.name for each in dispatches(program)[:-1] if each.name.endswith("_f32")]
    assert_like_module(program, model, x, tolerance=1e-2)


def test_an_unknown_precision():
    with pytest.raises(tw.UsageError, match="choose 'exact', 'bf16' or 'int8'"):
        tw.compile(torch.relu, (torch.ones(2),), precision="fp16")


def test_rounding_that_the_model_asks_for_is_kept():
    x = torch.cat([torch.randn(99), torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, -torch.nan])])
    result = tw.compile(lambda x: rounded(x) * 0.5, (x,))(x)
    torch.testing.assert_close(result, rounded(x) * 0.5, rtol=0, atol=0, equal_nan=True)
