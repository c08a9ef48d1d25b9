"""`weights="int8"` and `"int4"`: the codes, and the kernels that multiply them."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw
from assembly import SPILL, count, inner_loops
from emulation import emulated
from support import DYNAMIC, assert_like_module, dispatches, exhaustive, kinds, stored_weights
from tilewright.targets import table
from tilewright.weights.integer_formats import GROUP, IntegerFormat

slow = pytest.mark.slow
FORMATS = ["int8", "int4"]


def decoded(weight, form):
    """The values that the codes stand for, by the format's own definition."""
    int_format, matrix = IntegerFormat(int(form[3:])), weight.flatten(1).float().numpy()
    words, scales = int_format.encode(matrix)
    shifts = np.arange(0, 32, int_format.bits)
    codes = (words[..., None] >> shifts & 2**int_format.bits - 1).reshape(len(matrix), -1, GROUP)
    values = (codes - int_format.zero) * scales.astype(np.float32)[..., None]
    return (
        torch.tensor(values.reshape(len(matrix), -1)[:, : matrix.shape[1]]).float().view_as(weight)
    )


def whole_numbers(*shape):
    """Rounding them to 8 bits changes nothing: each group has a 127, and no pair sums to more."""
    values = torch.randint(-63, 64, shape).float()
    values[..., ::GROUP], values[..., 1::GROUP] = -127, 0
    return values


@pytest.mark.parametrize("bits", [4, 8])
def test_the_search_beats_the_plain_scale_at_any_magnitude(bits):
    weight = torch.randn(64, 96) * torch.logspace(-30, 30, 64)[:, None]
    groups, top = weight.double().view(64, -1, GROUP), 2 ** (bits - 1) - 1
    step = groups.abs().amax(-1, keepdim=True) / top
    plain = ((groups / step).round() * step).view_as(weight)

    def error(values):
        return ((values - weight).double().norm(dim=1) / weight.double().norm(dim=1)).mean()

    assert error(decoded(weight, f"int{bits}")) < 0.95 * error(plain)
    assert not decoded(torch.zeros(2, 40), f"int{bits}").any()


@slow
@pytest.mark.parametrize(
    ("form", "unit", "features", "depth"),
    [
        ("int8", None, 203, 100),
        ("int4", None, 203, 100),
        ("int4", table.NEON, 70, 96),
        *exhaustive(("int8", table.NEON, 70, 96)),
        *exhaustive(*((form, table.AVX512_VNNI, 400, 64) for form in FORMATS)),
    ],
)
def test_a_product_is_exact_in_integers(form, unit, features, depth):
    weight, bias = torch.randn(features, depth), torch.randn(features)

    def layer(x, weight=weight):
        return F.linear(x, weight, bias).relu()

    with emulated(unit):
        program = tw.compile(layer, (torch.ones(3, depth),), None, ({0: DYNAMIC},), weights=form)
    assert dispatches(program)[0].name.endswith(f"f32i{form[3:]}")
    for rows in (0, 1, 2, 7, 300):
        x = whole_numbers(rows, depth)
        assert_like_module(program, lambda x: layer(x, decoded(weight, form)), x)


@pytest.mark.parametrize("form", FORMATS)
def test_extreme_rows_neither_saturate_nor_hide_a_nan(form):
    weight = torch.ones(32, 64) * torch.tensor([1.0, -1]).repeat(16)[:, None]
    weight[:, 0] *= -1.01  # takes the lowest code, which leaves the highest to the others
    x = torch.tensor([1, -1, 0, 1e30, 1e-30, torch.nan, torch.inf])[:, None].repeat(1, 64)
    result = tw.compile(lambda x: x @ weight.T, (x,), weights=form)(x)
    torch.testing.assert_close(result[:5], x[:5] @ decoded(weight, form).T, rtol=0.01, atol=0)
    assert not result[5:].isfinite().any()


