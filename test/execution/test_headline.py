"""The job of samples/mmt.py at its full size."""

import subprocess
import sys

import mmt
import pytest
import torch

import tilewright as tw
from support import DYNAMIC, dispatches

pytestmark = pytest.mark.slow

K, N = 3200, 8640
ROWS = {0: DYNAMIC, 1: DYNAMIC}
# Prints how far a call's peak memory exceeds the size of its activations and its result.
MEASURE_MEMORY = f"""
import re, sys
import numpy as np
from tilewright_runtime import aligned_empty, load

def resident(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

program = load(sys.argv[1])
a, w = aligned_empty((int(sys.argv[2]), 128, {K}), "f4"), aligned_empty(({N}, {K}), "f2")
a[...], w[...] = 1, 1
before = resident("VmRSS")
result = program(a, w)
print(resident("VmHWM") - before - a.nbytes - result.nbytes)
"""


@pytest.fixture(scope="module")
def model():
    return mmt.ConstantMmt(N, K)


@pytest.fixture(scope="module")
def file(made_once):
    def fill(folder):
        args = torch.empty(4, 128, K), torch.empty(N, K, dtype=torch.float16)
        tw.compile(mmt.mmt, args, None, (ROWS, None)).save(folder / "mmt.vmfb")

    return made_once("headline", fill) / "mmt.vmfb"


@pytest.fixture(scope="module")
def products(model):
    """Activations for every path of the kernel, each with its product in float64."""
    sizes = [(1, 1), (3, 1), (1, 16), (1, 61), (2, 67), (0, 5), (2, 0)]
    counts = [batch * rows for batch, rows in sizes]
    activations = torch.randn(sum(counts), K)
    blocks = model.weights.data.split(256)  # all of the weights would take 220 MB in float64
    exact = torch.cat([activations.double() @ each.double().T for each in blocks], 1)
    parts = zip(sizes, activations.split(counts), exact.split(counts), strict=True)
    return [(x.view(*size, K), y.view(*size, N)) for size, x, y in parts]


def assert_right_on_every_path(call, products):
    for activations, expected in products:
        torch.testing.assert_close(call(activations).double(), expected, atol=2e-5, rtol=2e-6)


def test_weights_as_an_argument(file, model, products):
    program, weights = tw.load(file), model.weights.data
    assert_right_on_every_path(lambda activations: program(activations, weights), products)
    (dispatch,) = dispatches(program)
    assert dispatch.name == "mmt_dispatch_1_mmt4d_Dx8640x3200_f32f16"
    assert len(dispatch.schedule) == 3


def test_constant_weights(model, products):
    program = tw.compile(model, (torch.empty(4, 128, K),), None, (ROWS,))
    assert_right_on_every_path(program, products)
    (dispatch,) = dispatches(program)
    assert dispatch.layouts[1] == "rhs tensor<540x3200x16x1xf16>, packed at compile time"


@pytest.mark.parametrize("batch", [1, 4])
def test_the_weights_are_never_copied(file, batch):
    command = [sys.executable, "-c", MEASURE_MEMORY, file, str(batch)]
    assert int(subprocess.check_output(command)) < 8e6
