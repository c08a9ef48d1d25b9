"""Attention that is written out by hand multiplies masked values by zero, which keeps a NaN."""

import math
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import tilewright as tw
from support import DYNAMIC, assert_like_module, kinds

KEYS = 300


def filled(q, k, v, hidden):
    return (q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1) @ v


def added(q, k, v, hidden):
    return (q @ k.mT + torch.where(hidden, -math.inf, 0)).softmax(-1) @ v.mT.contiguous().mT


def assert_reaches_the_results(function, target):
    hidden = torch.arange(KEYS) >= 20
    q, (k, v) = torch.randn(3, 30, 20), torch.randn(2, 3, KEYS, 20)
    shapes = {1: DYNAMIC}, None, None, None
    program = tw.compile(function, (q, k, v, hidden), None, shapes, target)
    assert kinds(program) == ["attention"]
    k[0, 200, 3], v[1, -1, -1] = math.nan, math.inf
    assert function(q, k, v, hidden)[1, :, -1].isnan().all()
    for queries in (q, q[:, :1].contiguous()):
        assert_like_module(program, function, queries, k, v, hidden)


@pytest.mark.parametrize("function", [filled, added])
def test_a_masked_key_that_is_not_finite_reaches_the_results(function):
    assert_reaches_the_results(function, "host")


def test_it_reaches_them_on_a_gpu_too(gpu):
    assert_reaches_the_results(filled, gpu)


def test_the_built_in_attention_skips_masked_keys_as_pytorchs_kernel_does():
    function = partial(F.scaled_dot_product_attention, is_causal=True)
    q, k, v = torch.randn(3, 1, 1, 1200, 8)
    program = tw.compile(lambda *args: function(*args), (q, k, v))
    v[..., -1, :] = math.nan
    torch.testing.assert_close(program(q, k, v)[..., :64, :], function(q, k, v)[..., :64, :])


def test_a_masked_slot_of_the_models_own_cache_reaches_them_too():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(KEYS, 16))

        def forward(self, x, slot):
            self.cache[slot] = x
            return filled(x, self.cache, self.cache, torch.arange(KEYS) > slot)

    model, args = Decoder(), (torch.randn(1, 16), torch.tensor([0]))
    model.cache[100:] = math.nan
    assert tw.compile(model, args)(*args).isnan().all() and model(*args).isnan().all()


def test_a_task_skips_the_masked_slots_of_its_cache(tmp_path):
    """BLOOM's attention is written out by hand."""
    config = transformers.BloomConfig(vocab_size=32, hidden_size=32, n_layer=1, n_head=2)
    transformers.BloomForCausalLM(config).save_pretrained(tmp_path)
    program = tw.compile(f"hf:{tmp_path}", context=64)
    (attention,) = [x for x in program.manifest.dispatches if "attention" in x.name]
    assert all("skipping" in each for each in attention.schedule)
