"""A weight is stored once, although the kernels that read it would like different layouts."""

import pytest
import torch
from torch import nn

import tilewright as tw
from support import assert_like_module, kinds, stored_weights

pytestmark = pytest.mark.slow


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys, self.values = nn.Linear(32, 64, bias=False), nn.Linear(64, 48, bias=False)
        self.other_keys = nn.Linear(32, 64, bias=False)

    def score(self, x):
        return self.keys(x)

    def recall(self, x):
        return self.values(self.keys(x).softmax(-1))

    def forward(self, x, y):
        """The last attention shares a weight only with the one before it."""
        return self.score(y), self.recall(x), self.values(self.other_keys(x).softmax(-1))


def stored_elements(program):
    return sum(each.bytes // 4 for each in stored_weights(program))


def test_by_two_entry_points():
    model, x = Memory(), torch.randn(20, 32)
    program = tw.compile(
        {name: tw.Entry(getattr(model, name), (x,)) for name in ("score", "recall")}
    )
    assert stored_elements(program) == 64 * (32 + 48)
    assert_like_module(program["score"], model.score, x)
    assert_like_module(program["recall"], model.recall, x)


def test_within_one_entry_point():
    model, args = Memory(), (torch.randn(20, 32), torch.randn(9, 32))
    program = tw.compile(model, args)
    assert stored_elements(program) == 64 * (32 + 48 + 32)
    assert_like_module(program, model, *args)


def test_attention_that_has_its_weights_to_itself_is_one_kernel():
    model, x = Memory(), torch.randn(20, 32)
    assert kinds(tw.compile(model.recall, (x,))) == ["attention"]


def test_a_long_k_is_not_split_if_that_would_store_its_weight_again():
    layer = nn.Linear(8192, 16, bias=False)
    entries = {f"rows{x}": tw.Entry(layer, (torch.ones(x, 8192),)) for x in (1, 32)}
    assert stored_elements(tw.compile(entries, target="cuda:sm_80")) == 8192 * 16
