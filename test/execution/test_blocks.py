"""Whole blocks of the usual networks: what they fuse into, and that they stay right."""

import pytest
import torch
import torch.nn.functional as F
from blocks import DecoderBlock, EncoderBlock, ResNetStage
from torch import nn

import tilewright as tw
from support import DYNAMIC, assert_like_module, dispatches, kinds

pytestmark = pytest.mark.slow


@pytest.mark.exhaustive(but="Decoder")
@pytest.mark.parametrize("block", [EncoderBlock, DecoderBlock])
def test_identical_layers_share_their_kernels(block):
    model, x = nn.Sequential(block(), block(), block()), torch.randn(2, 21, 64)
    program = tw.compile(model, (x,), None, ({0: DYNAMIC, 1: DYNAMIC},))
    names = [each.name for each in dispatches(program)]
    assert len(set(names)) <= len(names) // 3 + 2
    assert not any(each.reason for each in dispatches(program))
    for each in (x, torch.randn(1, 1, 64), torch.randn(3, 90, 64)):
        assert_like_module(program, model, each)


def test_a_resnet_stage():
    model, x = ResNetStage().eval(), torch.randn(2, 3, 45, 50)
    assert_like_module(tw.compile(model, (x,)), model, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_gate_and_what_it_lets_through_are_one_kernel(dtype):
    gate, up = (nn.Linear(700, 90, dtype=dtype) for _ in range(2))

    def function(x):
        return F.silu(gate(x)) * up(x)

    program = tw.compile(function, (torch.ones(3, 700, dtype=dtype),), None, ({0: DYNAMIC},))
    assert kinds(program) == ["mmt4d"]
    for rows in (1, 20, 700):
        tolerance = max(1e-5, 2 * torch.finfo(dtype).eps)
        assert_like_module(
            program, function, torch.randn(rows, 700, dtype=dtype), tolerance=tolerance
        )


def test_a_weight_with_two_users_is_not_scaled_for_one():
    weight = torch.randn(20, 20)

    def function(x):
        return F.linear((F.linear(x, weight) * 3).relu(), weight)

    x = torch.randn(5, 20)
    assert_like_module(tw.compile(function, (x,)), function, x)


def test_results_of_many_dynamic_sizes_share_their_buffers(tmp_path):
    model = nn.Sequential(*(nn.Conv2d(4 + step, 5 + step, 2) for step in range(8)))
    shapes = (dict.fromkeys((0, 2, 3), DYNAMIC),)
    program = tw.compile(model, (torch.ones(2, 4, 20, 21),), None, shapes, dump_dir=tmp_path)
    assert (tmp_path / "7-kernels.mlir").read_text().count("-> tensor<?xi8>") == 7
    for shape in [(1, 4, 9, 30), (3, 4, 40, 12), (0, 4, 10, 10)]:
        assert_like_module(program, model, torch.randn(shape))
