"""Attention that is written out by hand multiplies masked values by zero, which keeps a NaN."""

import math

import pytest
import torch
from torch import nn

import tilewright as tw
from support import DYNAMIC, assert_like_module, kinds

KEYS = 300


def filled(q, k, v, hidden):
    return (q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1) @ v


def added(q, k, v, hidden):
    return (q @ k.mT + torch.where(hidden, -math.inf, 0)).softmax(-1) @ v.mT.contiguous().mT


@pytest.mark.parametrize("function", [filled, added])
def test_a_masked_key_that_is_not_finite_reaches_the_results(function):
    hidden = torch.arange(KEYS) >= 20
    q, (k, v) = torch.randn(3, 30, 20), torch.randn(2, 3, KEYS, 20)
    program = tw.compile(function, (q, k, v, hidden), None, ({1: DYNAMIC}, None, None, None))
    assert kinds(program) == ["attention"]
    k[0, 200, 3], v[1, -1, -1] = math.nan, math.inf
    assert function(q, k, v, hidden)[1, :, -1].isnan().all()
    for queries in (q, q[:, :1].contiguous()):
        assert_like_module(program, function, queries, k, v, hidden)


def test_the_masked_slots_of_a_cache_are_not_read():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(KEYS, 16))

        def forward(self, x, slot):
            self.cache[slot] = x
            return filled(x, self.cache, self.cache, torch.arange(KEYS) > slot)

    model, args = Decoder(), (torch.randn(1, 16), torch.tensor([0]))
    model.cache[100:] = math.nan
    torch.testing.assert_close(tw.compile(model, args)(*args), args[0])
