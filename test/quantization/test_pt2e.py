"""Models that torchao's quantizers have converted."""

import pytest
import torch
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import tilewright as tw
from quantized_models import Residual, mlp
from support import dispatches


def converted(model, x, **settings):
    config = x86.get_default_x86_inductor_quantization_config(**settings)
    quantizer = x86.X86InductorQuantizer().set_global(config)
    prepared = prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)
    prepared(x)
    return convert_pt2e(prepared)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "shape", "settings", "kernels"),
    [
        (mlp(50, 70, 20), (9, 50), {}, 2),
        (mlp(50, 70, 20), (9, 50), {"is_dynamic": True}, 2),
        (Residual(), (2, 3, 20, 20), {}, 4),
    ],
    ids=["static", "dynamic", "convolutions"],
)
def test_its_layers_multiply_its_own_integers(model, shape, settings, kernels):
    quantized, x = converted(model, torch.randn(shape), **settings), torch.randn(shape)
    program = tw.compile(quantized, (x,))
    assert sum(each.name.endswith("i8i8") for each in dispatches(program)) == kernels
    expected = quantized(x)
    step = float(expected.max() - expected.min()) / 255
    torch.testing.assert_close(program(x), expected, rtol=0, atol=step)
