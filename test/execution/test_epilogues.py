"""Elementwise work after a product runs inside its kernel."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from support import DYNAMIC, assert_like_eager, compile_and_check, fenced, generators

slow = pytest.mark.slow
M, N, K = 13, 53, 37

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


@pytest.mark.exhaustive(but_every=2)
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n in ("bias and gelu", "mask") else [slow]) for n in EPILOGUES],
)
def test_epilogue_is_fused(name):
    def model(a, b, *rest):
        return EPILOGUES[name](a @ b, *rest)

    # Eighths have exact sums, so that no rounding decides a comparison.
    a, b = (torch.randint(-8, 9, shape) / 8 for shape in [(M, K), (K, N)])
    program = compile_and_check(model, a, b, torch.randn(M, N), torch.randn(N), torch.randn(M, 1))
    assert generators(program) == ["tilewright"]


@slow
def test_operands_of_other_types():
    def model(a, b, mask, counts, scale):
        return (a @ b).masked_fill(mask, -1) * scale + counts

    mask, counts = torch.rand(M, N) > 0.5, torch.randint(9, (N,))
    args = torch.randn(M, K), torch.randn(K, N), mask, counts, torch.tensor(0.5)
    assert generators(compile_and_check(model, *args)) == ["tilewright"]


@slow
def test_weights_of_other_types():
    mask, counts = torch.rand(M, N) > 0.5, torch.randint(200, (N,), dtype=torch.uint8)
    compile_and_check(
        lambda a, b: (a @ b).masked_fill(mask, -1) + counts, torch.randn(M, K), torch.randn(K, N)
    )


@slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_arithmetic_in_narrow_types(dtype):
    def model(a, b, c):
        return torch.maximum(torch.tanh(a @ b), c) * c

    args = [torch.randn(shape).to(dtype) for shape in [(M, K), (K, N), (N,)]]
    program = tw.compile(model, args)
    torch.testing.assert_close(program(*args), model(*args), atol=0.02, rtol=0.02)
    assert generators(program) == ["tilewright"]


@slow
def test_dynamic_sizes_and_a_scalar_made_from_one():
    def model(a, b, bias, residual):
        return torch.relu(F.linear(a, b, bias)) / a.shape[1] + residual

    def arguments(batch, rows):
        shapes = [(batch, rows, K), (N, K), (N,), (batch, rows, N)]
        return [fenced(torch.randn(shape)) for shape in shapes]

    rows = {0: DYNAMIC, 1: DYNAMIC}
    program = tw.compile(model, arguments(2, 3), None, (rows, None, None, rows))
    assert generators(program) == ["tilewright"]
    for sizes in [(1, 1), (2, 7), (3, 41), (0, 4)]:
        assert_like_eager(program, model, *arguments(*sizes))


@slow
def test_more_operands_than_a_dispatch_holds():
    compile_and_check(
        lambda a, b, *terms: sum(terms, a @ b),
        torch.randn(M, K),
        torch.randn(K, N),
        *(torch.randn(N) for _ in range(36)),
    )


@slow
def test_a_result_that_is_reduced_and_then_used_again():
    def model(a, b):
        y = torch.relu(a @ b)
        return y - y.mean(-1, keepdim=True)

    program = compile_and_check(model, torch.randn(M, K), torch.randn(K, N))
    assert generators(program)[0] == "tilewright"


@slow
def test_two_products_that_meet():
    def model(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    program = compile_and_check(model, torch.randn(M, K), torch.randn(N, K), torch.randn(N, K))
    assert generators(program) == ["tilewright"] * 2
