"""Attention skips masked keys, unless a NaN or a huge number would reach eager PyTorch's result."""

import math
import pickle

import pytest
import torch
import transformers
from torch.nn import functional as F

import tilewright as tw
from cached_decoder import Decoder, built_in, step
from support import DYNAMIC, assert_like_module, dispatches, kinds
from tilewright.codegen.cpu import extremes
from together import compiled, example

pytestmark = pytest.mark.slow

KEYS = 300
LARGEST = torch.finfo(torch.float32).max


def filled(q, k, v, hidden):
    return (q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1) @ v


def added(q, k, v, hidden):
    return (q @ k.mT + torch.where(hidden, -math.inf, 0)).softmax(-1) @ v.mT.contiguous().mT


def built_in_added(q, k, v, hidden):
    return F.scaled_dot_product_attention(q, k, v, torch.where(hidden, -LARGEST, 0))


def with_hidden_keys(function):
    """Returns an entry whose last query sees no key, and whose others see the first 20."""
    q, (k, v) = torch.rand(6, 30, 20) + 1, torch.randn(2, 6, KEYS, 20)
    hidden = torch.arange(KEYS) >= torch.tensor([[20]] * 29 + [[0]])
    return example(function, q, k, v, hidden, dynamic=({1: DYNAMIC}, None, None, {0: DYNAMIC}))


def assert_reaches_the_results(case):
    """Puts a different extreme value into each head, and compares with eager PyTorch."""
    program, function, (q, k, v, hidden) = case.program, case.entry.model, case.entry.args
    assert kinds(program) == ["attention"]
    k[0, 200, 3], v[1, -1, -1], k[2, 250], k[3, 250] = math.nan, math.inf, LARGEST, -math.inf
    q[4, -1, 0] = math.nan
    assert function(q, k, v, hidden)[1, :-1, -1].isnan().all()
    for rows in (slice(None), slice(1), slice(-1, None)):
        assert_like_module(program, function, q[:, rows].contiguous(), k, v, hidden[rows])


@pytest.mark.parametrize("function", [built_in, built_in_added, filled, added])
@compiled(with_hidden_keys)
def test_an_extreme_key_that_is_masked_reaches_the_results(function, case):
    assert_reaches_the_results(case)


@pytest.mark.parametrize("function", [built_in, filled])
def test_it_reaches_them_on_a_gpu_too(gpu, function, together):
    assert_reaches_the_results(together(with_hidden_keys, target=gpu))


def test_many_queries_skip_the_masked_keys_if_their_search_finds_nothing(monkeypatch):
    """Here the search finds only a NaN, so that an infinity shows which values are multiplied."""
    monkeypatch.setattr(extremes, "_EXTREME_BITS", 0x7F800001)
    q, (k, v) = torch.randn(30, 20), torch.randn(2, KEYS, 20)
    args = q, k, v, torch.arange(KEYS)[None] >= 20
    program, expected = tw.compile(built_in, args), built_in(*args)
    v[-1] = math.inf
    torch.testing.assert_close(program(*args), expected)


def biased(q, k, bias, mask):
    return ((q @ k.mT + bias) / 4 + mask).softmax(-1) @ k


@compiled(lambda: example(biased, (9, 16), (KEYS, 16), (9, KEYS), (KEYS,)))
def test_a_nan_in_a_bias_under_the_mask_reaches_the_results(case):
    q, k, bias, _ = case.entry.args
    args = q, k, bias, torch.where(torch.arange(KEYS) < 20, 0, -math.inf)
    bias[4, -1] = math.nan
    assert biased(*args).isnan().any()
    assert_like_module(case.program, biased, *args)


def without_low_scores(q, k):
    scores = q @ k.mT
    return scores.masked_fill(scores < -1, -math.inf).softmax(-1) @ k


@compiled(lambda: example(without_low_scores, (9, 16), (KEYS, 16)))
def test_a_mask_that_depends_on_the_scores_hides_no_block(case):
    program = case.check_module()
    assert kinds(program) == ["attention"] and "skipping" not in dispatches(program)[0].schedule[0]


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@compiled(lambda: example(causal, *[(1, 1, 1200, 8)] * 3))
def test_is_causal_skips_masked_keys_as_pytorchs_kernel_does(case):
    program, (q, k, v) = case.program, case.entry.args
    v[..., -1, :] = math.nan
    torch.testing.assert_close(program(q, k, v)[..., :64, :], causal(q, k, v)[..., :64, :])


