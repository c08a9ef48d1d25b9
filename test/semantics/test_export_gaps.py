"""Programs that `torch.export` traces wrongly or not at all, and that compile or say what to do."""

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed  # registers PT2E's operators
import torch.nn.functional as F
import transformers
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import tilewright as tw
from support import DYNAMIC, reference_bodies
from tilewright.frontend.export import export
from together import compiled

pytestmark = pytest.mark.slow

Q = torch.ops.quantized_decomposed


def while_loop_writes_captured(x, tally):
    def body(i, h):
        tally.add_(h)
        return i + 1, h * 0.5 + tally

    return torch.while_loop(lambda i, h: i < 3, body, (torch.tensor(0), x))[1]


def branch_in_loop_writes_captured(x, tally):
    def add(h):
        tally[1:].add_(h[1:])
        return h * 2

    def body(i, h):
        return i + 1, torch.cond(i != 1, add, lambda h: h + tally, (h,)) + x

    return torch.while_loop(lambda i, h: i < 3, body, (torch.tensor(0), x + 1))[1] + tally


@pytest.mark.parametrize("function", [while_loop_writes_captured, branch_in_loop_writes_captured])
@compiled(lambda function: tw.Entry(function, (torch.ones(4), torch.ones(4))))
def test_a_region_writes_to_a_tensor_from_outside_it(function, program):
    ours, eager = (list(each) for each in torch.randn(2, 4).repeat(2, 1, 1))
    with torch.no_grad():
        expected = function(*(eager := [each.clone() for each in eager]))
    torch.testing.assert_close([program(*ours), *ours], [expected, *eager])


def test_a_write_in_the_condition_of_a_loop_is_refused():
    def function(x, count):
        return torch.while_loop(lambda h: count.add_(1) < 3, lambda h: (h * 2,), (x,))

    with pytest.raises(tw.CompileError, match="have the body return the new value"):
        tw.compile(function, (torch.ones(4), torch.tensor(0)))


class Corner(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(6, 8))

    def forward(self, block):
        self.rows[: block.shape[0], : block.shape[1]] = block
        return self.rows.sum(0)


def test_buffer_corner_up_to_full_width():
    program = tw.compile(Corner(), (torch.ones(3, 4),), None, ({0: DYNAMIC, 1: DYNAMIC},))
    eager = Corner()
    for block in map(torch.randn, [(6, 2), (2, 8), (6, 8), (1, 1)]):
        torch.testing.assert_close(program(block), eager(block))


def test_pt2e_per_token_and_group():
    weight, scales = torch.randint(-8, 8, (16, 64), dtype=torch.int8), torch.rand(16, 2) / 8
    zeros, octets, nibbles = torch.ones(16, 2), (-128, 127, torch.int8), (-8, 7, torch.int8, 32)

    def function(x):
        scale, zero = Q.choose_qparams_per_token_asymmetric(x, torch.int8)
        steps = Q.quantize_per_token(x, scale, zero, *octets)
        rounded = Q.dequantize_per_token(steps, scale, zero, *octets, torch.float32)
        filters = Q.dequantize_per_channel_group(weight, scales, zeros, *nibbles, torch.float32)
        grouped = Q.quantize_per_channel_group(x, scales[:3], zeros[:3], *nibbles)
        return (
            F.linear(rounded, filters),
            Q.dequantize_per_channel_group(grouped, scales[:3], None, *nibbles, torch.float32),
            Q.choose_qparams_per_token(x, torch.int8),
            Q.choose_qparams_symmetric.tensor(x, -128, 127, 1e-7, torch.int8),
        )

    x = torch.randn(3, 64)
    torch.testing.assert_close(tw.compile(function, (x,))(x), function(x), rtol=1e-5, atol=1e-5)


@compiled(
    lambda: tw.Entry(torch.masked_select, (torch.ones(3, 1), torch.ones(3, 4, dtype=torch.bool)))
)
def test_a_mask_stretches_what_it_selects_from(program):
    x, mask = torch.randn(3, 1), torch.arange(12).view(3, 4) != 5
    assert torch.equal(program(x, mask), x.masked_select(mask))


def test_lstm_packed_lengths_says_what_to_do():
    lstm = nn.LSTM(4, 5, batch_first=True, bidirectional=True)

    def function(x, lengths):
        return lstm(nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))[1]

    with pytest.raises(tw.CompileError, match=r"gaps.py:\d+: .*give the layer the padded batch"):
        tw.compile(function, (torch.ones(3, 6, 4), torch.tensor([4, 6, 2])))


def test_a_model_from_torchaos_quantize_says_what_to_do():
    quantize_(model := nn.Sequential(nn.Linear(32, 32)), Int8WeightOnlyConfig())
    x = torch.ones(2, 32)
    for source in ((model, (x,)), (torch.export.export(model, (x,)),)):
        with pytest.raises(tw.CompileError, match=r"weight' is of the class .*weights=\"int8\""):
            tw.compile(*source)


def test_hooks_that_a_first_call_installs_are_taken_out_again():
    sizes = {"depths": [1, 1], "hidden_sizes": [4, 8], "num_attention_heads": [1, 1]}
    config = transformers.SegformerConfig(num_encoder_blocks=2, decoder_hidden_size=4, **sizes)
    model, x = (
        transformers.SegformerForSemanticSegmentation(config).eval(),
        torch.randn(1, 3, 32, 32),
    )
    traced = export(model, (x,), {}, None).module()
    assert not any(each._forward_hooks for each in model.modules())
    torch.testing.assert_close(traced(x).logits, model(x).logits)


@pytest.mark.parametrize("by_iree", [False, True])
def test_any_byte_but_zero_is_true(by_iree):
    def function(mask, x):
        return mask.sum(), x.where(mask, 0), ~mask, mask.clone()

    mask, x = np.tile(np.uint8([2, 0, 254, 1, 128]), 9), torch.randn(45)
    with reference_bodies() if by_iree else torch.no_grad():
        program = tw.compile(function, (x > 0, x))
    expected = function(torch.from_numpy(mask != 0), x)
    torch.testing.assert_close(program(torch.from_numpy(mask.view(bool)), x), expected)


@compiled(
    lambda: tw.Entry(
        lambda x, w: F.conv_transpose1d(x, w, stride=2), (torch.ones(1, 1, 3), torch.ones(1, 1, 2))
    )
)
def test_a_transposed_convolution_refuses_a_weight_that_is_not_finite(program):
    x, weight = torch.ones(1, 1, 3), torch.tensor([[[1, torch.inf]]])
    with pytest.raises(tw.CompileError, match="infinite or NaN"):
        tw.compile(lambda x: F.conv_transpose1d(x, weight, stride=2), (x,))
    assert program(x, torch.ones(1, 1, 2)).tolist() == [[[1] * 6]]
    with pytest.raises(tw.RunError, match="infinite or NaN"):
        program(x, weight)
