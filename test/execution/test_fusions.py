"""Norms, softmax, reductions and elementwise work, each as one kernel."""

import pytest
import torch
import torch.nn.functional as F

from emulation import emulated
from support import DYNAMIC, assert_like_eager, fenced, kinds
from tilewright.targets.table import AVX2, AVX512
from together import compiled, example


def rms_norm_by_hand(x, gain):
    return gain * (x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt())


def rotary(x, angles):
    a, b = x.chunk(2, -1)
    return x * angles + torch.cat([-b, a], -1) * (1 - angles)


FUNCTIONS = {
    "layer norm": lambda x, y: F.layer_norm(x + 100, y.shape, y, y),
    "rms norm": lambda x, y: F.rms_norm(x, y.shape, y),
    "rms norm by hand": rms_norm_by_hand,
    "group norm": lambda x, y: F.silu(F.group_norm(x.mT, 2, y, y)).mT,
    "softmax": lambda x, y: (x * y * 20).softmax(-1),
    "softmax of columns": lambda x, y: (x + y).softmax(1),
    "log softmax": lambda x, y: (x - y).log_softmax(-1),
    "weighted mean": lambda x, y: (x * y).sum(1) / x.abs().sum(1),
    "rotary": rotary,
    "padding": lambda x, y: F.pad(x * y, (3, 1, 0, 2), value=2).exp(),
}


@pytest.mark.parametrize(("unit", "width"), [(AVX2, 64), (AVX512, 166)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_kernel_for_any_batch_and_length(name, unit, width, together):
    def entry(name):
        rows = {0: DYNAMIC, 1: DYNAMIC}
        return example(FUNCTIONS[name], (2, 3, width), (width,), dynamic=(rows, None))

    with emulated(unit):
        program = together(entry).program
    assert len(kinds(program)) == 1
    y = fenced(torch.randn(width))
    for rows in [(1, 1), (3, 5), (2, 301)]:
        assert_like_eager(program, FUNCTIONS[name], fenced(torch.randn(*rows, width)), y)


def reductions(x):
    return x.softmax(-1), x.amax(-1), (x > 0).sum(-1), x.sum(0)


@pytest.mark.slow
@compiled(lambda: example(reductions, (3, 9), dynamic=({1: DYNAMIC},)))
def test_rows_of_every_length(case):
    for length in [*range(1, 70), 4099]:
        assert_like_eager(case.program, reductions, fenced(torch.randn(3, length)))


def norm_and_sum(x, y):
    total = x + y
    return F.layer_norm(total, [40]), total


@pytest.mark.slow
@compiled(lambda: example(norm_and_sum, (5, 40), (5, 40)))
def test_a_sum_that_a_norm_and_a_later_layer_both_need_is_a_second_result(case):
    assert kinds(case.check()) == ["reduction"]


@pytest.mark.slow
@compiled(lambda: example(lambda x: (x * 0.3).softmax(-1), (50, 33)))
def test_the_scale_of_huge_logits_is_rounded_alike_in_every_pass(case):
    x = torch.randn(50, 33) * 1e12
    torch.testing.assert_close(case.program(x), case.entry.model(x))


def long_chain_and_concatenation(x):
    parts = [x[:, : length + 1] * length for length in range(40)]
    for _ in range(150):
        x = (x * 0.9).tanh() + 0.1
    return torch.cat([*parts, x], 1)


@pytest.mark.slow
@compiled(lambda: example(long_chain_and_concatenation, (3, 40)))
def test_a_long_chain_and_a_long_concatenation(case):
    case.check()
