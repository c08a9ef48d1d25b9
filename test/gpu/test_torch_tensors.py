"""Tensors on PyTorch's `cuda` device. These tests need an NVIDIA GPU, and PyTorch built for it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import tilewright as tw
from gpu_models import Stack
from support import DYNAMIC
from tilewright.dynamo.backend import backend

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no CUDA device")


@pytest.fixture(scope="module")
def step():
    def function(x, total):
        total += x.sum(0)
        return x * 2 + 1, x > 0

    args = torch.ones(3, 4), torch.ones(4)
    return tw.compile(function, args, None, ({0: DYNAMIC}, None), "cuda")


def test_arguments_and_results_stay_on_the_device(step):
    wide = torch.randn(7, 9, device="cuda")
    for x in (wide[:, :4].contiguous(), wide[:, 1:5], wide.view(-1)[1:9].view(2, 4), wide[:0, :4]):
        for total in (torch.ones(4, device="cuda"), torch.ones(4)):
            results = step(x, total)
            torch.testing.assert_close(results, (x * 2 + 1, x > 0))
            torch.testing.assert_close(total.cuda(), 1 + x.sum(0))
    assert isinstance(step.on_device(wide[:, :4], np.ones(4, "f4"))[0], tw.DeviceTensor)


def test_nothing_is_copied(step):
    x, total = torch.ones(1 << 20, 4, device="cuda"), step.to_device(torch.ones(4))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step(x, total)
    names = [each.name for each in profile.events() if each.device_type.name == "CUDA"]
    assert any("dispatch" in x for x in names)
    assert not any("HtoD" in x or "DtoH" in x or "at::" in x for x in names)


def test_a_call_waits_for_the_current_stream_of_any_thread(step):
    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros(2, 4, device="cuda")
            torch.cuda._sleep(100_000_000)
            return step(x.fill_(3), torch.ones(4, device="cuda"))[0].tolist()

    assert ThreadPoolExecutor(1).submit(work).result() == [[7] * 4] * 2


def test_a_result_that_pytorch_still_reads_is_not_used_again(step):
    x, total = torch.ones(256, 4, device="cuda"), np.ones(4, "f4")
    result, _ = step(x, total)
    torch.cuda._sleep(100_000_000)
    copy = result.clone()
    del result
    step(np.zeros((256, 4), "f4"), total)
    assert (copy == 3).all()


def test_what_cannot_be_passed_is_refused(step):
    x = torch.ones(3, 4, device="cuda")
    with pytest.raises(tw.ArgumentError, match="shares memory"):
        step(x, x[1])
    step(x[:1], x[1])
    with pytest.raises(tw.ArgumentError, match="compile with the target 'cuda'"):
        tw.compile(torch.neg, (x,))(x)
    with pytest.raises(Exception, match="the target 'host' cannot read"):
        torch.compile(torch.neg, backend=backend, options={"target": "host"})(x)


def test_a_model_on_the_device_compiles_whole_or_split():
    tokens = torch.randint(50, (6,), device="cuda")
    for place in (None, {"embed": "host", "head": "host"}):
        model = Stack().cuda().requires_grad_(False)
        program = tw.compile(model, (tokens,), target="cuda", place=place)
        assert all(each.is_cuda for each in model.parameters())
        for _ in range(2):
            torch.testing.assert_close(program(tokens), model(tokens), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("autocast", [False, True])
def test_torch_compile_takes_the_device_of_the_model(autocast, cache_folder):
    layers = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 16)).cuda()

    def model(x):
        return (layers(x) + torch.arange(16, device=x.device)).T, layers[0](x)

    torch._dynamo.reset()
    compiled, tolerance = torch.compile(model, backend=backend), 2e-2 if autocast else 1e-4
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16, autocast):
        for rows in (5, 9, 70):
            x = torch.randn(rows, 32, device="cuda")
            torch.testing.assert_close(compiled(x), model(x), rtol=tolerance, atol=tolerance)
    assert any(cache_folder.rglob("*.vmfb"))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is only one GPU")
@pytest.mark.filterwarnings("error::tilewright.FallbackWarning")
def test_torch_compile_runs_on_a_gpu_that_is_not_the_current_one():
    x = torch.randn(5, device="cuda:1")
    torch.testing.assert_close(torch.compile(torch.sin, backend=backend)(x), x.sin())
