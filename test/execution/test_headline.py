"""The job of samples/mmt.py at its full size."""

import subprocess
import sys

import mmt
import pytest
import torch

import tilewright as tw
from support import DYNAMIC, dispatches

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
def program(model):
    return tw.compile(mmt.mmt, (torch.empty(4, 128, K), model.weights.data), None, (ROWS, None))


def assert_right_on_every_path(call, weights):
    exact = weights.double().T
    for batch, rows in [(1, 1), (3, 1), (1, 16), (1, 61), (2, 67), (0, 5), (2, 0)]:
        activations = torch.randn(batch, rows, K)
        expected = activations.double() @ exact
        torch.testing.assert_close(call(activations).double(), expected, atol=2e-5, rtol=2e-6)


def test_weights_as_an_argument(program, model):
    weights = model.weights.data
    assert_right_on_every_path(lambda activations: program(activations, weights), weights)
    (dispatch,) = dispatches(program)
    assert dispatch.name == "mmt_dispatch_1_mmt4d_Dx8640x3200_f32f16"
    assert len(dispatch.schedule) == 3


@pytest.mark.slow
def test_constant_weights(model):
    program = tw.compile(model, (torch.empty(4, 128, K),), None, (ROWS,))
    assert_right_on_every_path(program, model.weights.data)
    (dispatch,) = dispatches(program)
    assert dispatch.layouts[1] == "rhs tensor<540x3200x16x1xf16>, packed at compile time"


@pytest.mark.parametrize("batch", [1, 4])
def test_the_weights_are_never_copied(program, tmp_path, batch):
    program.save(tmp_path / "mmt.vmfb")
    command = [sys.executable, "-c", MEASURE_MEMORY, tmp_path / "mmt.vmfb", str(batch)]
    assert int(subprocess.check_output(command)) < 8e6
