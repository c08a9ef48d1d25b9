"""Models that torchao's quantizers have converted."""

import pytest
import torch
import torch.nn.functional as F
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import tilewright as tw
from quantized_models import (
    OPERATORS,
    Attending,
    Residual,
    after_quantize,
    dequantized,
    mlp,
    stored,
)
from support import dispatches


def converted(model, x, **settings):
    config = x86.get_default_x86_inductor_quantization_config(**settings)
    quantizer = x86.X86InductorQuantizer().set_global(config)
    prepared = prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)
    prepared(x)
    return convert_pt2e(prepared)


def own_parameters(quantized):
    """Each weight's integers and scales, and the fixed scale of the first input, if it has one."""
    nodes = [x for x in quantized.graph.nodes if "dequantize" in str(x.target)]
    weights = [x for x in nodes if "per_channel" in str(x.target)]
    integers, scales = ([getattr(quantized, x.args[at].target) for x in weights] for at in (0, 1))
    scale = next(x for x in nodes if x not in weights).args[1]
    return integers, scales, scale if isinstance(scale, float) else 1


CASES = {
    "static": (lambda: mlp(50, 70, 20), (9, 50), {}, 2),
    "dynamic": (lambda: mlp(50, 70, 20), (9, 50), {"is_dynamic": True}, 2),
    "convolutions": (Residual, (2, 3, 20, 20), {}, 4),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_its_layers_multiply_its_own_integers(name):
    make, shape, settings, kernels = CASES[name]
    quantized, x = converted(make(), torch.randn(shape), **settings), torch.randn(shape)
    program = tw.compile(quantized, (x,))
    assert sum(each.name.endswith("i8i8") for each in dispatches(program)) == kernels
    expected = quantized(x)
    step = float(expected.max() - expected.min()) / 255
    torch.testing.assert_close(program(x), expected, rtol=0, atol=step)


@pytest.mark.parametrize("is_dynamic", [True, False])
def test_the_stored_scales_are_exactly_its_own(is_dynamic):
    """The three layers are merged on the way. A fixed scale of their input joins the weight's."""
    x = torch.randn(1, 9, 32)
    quantized = converted(Attending(), x, is_dynamic=is_dynamic)
    integers, scales, input_scale = own_parameters(quantized)
    _, weights = after_quantize(quantized, (x,))
    assert torch.equal(*stored(weights, ".int8"), torch.cat(integers))
    assert torch.equal(*stored(weights, ".scales"), torch.cat(scales) * input_scale)


def test_scales_that_the_values_would_not_reveal_survive_views():
    """All the integers are even and small, so coarser scales would give the same floats."""
    integers, scales = torch.randint(-9, 9, (16, 32), dtype=torch.int8) * 2, torch.rand(16)
    zeros = torch.randint(-5, 5, (16,))

    def layer(x):
        settings = 0, -128, 127, torch.int8
        weight = OPERATORS.dequantize_per_channel(integers, scales, zeros, *settings)
        return dequantized(x) @ weight.t().contiguous()

    _, weights = after_quantize(layer, (torch.ones(4, 32, dtype=torch.uint8),))
    assert torch.equal(*stored(weights, ".scales"), scales)
    assert torch.equal(*stored(weights, ".int8"), integers - zeros[:, None])


def test_only_a_weight_with_a_scale_for_each_feature_multiplies_integers():
    integers, scales = torch.randint(-99, 99, (32, 32), dtype=torch.int8), torch.rand(32) + 1
    filters = torch.randint(-99, 99, (32, 8, 2), dtype=torch.int8)

    def layers(x):
        along_k = OPERATORS.dequantize_per_channel(integers, scales, None, 1, -128, 127, torch.int8)
        x = dequantized(x)
        spread = F.conv_transpose1d(x.T[None], dequantized(filters, 0.5), stride=2)
        return F.linear(x, along_k), F.linear(x, integers.float() * 0.5), spread

    records, _ = after_quantize(layers, (torch.ones(9, 32, dtype=torch.uint8),))
    assert len(records) == 1
