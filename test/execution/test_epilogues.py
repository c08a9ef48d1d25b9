"""Elementwise work after a product runs inside its kernel."""

import pytest
import torch
import torch.nn.functional as F

from support import DYNAMIC, assert_like_eager, fenced, generators
from together import compiled, example

slow = pytest.mark.slow
M, N, K = 13, 53, 37
ROWS = {0: DYNAMIC, 1: DYNAMIC}

# Each takes the sums, a tensor of their shape, a row and a column.
EPILOGUES = {
    "bias and gelu": lambda y, full, row, column: F.gelu(y + row),
    "tanh gelu": lambda y, full, row, column: F.gelu(y, approximate="tanh"),
    "gated": lambda y, full, row, column: F.silu(y) * full,
    "residual": lambda y, full, row, column: torch.relu(y * column) + full,
    "transposed residual": lambda y, full, row, column: y + full.reshape(N, M).T,
    "clamp": lambda y, full, row, column: (y / 3).clamp(-1, 2),
    "where": lambda y, full, row, column: torch.where(y > full, y, row),
    "transcendental": lambda y, full, row, column: y.sin() + (y.abs() + 1).log() + (y / 9).exp(),
    "roots": lambda y, full, row, column: (y * y + 1).rsqrt() + (y.abs() + 1).pow(1.5) / 99,
    "rounding": lambda y, full, row, column: y.floor() + y.ceil() + y.round() + y.sign(),
    "mask": lambda y, full, row, column: y > row,
    "integers": lambda y, full, row, column: (y * 4).to(torch.int32) * 3 + 1,
    "bytes": lambda y, full, row, column: y.clamp(0, 200).to(torch.uint8),
    "to f16": lambda y, full, row, column: (y + row).half(),
    "to bf16": lambda y, full, row, column: torch.relu(y).bfloat16(),
    "two results": lambda y, full, row, column: (y, torch.sigmoid(y + row)),
    "triangle": lambda y, full, row, column: y.tril(2),
    "computed scale": lambda y, full, row, column: y * (row * 2 + 1),
    "integer division": lambda y, full, row, column: (y * 9).long() // 4,
}


def product_with(name):
    def model(a, b, *rest):
        return EPILOGUES[name](a @ b, *rest)

    # Eighths have exact sums, so that no rounding decides a comparison.
    a, b = (torch.randint(-8, 9, shape) / 8 for shape in [(M, K), (K, N)])
    return example(model, a, b, (M, N), (N,), (M, 1))


@pytest.mark.parametrize("name", EPILOGUES)
@compiled(product_with)
def test_epilogue_is_fused(name, case):
    assert generators(case.check()) == ["tilewright"]


def with_other_operands():
    def model(a, b, mask, counts, scale):
        return (a @ b).masked_fill(mask, -1) * scale + counts

    mask, counts = torch.rand(M, N) > 0.5, torch.randint(9, (N,))
    return example(model, (M, K), (K, N), mask, counts, torch.tensor(0.5))


@slow
@compiled(with_other_operands)
def test_operands_of_other_types(case):
    assert generators(case.check()) == ["tilewright"]


def with_other_weights():
    mask, counts = torch.rand(M, N) > 0.5, torch.randint(200, (N,), dtype=torch.uint8)
    return example(lambda a, b: (a @ b).masked_fill(mask, -1) + counts, (M, K), (K, N))


@slow
@compiled(with_other_weights)
def test_weights_of_other_types(case):
    case.check()


def in_a_narrow_type(dtype):
    args = [torch.randn(shape).to(dtype) for shape in [(M, K), (K, N), (N,)]]
    return example(lambda a, b, c: torch.maximum(torch.tanh(a @ b), c) * c, *args)


@slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@compiled(in_a_narrow_type)
def test_arithmetic_in_narrow_types(dtype, case):
    program, model, args = case.program, case.entry.model, case.entry.args
    torch.testing.assert_close(program(*args), model(*args), atol=0.02, rtol=0.02)
    assert generators(program) == ["tilewright"]


def divided_by_rows(a, b, bias, residual):
    return torch.relu(F.linear(a, b, bias)) / a.shape[1] + residual


def arguments(batch, rows):
    return [fenced(torch.randn(x)) for x in [(batch, rows, K), (N, K), (N,), (batch, rows, N)]]


@slow
@compiled(lambda: example(divided_by_rows, *arguments(2, 3), dynamic=(ROWS, None, None, ROWS)))
def test_dynamic_sizes_and_a_scalar_made_from_one(case):
    assert generators(case.program) == ["tilewright"]
    for sizes in [(1, 1), (2, 7), (3, 41), (0, 4)]:
        assert_like_eager(case.program, divided_by_rows, *arguments(*sizes))


@slow
@compiled(lambda: example(lambda a, b, *terms: sum(terms, a @ b), (M, K), (K, N), *[(N,)] * 36))
def test_more_operands_than_a_dispatch_holds(case):
    case.check()


def centred(a, b):
    y = torch.relu(a @ b)
    return y - y.mean(-1, keepdim=True)


@slow
@compiled(lambda: example(centred, (M, K), (K, N)))
def test_a_result_that_is_reduced_and_then_used_again(case):
    assert generators(case.check())[0] == "tilewright"


def gated(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


@slow
@compiled(lambda: example(gated, (M, K), (N, K), (N, K)))
def test_two_products_that_meet(case):
    assert generators(case.check()) == ["tilewright"] * 2
