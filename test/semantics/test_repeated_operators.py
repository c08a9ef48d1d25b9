"""An operator that is called again on the same types is replayed, and not decomposed again."""

import pytest
import torch
from torch.export import Dim

import tilewright as tw
from support import assert_like_eager, fenced
from tilewright.frontend.custom_operators import REGISTERED
from together import compiled

pytestmark = pytest.mark.slow


def test_equal_calls_are_decomposed_twice_however_many_they_are():
    calls = []

    def layers(x):
        for _ in range(9):
            x = x.tanh() + 1
        return x

    @tw.register_decomposition(torch.ops.aten.tanh)
    def tanh(x):
        calls.append(x)
        return 2 * (2 * x).sigmoid() - 1

    try:
        program = tw.compile(layers, (torch.ones(3, 5),), dynamic_shapes=({0: Dim("rows")},))
    finally:
        REGISTERED.clear()
    assert len(calls) == 2
    assert_like_eager(program, layers, torch.randn(7, 5))


def near_repeats(x, y, n):
    products = x * x, x * x, x * y, y * x, y * y
    zeros = [1 / (x.abs() * zero) for zero in (0.0, 0.0, -0.0, -0.0)]
    sums = [n + one for one in (1, 1, 1.0, 1.0, True)]
    return *products, *zeros, *sums, n.byte() >> 1, n.byte() >> 1, n.char() >> 1


@compiled(lambda: tw.Entry(near_repeats, (torch.ones(4), torch.ones(4), torch.arange(3))))
def test_calls_that_differ_only_in_a_detail_are_told_apart(program):
    args = torch.randn(4), torch.randn(4), torch.tensor([-3, 0, 100])
    assert_like_eager(program, near_repeats, *map(fenced, args))


@compiled(
    lambda: tw.Entry(
        lambda x, i, j, k: x[i] + x[j] + x[k], (torch.ones(3), *[torch.tensor([0, 2])] * 3)
    )
)
def test_each_call_keeps_its_own_check(program):
    good = torch.tensor([0, 2])
    with pytest.raises(tw.Error, match="index"):
        program(torch.ones(3), good, good, good + 1)