@slow
@pytest.mark.parametrize("form", FORMATS)
def test_other_forms_of_product(form):
    left, batched, long = torch.randn(40, 64), torch.randn(3, 48, 32), torch.randn(16, 300_000)
    filters = torch.randn(30, 5, 3, 3)

    def function(x, y, z, image, prepare=lambda weight: weight):
        taps = prepare(filters.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        each = prepare(batched.flatten(0, 1)).view_as(batched)
        return (
            prepare(left) @ x.T,
            y @ each.mT,
            z @ prepare(long).T,
            F.conv2d(image, taps, padding=1),
        )

    args = (
        whole_numbers(9, 64),
        whole_numbers(3, 5, 32),
        whole_numbers(2, 300_000),
        torch.randn(1, 5, 8, 8),
    )
    program = tw.compile(function, args, weights=form)
    assert_like_module(program, lambda *x: function(*x, lambda w: decoded(w, form)), *args)
    assert all(each.name.endswith((".codes", ".scales")) for each in stored_weights(program))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(200, 64), nn.Embedding(50, 64)

    def forward(self, ids, x):
        return self.words(ids), self.places(ids % 50), F.linear(x, self.words.weight)


@pytest.mark.parametrize(
    ("form", "bits", "tolerance"),
    [(None, 16, 1e-6), ("fp8", 8, 0.05), ("int8", 8, 0.02), ("int4", 4, 0.2)],
)
def test_embeddings_shrink_too_and_a_tied_one_is_stored_once(form, bits, tolerance):
    model, args = Tied().bfloat16().float(), (torch.randint(200, (2, 9)), torch.randn(3, 64))
    program = tw.compile(model, args, weights=form)
    assert_like_module(program, model, *args, tolerance=tolerance)
    assert sum(each.bytes for each in stored_weights(program)) < 1.25 * 250 * 64 * bits / 8


@slow
@pytest.mark.parametrize("form", FORMATS)
def test_sensitive_weights_are_kept_wider(form):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(12)))
    model[2].weight.data[:, ::GROUP] *= 30
    x = torch.randn(5, 64)
    program = tw.compile(model, (x,), weights=form)
    wide = [
        x.name.endswith("i8") if form == "int4" else "8-bit" not in x.schedule[0]
        for x in dispatches(program)
    ]
    if form == "int4" or any(wide):  # Arm has no use for rows of 16 bits
        assert [at for at, is_wide in enumerate(wide) if is_wide] == [2, 11]
    assert_like_module(program, model, x, tolerance=0.6 if form == "int4" else 0.05)


def test_what_cannot_be_quantized_stays_exact():
    broken, thin = torch.randn(32, 64), torch.randn(2, 64)
    broken[3, 3] = torch.inf

    def function(x):
        return x @ broken.T, x @ thin.T

    x = torch.randn(4, 64)
    assert_like_module(tw.compile(function, (x,), weights="int4"), function, x)
    with pytest.raises(tw.UsageError, match="weights='int3' is not supported; choose None, 'int8'"):
        tw.compile(function, (x,), weights="int3")


@pytest.mark.slow
@pytest.mark.parametrize("form", [None, "int8"])
def test_a_norm_runs_inside_the_products_that_read_it(form):
    norm, gate, up = nn.LayerNorm(100), nn.Linear(100, 150), nn.Linear(100, 150)

    def block(x):
        return F.silu(gate(y := norm(x))) * up(y)

    program = tw.compile(
        block, (torch.ones(2, 3, 100),), None, ({0: DYNAMIC, 1: DYNAMIC},), weights=form
    )
    assert kinds(program) == ["mmt4d"]
    for shape in [(1, 1), (1, 5), (3, 133)]:
        assert_like_module(
            program, block, torch.randn(*shape, 100), tolerance=0.03 if form else 1e-5
        )


@slow
@pytest.mark.parametrize(
    ("target", "form", "instruction"),
    [
        ("znver4", "int8", r"^vpdpbusd.*zmm"),
        *exhaustive(("cascadelake", "int4", r"^vpdpbusd.*zmm")),
        *exhaustive(("alderlake", "int8", r"vpdpbusd.*ymm")),
        *exhaustive(("x86-64-v4", "int8", r"^vpmaddubsw.*zmm")),
        ("x86-64-v3", "int4", r"^vpmaddubsw.*ymm"),
        ("neoverse-n1", "int8", r"^sdot"),
    ],
)
def test_the_tiles_use_the_integer_dot_product(tmp_path, target, form, instruction):
    model, path = nn.Linear(256, 384), tmp_path / "layer.vmfb"
    tw.compile(model, (torch.ones(3, 256),), None, ({0: DYNAMIC},), target, weights=form).save(path)
    loops = [loop for loop in inner_loops(path) if count(re.compile(instruction), loop)]
    assert max(count(instruction, loop) for loop in loops) >= 8
    assert [loop for loop in loops if count(SPILL, loop)] == []