def assert_skips(program, args):
    """Fills the last slot of the values with NaN, behind the back of the cache's guard."""
    program.reset()
    clean = program(*args)
    poisoned = torch.zeros(program.signature.state[1].shape)
    poisoned[:, -1] = math.nan
    program._runner.write(1, poisoned.numpy())
    assert torch.equal(program(*args), clean)


def assert_guards_its_cache(attend, target, queries):
    program = tw.compile(Decoder(attend), step(0, 1, queries), target=target)
    assert not program.manifest.copied_state
    assert_skips(program, step(0, 1, queries))
    for fault in [{"k": math.nan}, {"k": LARGEST}, {"v": math.inf}, {"q": math.nan}]:
        model = Decoder(attend)
        program.reset()
        for slot, end, faults in [(0, 1, {}), (900, 0 if "q" in fault else 1, fault), (1, 2, {})]:
            args = step(slot, end, queries, **faults)
            args[0].mul_(100)
            assert_like_module(program, model, *args)
    assert_skips(program, step(0, 1, queries))


@pytest.mark.parametrize(("attend", "queries"), [(built_in, 1), (built_in, 20), (filled, 1)])
def test_a_cache_in_the_state_is_skipped_until_it_takes_an_extreme_value(attend, queries):
    assert_guards_its_cache(attend, "host", queries)


@pytest.mark.parametrize("queries", [1, 20])
def test_a_cache_is_guarded_on_a_gpu_too(gpu, queries):
    assert_guards_its_cache(built_in, gpu, queries)


def test_the_guard_sees_other_entry_points_and_survives_a_copy():
    model, args = Decoder(first=1.0, dtype=torch.bfloat16), step(0, 1)
    entries = {"main": tw.Entry(model, args), "store": tw.Entry(model.store, args[1:4])}
    program = tw.compile(entries)
    assert program.signature.state[-1].name == "(largest cached value)"
    assert program(*args).isfinite().all()
    program["store"](*step(900, 0, v=math.nan)[1:4])
    assert pickle.loads(pickle.dumps(program))(*args)[..., 0].isnan().all()


def test_the_guard_sees_values_that_are_written_after_the_softmax_and_read_from_pages():
    class Late(Decoder):
        def forward(self, q, k, v, slot, end):
            pages = torch.arange(KEYS).flip(0)
            scores = (q @ self.keys.mT).masked_fill(torch.arange(KEYS) >= end[:, None], -math.inf)
            weights = scores.softmax(-1)
            self.values[:, slot] = v
            return weights @ self.values[:, pages]

    program = tw.compile(model := Late(slots=KEYS), step(0, 1))
    assert "skipping" in dispatches(program)[-1].schedule[0]
    for args in (step(KEYS - 1, 1), step(0, 1, v=math.nan)):
        assert_like_module(program, model, *args)


@pytest.mark.parametrize("attend", [built_in, filled])
def test_a_cache_that_starts_with_a_nan_is_read_whole(attend):
    model, args = Decoder(attend, slots=KEYS), step(0, 1)
    model.values[:, 100:] = math.nan
    assert tw.compile(model, args)(*args).isnan().all() and model(*args).isnan().all()


def test_a_program_on_two_devices_reads_its_cache_whole(gpu):
    class Headed(Decoder):
        def forward(self, *args):
            return self.head(super().forward(*args))

    model, args = Headed(slots=KEYS), step(KEYS - 1, 1, v=math.nan)
    model.head = torch.nn.Linear(16, 16)
    program = tw.compile(model, args, target=gpu, place={"head": "host"})
    assert program(*args).isnan().all() and model(*args).isnan().all()


def test_a_guarded_decoder_can_draw_random_numbers():
    def attend(*args):
        return built_in(*args) + torch.rand(16)

    program = tw.compile(Decoder(attend, slots=KEYS), args := step(0, 1))
    assert len(program.signature.state) == 4
    program.seed(1)
    first, second = program(*args), program(*args)
    program.seed(1)
    assert torch.equal(program(*args), first) and not torch.equal(first, second)


def test_a_task_skips_the_masked_slots_of_its_cache_without_a_guard(tmp_path):
    """BLOOM's attention is written out by hand."""
    config = transformers.BloomConfig(vocab_size=32, hidden_size=32, n_layer=1, n_head=2)
    transformers.BloomForCausalLM(config).save_pretrained(tmp_path)
    program = tw.compile(f"hf:{tmp_path}", context=64)
    (attention,) = [x for x in program.manifest.dispatches if "attention" in x.name]
    assert all("skipping" in each for each in attention.schedule)
    assert all(each.shape for each in program.signature.state)
