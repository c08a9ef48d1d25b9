"""Subnormal numbers are kept, whatever the CPU and whatever mode the calling thread is in."""

import ctypes
import math
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw
from emulation import emulated
from qemu import on_arm
from support import DYNAMIC, generators, kinds
from tilewright.stages.devices import assign_devices
from tilewright.targets.table import AVX512_BF16
from tilewright.toolchain.resolve_targets import resolve_target
from together import compiled

pytestmark = pytest.mark.slow

TINY = 1e-40


@contextmanager
def stalling_cpu():
    """Inside, kernels are written as for a CPU whose multiply-adds are slow on subnormals."""
    host = resolve_target("host")
    cpu = replace(host.target.cpu, subnormals_stall_fma=True)
    resolved = replace(host, target=replace(host.target, cpu=cpu))
    with mock.patch.object(assign_devices, "resolve_target", lambda _: resolved):
        yield


def caller_flushes():
    return ctypes.c_float(TINY).value == 0


def elementwise(x):
    return x > 0, x.log(), x * 0.5, x.sum(1), (x.double() * 1e-275).sign()


@compiled(lambda: tw.Entry(elementwise, (torch.empty(512, 1024),)))
def test_elementwise_code_on_every_thread_and_in_any_mode_of_the_caller(program):
    x = torch.rand(512, 1024) * TINY
    program.threads, expected = 2, elementwise(x)
    for flushes in (True, False):
        torch.set_flush_denormal(flushes)
        try:
            results = program(x)
            assert caller_flushes() == flushes
        finally:
            torch.set_flush_denormal(False)
        torch.testing.assert_close(results, expected, rtol=1e-5, atol=0)


@compiled(lambda: tw.Entry(torch.lgamma, (torch.ones(2, dtype=torch.float64),)))
def test_lgamma_is_finite_at_a_negative_subnormal_number(program):
    x = torch.tensor([-1e-310, -2.5], dtype=torch.float64)
    torch.testing.assert_close(program(x), x.lgamma())


def exponentials(x, counts):
    # A division by a tensor of integers leaves the loop to IREE.
    return x.exp(), (x * (counts // counts)).exp(), torch.stack([x, 0 * counts], 1).softmax(1)


@compiled(lambda: tw.Entry(exponentials, (torch.ones(4009), torch.ones(4009, dtype=torch.int32))))
def test_exp_underflows_gradually(program):
    edges = torch.tensor([-math.inf, -1e30, -0.0, 88.72, 88.73, 1e30, math.inf, math.nan])
    x = torch.cat([torch.linspace(-110, 90, 4001), edges])
    args = x, torch.ones(len(x), dtype=torch.int32)
    assert len(set(generators(program))) == 2
    results, expected = program(*args), exponentials(*args)
    torch.testing.assert_close(results, expected, rtol=5e-7, atol=2**-149, equal_nan=True)
    assert torch.equal(results[0] > 0, expected[0] > 0)


class Block(nn.Module):
    """Its norm gives subnormal numbers from large ones, and its epilogue reads and makes them."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1024, 96)

    def forward(self, x, small):
        y = self.layer(F.rms_norm(x * 1e38 * 100, x.shape[-1:]))
        return y * TINY + small, small.log() + y


@pytest.mark.parametrize("rows", [1, 40])
def test_a_contraction_keeps_them_in_its_prologue_and_its_epilogue(rows, together):
    def entry(rows):
        args = torch.randn(rows, 1024) * TINY, (torch.rand(rows, 96) + 1) * TINY
        return tw.Entry(Block().requires_grad_(False), args)

    with stalling_cpu():
        case = together(entry)
    program, model, args = case.program, case.entry.model, case.entry.args
    assert rows > 1 or kinds(program) == ["mmt4d"]
    for result, expected in zip(program(*args), model(*args), strict=True):
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-4 * expected.abs().max())


def test_only_deep_contractions_flush_and_only_where_that_is_faster():
    def function(x, y):
        return x @ y, x[:, :16] @ y[:16]

    args = torch.full((24, 1024), TINY), torch.full((1024, 50), 1e30)
    shapes, (deep, shallow) = (None, {1: DYNAMIC}), function(*args)
    with stalling_cpu():
        flushed, kept = tw.compile(function, args, dynamic_shapes=shapes)(*args)
    assert deep.all() and not flushed.any()
    torch.testing.assert_close(kept, shallow, rtol=1e-5, atol=0)


def test_attention_keeps_them_in_its_mask_and_its_epilogue():
    def function(q, k, v, small):
        return F.scaled_dot_product_attention(q, k, v, small > 0) * TINY

    q, (k, v) = torch.randn(1, 2, 23, 64), torch.randn(2, 1, 2, 300, 64)
    args = q, k, v, torch.randn(23, 300) * TINY
    with stalling_cpu():
        program = tw.compile(function, args, None, ({2: DYNAMIC}, None, None, {0: DYNAMIC}))
    assert "attention" in kinds(program)
    torch.testing.assert_close(program(*args), function(*args), rtol=0, atol=1e-4 * TINY)


def test_bf16_keeps_them_although_the_instruction_that_rounds_does_not():
    x = torch.cat([torch.randn(64), torch.randn(64) * 1e-39]).bfloat16()
    with emulated(AVX512_BF16):
        program = tw.compile(lambda x: x * 0.75, (x,))
    assert torch.equal(program(x), x * 0.75)


def test_on_arm_and_under_irees_threads_which_flush(tmp_path):
    def function(x):
        return x.log(), x.log().exp(), x @ x.log().T

    x = (torch.rand(8, 16) + 1) * TINY
    results = on_arm(tw.compile(function, (x,), target="cortex-a72"), "cortex-a72", tmp_path, x)
    torch.testing.assert_close(results, list(function(x)), rtol=1e-4, atol=0)
