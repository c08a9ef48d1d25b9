"""Every way of asking for a gradient through a program raises, and no other call does."""

import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import tilewright as tw
from gradient_requests import GRADIENT_REQUESTS, TRANSFORMS
from support import ROOT
from tilewright_runtime.system import cpu

FIXTURES = ROOT / "test/fixtures"


@pytest.fixture(params=["new", "format7.vmfb", f"format4-{cpu.host_architecture()}.vmfb"])
def function(request, product_file):
    """A function of one row, and an example. It has been called, so it takes its fastest path."""
    if request.param == "new":
        program, b = tw.load(product_file), torch.ones(80, 96).half()
        call, x = (lambda x: program(x, b)), torch.ones(1, 96)
    else:
        program, at = tw.load(FIXTURES / request.param), torch.tensor([0])
        call, x = (lambda x: program(at, x)), torch.ones(1, 2)
    call(x)
    return call, x


@pytest.mark.parametrize("way", [*GRADIENT_REQUESTS, *TRANSFORMS])
def test_a_gradient_or_a_transform_is_refused(function, way):
    with pytest.raises(tw.UsageError, match="for inference"):
        (GRADIENT_REQUESTS | TRANSFORMS)[way](*function)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracing_is_refused(function):
    call, x = function
    for trace in (lambda: torch.jit.trace(call, x), lambda: make_fx(call)(x)):
        with pytest.raises(tw.UsageError, match="cannot be traced"):
            trace()


def test_a_call_that_asks_for_no_gradient_works(function):
    call, x = function
    expected, weight = call(x), nn.Parameter(x.clone())
    assert not expected.requires_grad
    with forward_ad.dual_level():
        assert torch.equal(call(x), expected)
    with torch.no_grad():
        assert not call(weight).requires_grad
    assert torch.equal(call(weight).mul_(1), expected)
    (call(weight).detach().sum() * weight).sum().backward()
    assert torch.equal(weight.grad, expected.sum().expand_as(x))


@pytest.mark.slow
def test_a_gradient_through_a_changed_argument_is_refused(assorted):
    program = assorted["scale_in_place"]
    x, twos, base = torch.ones(3, requires_grad=True), torch.full([3], 2.0), torch.ones(2, 3)
    program(inner := x + 1, twos)
    same, narrow, position = program(row := base[1], x * 2)
    assert (inner.tolist(), base.tolist()) == ([4] * 3, [[1] * 3, [2] * 3])
    assert same is row and not position.requires_grad
    for each in (inner, base, narrow.add_(1)):
        with pytest.raises(tw.UsageError, match="for inference"):
            torch.autograd.grad(each.sum() + x.sum(), x)
    program(x, twos)  # as an optimizer does
    assert x.is_leaf and x.tolist() == [2] * 3


def test_a_gradient_through_the_state_is_refused_and_keeps_no_activations():
    program, layer = tw.load(FIXTURES / "format7.vmfb"), nn.Linear(2, 2)
    activations = torch.ones(1, 2)
    kept = weakref.ref(activations)
    program(torch.tensor([0]), layer(activations))
    del activations
    assert kept() is None
    later = program(torch.tensor([1]), torch.ones(1, 2))
    with pytest.raises(tw.UsageError, match="for inference"):
        torch.autograd.grad(later.sum() + layer.weight.sum(), layer.weight)
    program.reset()
    assert not program(torch.tensor([1]), torch.ones(1, 2)).requires_grad


@pytest.mark.slow
def test_a_gradient_through_a_tensor_on_the_device_is_refused(vulkan):
    program = tw.compile(lambda x: x * 2, (torch.ones(3),), target=vulkan)
    x = torch.ones(3, requires_grad=True)
    moved, computed = program.to_device(x), program.on_device(x)
    assert computed.numpy().tolist() == [2] * 3
    for each in (program(x), moved.torch(), computed.torch(), program(moved), program(computed)):
        with pytest.raises(tw.UsageError, match="for inference"):
            torch.autograd.grad(each.sum() + x.sum(), x)
    assert not program(program.to_device(x.detach())).requires_grad
