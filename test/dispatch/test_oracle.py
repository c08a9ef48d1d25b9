"""A dispatch function is its kernel's reference: IREE compiles it, and the answers must agree."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from support import generators, reference_bodies


@pytest.mark.slow
def test_the_tiled_ir_computes_what_the_kernel_does():
    weight, bias = torch.randn(21, 13).half(), torch.randn(21)

    def model(x, y):
        return F.linear(x, weight.float(), bias).relu(), torch.einsum("bik,bjk->jbi", x, y)

    args = torch.randn(2, 9, 13), torch.randn(2, 19, 13)
    ours = tw.compile(model, args)
    with reference_bodies():
        reference = tw.compile(model, args)
    assert set(generators(ours)) == {"tilewright"}
    assert set(generators(reference)) == {"iree"}
    for a, b, expected in zip(ours(*args), reference(*args), model(*args), strict=True):
        np.testing.assert_allclose(a, expected, atol=1e-5)
        np.testing.assert_allclose(b, expected, atol=1e-5)
