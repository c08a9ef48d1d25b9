"""`precision="int8"` with no data: the scales of the activations are found at run time."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw
from emulation import emulated
from quantized_models import Residual, after_quantize, error_of, mlp
from support import DYNAMIC, dispatches, exhaustive, fenced, reference_bodies, stored_weights
from tilewright.targets.table import AMX, AVX2, AVX2_VNNI, AVX512, AVX512_VNNI, NEON, NEON_MMLA

# Each operand of a layer is off by up to half of a 255th of its range.
NOISE = 0.03


def types_of(program):
    return [layer.type for layer in program.manifest.layers]


def count_integer_kernels(program):
    return sum(each.name.endswith("i8i8") for each in dispatches(program))


@pytest.mark.slow
def test_any_number_of_rows():
    model = mlp(70, 130, 33)
    program = tw.compile(model, (torch.ones(3, 70),), None, ({0: DYNAMIC},), precision="int8")
    assert types_of(program) == ["int8, a scale for each row at run time"] * 2
    assert count_integer_kernels(program) == 2
    assert sum(each.bytes for each in stored_weights(program)) < 0.45 * 4 * (70 * 130 + 130 * 33)
    assert program(torch.ones(0, 70)).shape == (0, 33)
    for rows in (1, 2, 17, 300):
        x = torch.randn(rows, 70)
        assert error_of(program(fenced(x)), model(x)) < NOISE


@pytest.mark.slow
def test_a_row_depends_on_no_other():
    layer = nn.Linear(64, 32, bias=False).requires_grad_(False)
    x = torch.randn(7, 64) * torch.tensor([1e-20, 1, 1e20, 0, 1, 1, 1])[:, None]
    x[4, 3], x[5, 9], x[6] = torch.nan, -torch.inf, x[6].abs() + 100
    result, expected = tw.compile(layer, (x,), precision="int8")(x).double(), layer(x).double()
    assert all(error_of(result[row], expected[row]) < NOISE for row in (0, 1, 2, 6))
    assert not result[3].any()
    assert not result[4:6].isfinite().any()


@pytest.mark.slow
def test_images_of_any_size():
    model, shapes = Residual(), ({0: DYNAMIC, 2: DYNAMIC, 3: DYNAMIC},)
    program = tw.compile(model, (torch.ones(2, 3, 20, 24),), None, shapes, precision="int8")
    assert count_integer_kernels(program) == 4
    assert "floats: depthwise" in types_of(program)
    for shape in [(1, 3, 9, 11), (3, 3, 30, 17)]:
        x = torch.randn(shape) * torch.arange(1, shape[0] + 1).view(-1, 1, 1, 1) ** 4
        for result, expected in zip(program(fenced(x)), model(x), strict=True):
            assert error_of(result, expected) < NOISE


@pytest.mark.slow
@pytest.mark.parametrize(
    "unit", [AMX, *exhaustive(AVX2, AVX2_VNNI, AVX512, AVX512_VNNI, NEON, NEON_MMLA)]
)
def test_every_instruction_gives_the_integers_of_the_reference_body(unit):
    filters = [torch.randn(each) for each in [(40, 3, 5, 5), (33, 64, 3, 3), (20, 64, 3, 3)]]

    def layers(planes, pixels):
        x = pixels.movedim(3, 1)
        strided, dilated = (
            F.conv2d(x, filters[1], None, 2, 1),
            F.conv2d(x, filters[2], None, 1, 2, 2),
        )
        return F.conv2d(planes, filters[0], None, 2, 2), strided, dilated

    # Every multiple of the scale is exact, so no value lies halfway between two bytes.
    args = [torch.randint(-127, 128, x).float() for x in [(2, 3, 19, 22), (1, 21, 30, 64)]]
    with emulated(unit, everything=True):
        results = tw.compile(layers, args, precision="int8")(*map(fenced, args))
    with emulated(unit), reference_bodies():
        expected = tw.compile(layers, args, precision="int8")(*args)
    torch.testing.assert_close(results, expected, rtol=1e-6, atol=0)


@pytest.mark.slow
def test_an_excluded_submodule_stays_exact():
    model, x = mlp(32, 32, 32), torch.randn(5, 32)
    program = tw.compile(model, (x,), precision="int8", exclude=["2"])
    assert types_of(program) == ["int8, a scale for each row at run time", "floats: excluded"]
    hidden = tw.compile(model[:2], (x,), precision="int8")(x)
    torch.testing.assert_close(program(x), model[2](hidden))


def test_a_layer_that_reads_a_quantized_one_directly_is_listed():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    layers, _ = after_quantize(model, (torch.randn(5, 32),), precision="int8", exclude=("1",))
    assert [x.type for x in layers] == [
        "int8, a scale for each row at run time",
        "floats: excluded",
    ]


def test_a_pattern_that_excludes_nothing_is_refused():
    with pytest.raises(tw.UsageError, match="haed"):
        tw.compile(Residual(), (torch.ones(1, 3, 9, 9),), precision="int8", exclude=["haed"])


@pytest.mark.slow
def test_it_says_when_nothing_gains():
    x = torch.randn(4, 20)
    with pytest.warns(tw.PrecisionWarning, match="nothing multiplies int8"):
        program = tw.compile(lambda x: x @ x.T, (x,), precision="int8")
    torch.testing.assert_close(program(x), x @ x.T)


@pytest.mark.parametrize(("target", "precision"), [("cortex-a72", "int8"), ("znver3", "bf16")])
def test_it_says_when_the_type_is_no_faster(target, precision):
    with pytest.warns(tw.PrecisionWarning, match=f"no faster than f32 on {target}"):
        after_quantize(mlp(32, 32), (torch.ones(4, 32),), target=target, precision=precision)


@pytest.mark.slow
def test_a_transformer_block_under_torch_compile():
    block = nn.TransformerEncoderLayer(64, 2, 96, batch_first=True).eval().requires_grad_(False)
    options, x = {"precision": "int8"}, torch.randn(2, 37, 64)
    with torch.no_grad():
        result = torch.compile(block, backend="tilewright", options=options)(x)
    assert 1e-4 < error_of(result, block(x)) < NOISE
