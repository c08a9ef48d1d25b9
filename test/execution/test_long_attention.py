"""Attention whose keys are split into parts, or are looked up and decoded as they are read."""

import pytest
import torch
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as attend

import tilewright as tw
from support import assert_like_eager, compile_and_check, reference_bodies


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.slow)])
def target(request):
    return "host" if request.param == "host" else request.getfixturevalue("gpu")


def names(program):
    return [
        each.name.split("_dispatch_")[1].partition("_")[2] for each in program.manifest.dispatches
    ]


def shared_heads(q, k, v, mask):
    return attend(q, k, v, mask, enable_gqa=True).tanh()


def hiding(dtype):
    """The rows see a window inside one part, keys in all parts, and nothing."""
    seen = torch.zeros(3, 1, 1, 1024, dtype=torch.bool)
    seen[0, ..., 300:333], seen[1, ..., ::7] = True, True
    return seen if dtype == torch.bool else torch.randn(seen.shape).where(seen, -torch.inf)


@pytest.mark.exhaustive(but="bool")
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=["bool", "bias"])
def test_the_keys_of_a_single_query_are_split(dtype, target):
    q, k, v = torch.randn(3, 6, 1, 20), torch.randn(3, 2, 1024, 20), torch.randn(3, 2, 1024, 16)
    program = compile_and_check(shared_heads, q, k, v, hiding(dtype), target=target)
    assert [x for x in names(program) if "attention" in x] == ["attention_72x1x256x20_f32"]


def hidden_in_two_ways(like):
    """The first 300 keys then get equal weights, although their two parts are unequal."""
    lowest = like.new_full((1, 1024), torch.finfo(like.dtype).min)
    return lowest.where(torch.arange(1024) < 300, -torch.inf)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "model",
    [
        lambda q, k, v: attend(q, k, k),
        lambda q, k, v: attend(q, k, v, is_causal=True),
        lambda q, k, v: attend(q[0, 0], k[0, 0], v[0, 0]),
        lambda q, k, v: attend(q, k, v, torch.arange(1024)[None] > 700).transpose(1, 3) + 1,
        lambda q, k, v: attend(q, k, v, q.new_full((1, 1024), torch.finfo(q.dtype).min)),
        lambda q, k, v: attend(q, k, v, hidden_in_two_ways(q)),
    ],
)
def test_other_single_queries(model, target):
    args = torch.randn(2, 2, 1, 16), *torch.randn(2, 2, 2, 1024, 16)
    compile_and_check(model, *args, target=target)


@pytest.mark.exhaustive
def test_a_single_query_in_bf16(target):
    args = torch.randn(2, 1, 16).bfloat16(), *torch.randn(2, 2, 1024, 16).bfloat16()
    compile_and_check(attend, *args, target=target)


def looked_up(q, keys, scales, values, slots):
    k = (keys[slots].to(q) * scales[slots]).transpose(1, 2)
    return attend(q, k, values[slots].to(q).transpose(1, 2), enable_gqa=True)


@pytest.mark.exhaustive(but="20-24")
@pytest.mark.parametrize(("depth", "width"), [(20, 24), (32, 32), (1, 1)])
def test_keys_are_looked_up_and_decoded_in_the_kernel(depth, width, target):
    def inputs(queries, keys):
        stored = torch.randint(-127, 128, (90, 2, depth), dtype=torch.int8)
        scales, values = torch.rand(90, 2, 1) / 127, torch.randn(90, 2, width).half()
        slots = torch.randint(-90, 90, (3, keys))
        return torch.randn(3, 4, queries, depth), stored, scales, values, slots

    shapes = {2: Dim("queries")}, None, None, None, {1: Dim("keys", min=1)}
    program = tw.compile(looked_up, inputs(5, 7), dynamic_shapes=shapes, target=target)
    assert depth == 1 or [x for x in names(program) if x.endswith("f32")] == [
        f"attention_12xDxDx{depth}_f32"
    ]
    for sizes in ((1, 1), (1, 300), (13, 37), (70, 530)):
        assert_like_eager(program, looked_up, *inputs(*sizes))
    if target == "host":
        with reference_bodies():
            oracle = tw.compile(looked_up, inputs(5, 7), dynamic_shapes=shapes)
        assert_like_eager(oracle, looked_up, *inputs(3, 9))
