"""Attention as one kernel."""

import random
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw
from emulation import emulated
from support import (
    DYNAMIC,
    assert_like_eager,
    assert_like_module,
    compile_and_check,
    dispatches,
    fenced,
    kinds,
)
from tilewright.frontend import import_torch
from tilewright.targets.table import AVX2, AVX512, NEON
from together import compiled, example


@pytest.mark.slow
def test_random_attention(seed):
    choose = random.Random(seed).choice
    heads, group, depth, width = (
        choose([1, 2]),
        choose([1, 3]),
        *(choose([5, 32, 72]) for _ in "dw"),
    )
    masking = choose(["none", "causal", "keys", "boolean", "added"])

    def arguments(batch, queries, keys):
        shape = (batch, 1, 1 if masking == "keys" else queries, keys)
        shown = torch.rand(shape) > 0.3
        shown[..., keys * 2 // 3 + 1 :] = False
        return (
            torch.randn(batch, heads * group, queries, depth) * 3,
            torch.randn(batch, heads, keys, depth),
            torch.randn(batch, heads, keys, width),
            torch.randn(shape).where(shown, -torch.inf) if masking == "added" else shown,
        )

    def function(q, k, v, mask):
        mask = None if masking in ("none", "causal") else mask
        return F.scaled_dot_product_attention(
            q, k, v, mask, 0, masking == "causal", enable_gqa=True
        )

    sizes, shapes = [(2, choose([2, 13, 130]), choose([3, 64, 301]))], None
    if choose([False, True]):
        sizes += [(1, 1, 1), (3, 70, 517), (1, 1, 40)]
        lengths = (0, 3) if masking == "keys" else (0, 2, 3)
        shapes = (*[{0: DYNAMIC, 2: DYNAMIC}] * 3, dict.fromkeys(lengths, DYNAMIC))
    with emulated(choose([AVX2, AVX512, NEON])):
        program = tw.compile(function, arguments(*sizes[0]), None, shapes)
    assert kinds(program) == ["attention"]
    for each in sizes:
        assert_like_eager(program, function, *map(fenced, arguments(*each)))


def capped(q, k, v, bias):
    scores = 30 * torch.tanh(q @ k.mT / 30) + bias
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2).relu()


@compiled(lambda: example(capped, *[(2, 4, 19, 24)] * 3, (4, 19, 19)))
def test_attention_written_by_hand_with_a_bias_and_a_cap(case):
    assert kinds(case.check()) == ["attention"]


def masked_in_three_ways(q, k, v, mask):
    lowest = torch.finfo(torch.float32).min
    return (
        F.scaled_dot_product_attention(q, k, v, mask),
        (q @ k.mT).masked_fill(~mask, -torch.inf).softmax(-1) @ v,
        (q @ v.mT).masked_fill(~mask, lowest).softmax(-1) @ k,
    )


@pytest.mark.slow
@compiled(lambda: example(masked_in_three_ways, *[(2, 9, 8)] * 3, torch.ones(9, 9).tril(-1) > 0))
def test_a_row_that_is_all_masked_gives_what_eager_gives(case):
    zeros, nans, mean = (each[:, 0] for each in case.program(*case.entry.args))
    assert not zeros.any() and nans.isnan().all()
    torch.testing.assert_close(mean, case.entry.args[1].mean(1))
    case.check_module()


@pytest.mark.slow
@compiled(lambda: example(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, *[(2, 300, 16)] * 3))
def test_huge_logits_and_nan(case):
    q = case.entry.args[0]
    q *= 1e4
    q[1, 5, 0] = torch.nan
    case.check_module(tolerance=2e-2)


def in_16_bits(dtype):
    qkv = torch.randn(3, 1, 2, 33, 16).to(dtype)
    return example(lambda *x: F.scaled_dot_product_attention(*x), *qkv)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@compiled(in_16_bits)
def test_16_bit_attention(dtype, case):
    assert kinds(case.check()) == ["attention"]


def self_attention():
    x = torch.randn(2, 7, 16)
    return example(nn.MultiheadAttention(16, 2, batch_first=True).eval(), x, x, x)


@pytest.mark.slow
@compiled(self_attention)
def test_weights_that_are_returned_are_computed_apart(case):
    assert "attention" not in kinds(case.check_module())


def reading_twice(q, k):
    a, b, c = q @ k.T, k @ q.T, (q @ q.T).softmax(-1)
    return (a + a.T).softmax(-1) @ k, (b.tanh() + b).softmax(-1) @ k, c @ c


@pytest.mark.slow
@compiled(lambda: example(reading_twice, (9, 8), (9, 8)))
def test_logits_that_read_the_scores_twice(case):
    assert kinds(case.check()).count("attention") == 1


def over_a_window_of_a_cache(hidden):
    slots = torch.arange(1024)

    def function(q, k, v, positions):
        shown = (slots <= positions[:, None]) & (slots > positions[:, None] - 100)
        mask = shown if hidden is None else torch.where(shown, 0, hidden)
        rotated = q * 0.5 + torch.cat([-q[..., 16:], q[..., :16]], -1)
        return F.scaled_dot_product_attention(rotated, k, v, mask, enable_gqa=True)

    args = (6, 2, 32), (2, 1024, 32), (2, 1024, 32), torch.arange(2)
    return example(function, *args, dynamic=({1: DYNAMIC}, None, None, {0: DYNAMIC}))


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [None, torch.finfo(torch.float32).min])
def test_a_tasks_cache_is_read_in_place_and_only_where_the_mask_shows_it(
    hidden, together, monkeypatch
):
    as_task = partial(import_torch.import_torch, masks_isolate=True)
    monkeypatch.setattr(import_torch, "import_torch", as_task)
    case, slots = together(over_a_window_of_a_cache), torch.arange(1024)
    program, function, (_, k, v, _) = case.program, case.entry.model, case.entry.args
    assert kinds(program) == ["attention"]
    assert "in place" in dispatches(program)[0].schedule[0]
    blocks = [
        int(re.search(r"(\d+) keys at a time", x)[1]) for x in dispatches(program)[0].schedule
    ]
    for positions in (torch.tensor([600]), torch.tensor([512]), torch.arange(500, 570)):
        # It may read from the start of the block that has the first visible key.
        block = blocks[len(positions) > 1]
        is_read = (slots >= (positions[0] - 99) // block * block) & (slots < 640)
        poisoned = [x.where(is_read[:, None], torch.nan) for x in (k, v)]
        q = torch.randn(6, len(positions), 32)
        torch.testing.assert_close(program(q, *poisoned, positions), function(q, k, v, positions))
    for positions in (torch.tensor([-1]), torch.tensor([5, -1, 1023])):  # -1 sees nothing
        assert_like_module(program, function, torch.randn(6, len(positions), 32), k, v, positions)


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "heads", "group"), [(AVX2, 3, 3), (AVX512, 2, 7), (NEON, 2, 2)])
def test_heads_that_share_keys_decode_together_each_under_its_own_mask(unit, heads, group):
    def function(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    q, (k, v) = torch.randn(1, heads * group, 1, 32), torch.randn(2, 1, heads, 512, 32)
    shown = torch.arange(512) <= torch.randint(512, (1, heads * group, 1, 1))
    with emulated(unit):
        program = compile_and_check(function, q, k, v, shown)
    assert f"one query of {group} heads" in dispatches(program)[0].schedule[0]
