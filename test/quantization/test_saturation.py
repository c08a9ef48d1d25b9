"""Only a file for an x86 CPU without VNNI limits its weights, so that no 16-bit sum saturates."""

import numpy as np
import pytest
import torch

import tilewright as tw
from emulation import emulated
from quantized_models import after_quantize, error_of, mlp, stored
from tilewright.targets.table import AVX2, AVX2_VNNI
from tilewright.weights.channels import narrow_terms, quantize_features
from tilewright.weights.statistics import Moments


def rounded_for(target):
    torch.manual_seed(0)
    model = mlp(64, 32)
    _, weights = after_quantize(model, (torch.ones(4, 64),), target=target, precision="int8")
    (integers,), (scales,) = stored(weights, ".int8"), stored(weights, ".scales")
    return integers, error_of(integers * scales[:, None], model[0].weight)


@pytest.mark.parametrize("target", ["znver4", "neoverse-v2", "cuda:sm_80"])
def test_other_targets_get_the_whole_range_of_a_byte(target):
    (whole, error), (limited, limited_error) = map(rounded_for, (target, "znver4,x86-64-v3"))
    assert (whole.abs().amax(1) == 127).all()
    assert narrow_terms(limited.numpy()) == 4
    assert error < limited_error / 2


def test_compensated_rounding_keeps_to_either_range():
    weights, inputs = torch.randn(32, 1, 64).numpy(), (torch.randn(99, 8) @ torch.randn(8, 64))
    moments = Moments([(inputs.T @ inputs / 99).numpy()], 99)
    limited, whole = (quantize_features(weights, x, moments) for x in (True, False))
    assert narrow_terms(limited[0]) == 4 and narrow_terms(whole[0]) == 0
    errors = [np.abs(x * scales[:, None, None] - weights).max() for x, scales in (whole, limited)]
    assert errors[0] < errors[1]


@pytest.mark.slow
def test_results_are_closer_with_vnni_and_right_without():
    """The last rows make each byte 255 where a feature's weight is positive, and else 0."""
    model = mlp(64, 32)
    x = torch.cat([torch.randn(99, 64), (model[0].weight > 0).float()])
    errors = []
    for unit in (AVX2_VNNI, AVX2):
        with emulated(unit):
            result = tw.compile(model, (x,), precision="int8")(x)
        assert error_of(result[99:].diag(), model(x)[99:].diag()) < 0.01
        errors.append(error_of(result[:99], model(x)[:99]))
    assert errors[0] < 0.7 * errors[1] < 0.02
