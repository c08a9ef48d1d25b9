"""Weights in 16 bits at no loss, and float8 as a storage type."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw
from support import DYNAMIC, assert_like_module, kinds, stored_weights

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]


def element_types(program):
    return sorted(each.type[:-1].rpartition("x")[2] for each in stored_weights(program))


@pytest.mark.slow
def test_a_weight_is_narrowed_only_if_every_value_fits():
    brain, half, almost = torch.randn(3, 53, 70)
    brain, half, almost = brain.bfloat16().float(), half.half().float(), almost.half().float()
    almost[-1, -1] = 1 + 2**-20

    def function(x):
        return (x @ brain.T).relu(), (x @ half.T).relu(), (x @ almost.T).relu()

    program = tw.compile(function, (torch.ones(3, 70),), None, ({0: DYNAMIC},))
    assert element_types(program) == ["bf16", "f16", "f32"]
    for rows in (1, 5, 200):
        assert_like_module(program, function, torch.randn(rows, 70))


@pytest.mark.slow
def test_convolutions_and_elementwise_operands_are_narrowed_too():
    layers = nn.Conv2d(6, 64, 3, groups=2), nn.BatchNorm2d(64), nn.Conv2d(64, 64, 5, groups=64)
    model, table = (
        nn.Sequential(*layers).eval().bfloat16().float(),
        torch.randn(64, 5, 5).half().float(),
    )

    def function(x):
        return model(x) + table

    x = torch.randn(2, 6, 11, 11)
    program = tw.compile(function, (x,))
    assert_like_module(program, function, x)
    assert not [x for x in stored_weights(program) if x.type.endswith("f32>") and x.bytes > 1024]
    assert "elementwise" not in kinds(program)


@pytest.mark.parametrize("dtype", FLOAT8)
def test_every_float8_converts_as_in_eager(dtype, together):
    def entry(dtype):
        halves = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(torch.float16).float()
        values = torch.cat([halves, halves * (1 + 2**-20), halves * 1e9])

        def function(codes, values):
            return codes.float(), codes.bfloat16(), torch.cat([codes[9:], codes]), values.to(dtype)

        return tw.Entry(function, (torch.arange(256, dtype=torch.uint8).view(dtype), values))

    case = together(entry)
    program, function, (codes, values) = case.program, case.entry.model, case.entry.args
    for ours, eager in zip(program(codes, values), function(codes, values), strict=True):
        assert ours.dtype == eager.dtype
        torch.testing.assert_close(ours.float(), eager.float(), rtol=0, atol=0, equal_nan=True)
    arrays = (
        codes.view(torch.uint8).numpy().view(program.signature.inputs[0].dtype.numpy),
        values.numpy(),
    )
    np.testing.assert_array_equal(program(*arrays)[0], codes.float())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOAT8)
def test_a_float8_weight_is_widened_and_scaled_inside_its_kernels(dtype):
    weight, scale = torch.randn(53, 70).to(dtype), torch.rand(53, 1)

    def function(x, ids, other):
        full = weight.float() * scale
        return F.linear(x, full), F.embedding(ids, full), x @ (other.float() * 0.5).T

    ids, other = torch.tensor([52, 0, 17]), torch.randn(20, 70).to(dtype)
    program = tw.compile(
        function, (torch.ones(3, 70), ids, other), None, ({0: DYNAMIC}, None, None)
    )
    assert sum(each.bytes for each in stored_weights(program)) == 64 * 70 + 53 * 4
    for rows in (1, 5, 200):
        assert_like_module(program, function, torch.randn(rows, 70), ids, other)


def test_the_scaled_product_of_pytorch():
    a, b = torch.randn(2, 16, 32).to(torch.float8_e4m3fn)
    scales = torch.tensor(0.5), torch.tensor(3.0)

    def function(a):
        return torch._scaled_mm(a, b.T, *scales, out_dtype=torch.float32)

    torch.testing.assert_close(tw.compile(function, (a,))(a), a.float() @ b.float().T * 1.5)


def test_float8_has_no_arithmetic():
    with pytest.raises(tw.CompileError, match="float8 is for storage; convert it first"):
        tw.compile(lambda x: x * x, (torch.ones(4).to(torch.float8_e4m3fn),))


@pytest.mark.slow
def test_fp8_gives_each_feature_a_scale():
    model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.Flatten(), nn.Linear(128, 40, bias=False))
    gains = torch.logspace(-9, 9, 40)
    model[2].weight.data *= gains[:, None]
    x = torch.randn(5, 8, 4, 4)
    program = tw.compile(model, (x,), weights="fp8")
    assert element_types(program).count("f8E4M3FN") == 2
    torch.testing.assert_close(program(x) / gains, model(x).detach() / gains, rtol=0, atol=0.05)
