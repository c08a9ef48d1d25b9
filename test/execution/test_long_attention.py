"""Attention whose keys are split into parts, or are looked up and decoded as they are read."""

import pytest
import torch
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as attend

from support import assert_like_eager, exhaustive, reference_bodies
from together import example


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
    """Returns a mask whose rows see a window inside one part, keys in all parts, and nothing."""
    seen = torch.zeros(3, 1, 1, 1024, dtype=torch.bool)
    seen[0, ..., 300:333], seen[1, ..., ::7] = True, True
    return seen if dtype == torch.bool else torch.randn(seen.shape).where(seen, -torch.inf)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=["bool", "bias"])
def test_the_keys_of_a_single_query_are_split(dtype, target, together):
    def entry(dtype):
        shapes = (3, 6, 1, 20), (3, 2, 1024, 20), (3, 2, 1024, 16)
        return example(shared_heads, *shapes, hiding(dtype))

    program = together(entry, target=target).check()
    assert [x for x in names(program) if "attention" in x] == ["attention_72x1x256x20_f32"]


def hidden_in_two_ways(like):
    """Returns a mask that weights the first 300 keys equally, although they lie in two parts."""
    lowest = like.new_full((1, 1024), torch.finfo(like.dtype).min)
    return lowest.where(torch.arange(1024) < 300, -torch.inf)


SINGLE_QUERIES = {
    "keys as values": lambda q, k, v: attend(q, k, k),
    "causal": lambda q, k, v: attend(q, k, v, is_causal=True),
    "no batch": lambda q, k, v: attend(q[0, 0], k[0, 0], v[0, 0]),
    "transposed": lambda q, k, v: (
        attend(q, k, v, torch.arange(1024)[None] > 700).transpose(1, 3) + 1
    ),
    "all lowest": lambda q, k, v: attend(q, k, v, q.new_full((1, 1024), torch.finfo(q.dtype).min)),
    "hidden in two ways": lambda q, k, v: attend(q, k, v, hidden_in_two_ways(q)),
}


def single_query(name):
    if name == "bf16":
        return example(
            attend, torch.randn(2, 1, 16).bfloat16(), *torch.randn(2, 2, 1024, 16).bfloat16()
        )
    return example(SINGLE_QUERIES[name], (2, 2, 1, 16), *[(2, 2, 1024, 16)] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SINGLE_QUERIES, "bf16"])
def test_other_single_queries(name, target, together):
    together(single_query, target=target).check()


def looked_up(q, keys, scales, values, slots):
    k = (keys[slots].to(q) * scales[slots]).transpose(1, 2)
    return attend(q, k, values[slots].to(q).transpose(1, 2), enable_gqa=True)


def stored_inputs(depth, width, queries, keys):
    stored = torch.randint(-127, 128, (90, 2, depth), dtype=torch.int8)
    scales, values = torch.rand(90, 2, 1) / 127, torch.randn(90, 2, width).half()
    slots = torch.randint(-90, 90, (3, keys))
    return torch.randn(3, 4, queries, depth), stored, scales, values, slots


def lookup(depth, width):
    shapes = {2: Dim("queries")}, None, None, None, {1: Dim("keys", min=1)}
    return example(looked_up, *stored_inputs(depth, width, 5, 7), dynamic=shapes)


@pytest.mark.slow
@pytest.mark.parametrize(("depth", "width"), [(20, 24), *exhaustive((32, 32), (1, 1))])
def test_keys_are_looked_up_and_decoded_in_the_kernel(depth, width, target, together):
    program = together(lookup, target=target).program
    assert depth == 1 or [x for x in names(program) if x.endswith("f32")] == [
        f"attention_12xDxDx{depth}_f32"
    ]
    for sizes in ((1, 1), (1, 300), (13, 37), (70, 530)):
        assert_like_eager(program, looked_up, *stored_inputs(depth, width, *sizes))
    if target == "host":
        with reference_bodies():
            oracle = together(lookup).program
        assert_like_eager(oracle, looked_up, *stored_inputs(depth, width, 3, 9))
