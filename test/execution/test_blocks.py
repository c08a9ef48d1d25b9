"""Whole blocks of the usual networks: what they fuse into, and that they stay right."""

import pytest
import torch
import torch.nn.functional as F
from blocks import DecoderBlock, EncoderBlock, ResNetStage
from torch import nn

import tilewright as tw
from support import DYNAMIC, assert_like_module, dispatches, kinds
from together import compiled, example

pytestmark = pytest.mark.slow


def three_times(block):
    model = nn.Sequential(block(), block(), block())
    return example(model, (2, 21, 64), dynamic=({0: DYNAMIC, 1: DYNAMIC},))


@pytest.mark.parametrize("block", [EncoderBlock, DecoderBlock])
@compiled(three_times)
def test_identical_layers_share_their_kernels(block, case):
    program, model, (x,) = case.program, case.entry.model, case.entry.args
    names = [each.name for each in dispatches(program)]
    assert len(set(names)) <= len(names) // 3 + 2
    assert not any(each.reason for each in dispatches(program))
    for each in (x, torch.randn(1, 1, 64), torch.randn(3, 90, 64)):
        assert_like_module(program, model, each)


@compiled(lambda: example(ResNetStage().eval(), (2, 3, 45, 50)))
def test_a_resnet_stage(case):
    case.check_module()


def gated(dtype):
    gate, up = (nn.Linear(700, 90, dtype=dtype) for _ in range(2))
    x = torch.ones(3, 700, dtype=dtype)
    return example(lambda x: F.silu(gate(x)) * up(x), x, dynamic=({0: DYNAMIC},))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@compiled(gated)
def test_a_gate_and_what_it_lets_through_are_one_kernel(dtype, case):
    assert kinds(case.program) == ["mmt4d"]
    tolerance = max(1e-5, 2 * torch.finfo(dtype).eps)
    for rows in (1, 20, 700):
        x = torch.randn(rows, 700, dtype=dtype)
        assert_like_module(case.program, case.entry.model, x, tolerance=tolerance)


def with_one_weight_twice():
    weight = torch.randn(20, 20)
    return example(lambda x: F.linear((F.linear(x, weight) * 3).relu(), weight), (5, 20))


@compiled(with_one_weight_twice)
def test_a_weight_with_two_users_is_not_scaled_for_one(case):
    case.check_module()


def test_results_of_many_dynamic_sizes_share_their_buffers(tmp_path):
    model = nn.Sequential(*(nn.Conv2d(4 + step, 5 + step, 2) for step in range(8)))
    shapes = (dict.fromkeys((0, 2, 3), DYNAMIC),)
    program = tw.compile(model, (torch.ones(2, 4, 20, 21),), None, shapes, dump_dir=tmp_path)
    assert next(tmp_path.glob("*-kernels.mlir")).read_text().count("-> tensor<?xi8>") == 7
    for shape in [(1, 4, 9, 30), (3, 4, 40, 12), (0, 4, 10, 10)]:
        assert_like_module(program, model, torch.randn(shape))
