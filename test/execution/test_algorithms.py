"""Operators that have an algorithm of their own: phases, butterflies, and products of doubles."""

import warnings

import pytest
import torch
from torch import nn

import tilewright as tw
from support import (
    DYNAMIC,
    assert_like_eager,
    assert_like_module,
    dispatches,
    fenced,
    generators,
    kinds,
)
from together import compiled, example

slow = pytest.mark.slow

TRANSPOSED = {
    "vocoder": (lambda: nn.ConvTranspose1d(24, 20, 16, 8, 4), (2, 24, 19)),
    "uneven phases": (lambda: nn.ConvTranspose2d(6, 10, (3, 5), (2, 3), 1, 1, 2), (1, 6, 7, 9)),
    "gaps": (lambda: nn.ConvTranspose2d(5, 3, (2, 3), (3, 2), dilation=(1, 2)), (2, 5, 6, 4)),
    "volume": (lambda: nn.ConvTranspose3d(16, 8, 2, 2), (1, 16, 3, 4, 5)),
}


def of_any_length(name):
    make, shape = TRANSPOSED[name]
    return example(make(), shape, dynamic=({len(shape) - 1: DYNAMIC},))


@slow
@pytest.mark.parametrize("name", TRANSPOSED)
@compiled(of_any_length)
def test_a_transposed_convolution_of_any_length(name, case):
    _, shape = TRANSPOSED[name]
    for length in (shape[-1], 2, 37):
        assert_like_module(case.program, case.entry.model, torch.randn(*shape[:-1], length))


@slow
@compiled(lambda: example(nn.ConvTranspose1d(32, 16, 16, 8, 4), (1, 32, 100)))
def test_a_transposed_convolution_multiplies_no_zeros(case):
    """Its 8 phases of 16 features each sum 2 taps of 32 channels, for the input's positions."""
    (product,) = (each.name for each in dispatches(case.program) if "convolution" in each.name)
    assert "_101x128x64_" in product


@slow
def test_doubles_are_multiplied_on_a_register_tile_and_never_rounded():
    weight = torch.randn(70, 53, dtype=torch.float64)

    def function(a, b):
        return (a @ weight).tanh() @ b

    a, b = torch.randn(9, 70).double(), torch.randn(53, 37).double()
    with warnings.catch_warnings(action="ignore"):  # of a CPU without bf16
        program = tw.compile(function, (a, b), None, ({0: DYNAMIC}, None), precision="bf16")
    assert set(generators(program)) == {"tilewright"}
    assert {each.work.products_per_lane for each in dispatches(program)} == {0.5}
    for rows in (1, 9, 131):
        assert_like_eager(program, function, fenced(torch.randn(rows, 70).double()), fenced(b))


def spectrum(x):
    return torch.view_as_real(torch.fft.rfft2(x))


@compiled(lambda: example(spectrum, (2, 21, 80), dynamic=({0: DYNAMIC},)))
def test_a_fourier_transform_runs_by_butterflies(case):
    program = case.program
    assert "fourier" in kinds(program)
    assert "mmt4d" not in kinds(program)
    for count in (1, 5):
        assert_like_eager(program, spectrum, fenced(torch.randn(count, 21, 80)))


@slow
def test_a_fourier_transform_on_a_gpu(gpu):
    x = torch.randn(2, 21, 80)
    assert_like_eager(tw.compile(spectrum, (x,), target=gpu), spectrum, x)
