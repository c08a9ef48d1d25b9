"""What cannot be compiled runs eagerly, and the rest of its graph compiled."""

import pytest
import torch
from torch import nn

import tilewright as tw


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
@pytest.mark.exhaustive(but="complex|autocast")
@pytest.mark.parametrize(
    ("middle", "name", "programs"),
    [
        (lambda y: sum(halves(y)), "halves", 2),
        pytest.param(lambda y: torch.fft.fft(y).atan().real, "atan", 3, id="complex"),
        (lambda y: y * torch.rand(4), "rand", 2),
        pytest.param(under_autocast, "halves", 4, marks=pytest.mark.slow),
    ],
)
def test_only_the_missing_operator_runs_eagerly(middle, name, programs, compilations):
    model = Mixed(middle)
    compiled = torch.compile(model, backend="tilewright", dynamic=True, fullgraph=True)
    with pytest.warns(tw.FallbackWarning, match=rf"(?s)test_fallback.py:\d+: .*{name}") as warned:
        for x in (torch.randn(3, 4), torch.randn(6, 4)):
            results = [(torch.manual_seed(0), each(x))[1] for each in (compiled, model)]
            torch.testing.assert_close(*results)
    assert (len(compilations), len(warned)) == (programs, 1)


def test_an_argument_of_another_type_keeps_only_its_own_operators_eager(compilations):
    function, x = lambda x: x.float().exp(), torch.randn(3).to(torch.float8_e4m3fnuz)
    with pytest.warns(tw.FallbackWarning, match="float8_e4m3fnuz"):
        torch.testing.assert_close(torch.compile(function, backend="tilewright")(x), function(x))
    assert len(compilations) == 1


def test_an_option_makes_it_an_error():
    function = lambda x: torch.linalg.svdvals(x + 1)  # noqa: E731
    with pytest.raises(tw.CompileError, match=r"test_fallback.py:\d+: .*linalg_svdvals"):
        torch.compile(function, backend="tilewright", options={"fallback": False})(torch.eye(2))


def test_a_limit_that_the_user_set_is_an_error_unless_errors_are_suppressed():
    compiled = torch.compile(lambda x: x + 1, backend="tilewright", options={"memory_limit": 1})
    with pytest.raises(tw.CompileError, match="limit"):
        compiled(torch.ones(9))
    with torch._dynamo.config.patch(suppress_errors=True), pytest.warns(tw.FallbackWarning):
        assert compiled(torch.ones(9)).sum() == 18
