"""What cannot be compiled runs eagerly, and the rest of its graph compiled."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import tilewright as tw
from gradient_requests import TRANSFORMS
from support import exhaustive
from tilewright.dynamo.backend import backend
from tilewright.dynamo.compiled_graph import CompiledGraph


@torch.library.custom_op("tilewright_tests::halves", mutates_args=())
def halves(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x / 2, x - x / 2


halves.register_fake(lambda x: (x / 2, x / 2))


class Mixed(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(4, 4), nn.Linear(4, 4), middle

    def forward(self, x):
        y = self.first(x)
        row = y[0]
        z = self.middle(y)
        y.add_(z)  # `row` sees it
        return self.last(y) * x.shape[0] + row


def under_autocast(y):
    with torch.autocast("cpu"):
        return halves(y @ torch.eye(4))[0] @ torch.eye(4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("middle", "name", "programs"),
    [
        (lambda y: torch.fft.fft(y).atan().real, "atan", 3),
        (lambda y: y * torch.rand(4), "rand", 2),
        (under_autocast, "halves", 4),
        *exhaustive((lambda y: sum(halves(y)), "halves", 2)),
    ],
    ids=["complex", "random", "autocast", "two results"],
)
def test_only_the_missing_operator_runs_eagerly(middle, name, programs, compilations):
    model = Mixed(middle)
    compiled = torch.compile(model, backend="tilewright", dynamic=True, fullgraph=True)
    with pytest.warns(tw.FallbackWarning, match=rf"(?s)test_fallback.py:\d+: .*{name}") as warned:
        for x in (torch.randn(3, 4), torch.randn(6, 4)):
            results = [(torch.manual_seed(0), each(x))[1] for each in (compiled, model)]
            torch.testing.assert_close(*results)
    assert (len(compilations), len(warned)) == (programs, 1)


@pytest.mark.slow
def test_an_argument_of_another_type_keeps_only_its_own_operators_eager(compilations):
    function, x = lambda x: x.float().exp(), torch.randn(3).to(torch.float8_e4m3fnuz)
    with pytest.warns(tw.FallbackWarning, match="float8_e4m3fnuz"):
        torch.testing.assert_close(torch.compile(function, backend="tilewright")(x), function(x))
    assert len(compilations) == 1


def test_an_option_makes_it_an_error():
    function = lambda x: torch.linalg.svdvals(x + 1)  # noqa: E731
    with pytest.raises(tw.CompileError, match=r"test_fallback.py:\d+: .*linalg_svdvals"):
        torch.compile(function, backend="tilewright", options={"fallback": False})(torch.eye(2))


@pytest.mark.slow
def test_a_limit_that_the_user_set_is_an_error_unless_errors_are_suppressed():
    compiled = torch.compile(lambda x: x + 1, backend="tilewright", options={"memory_limit": 1})
    with pytest.raises(tw.CompileError, match="limit"):
        compiled(torch.ones(9))
    with torch._dynamo.config.patch(suppress_errors=True), pytest.warns(tw.FallbackWarning):
        assert compiled(torch.ones(9)).sum() == 18


def tangent(f, x):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(f(torch.autograd.forward_ad.make_dual(x, x)))


@pytest.mark.parametrize("transform", [*TRANSFORMS.values(), tangent], ids=[*TRANSFORMS, "dual"])
def test_a_graph_with_a_transform_runs_eagerly(transform):
    def function(x):
        return tuple(transform(lambda x: x.sin() * x, x))

    x = torch.randn(3)
    with pytest.warns(tw.FallbackWarning, match="transform of torch.func"):
        torch.testing.assert_close(torch.compile(function, backend="tilewright")(x), function(x))
    strict = torch.compile(function, backend="tilewright", options={"fallback": False})
    with pytest.raises(tw.CompileError, match="move the transform out"):
        strict(x)


def test_a_graph_is_loaded_on_its_own_gpu_and_warns_of_a_tensor_that_it_cannot_take(monkeypatch):
    """The graph's examples claim to be on `cuda:1`, and a mock takes the program's place."""
    module = torch.fx.symbolic_trace(lambda x: (-x,))
    with FakeTensorMode():
        for node in list(module.graph.nodes)[:-1]:
            node.meta["example_value"] = torch.empty(3, device="cuda:1")
    monkeypatch.setattr(torch.cuda, "device", select := mock.MagicMock())

    def refuse(*_):
        assert select(1).__enter__.called and not select(1).__exit__.called
        raise tw.ArgumentError("a tensor is on cuda:0")

    monkeypatch.setattr(CompiledGraph, "_obtain", refuse)
    with pytest.warns(tw.FallbackWarning, match="runs eagerly: a tensor is on cuda:0"):
        assert backend(module, [])(torch.ones(3))[0].tolist() == [-1] * 3
    assert select.call_args_list[0] == mock.call(1)
