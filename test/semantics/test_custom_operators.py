"""`tw.register_decomposition`."""

import pytest
import torch
from torch.export import Dim

import tilewright as tw
from tilewright.frontend.custom_operators import REGISTERED


@torch.library.custom_op("decomposed::scaled", mutates_args=())
def scaled(x: torch.Tensor, factor: float = 2.0) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.from_numpy(x.numpy() * factor), x.sum(1)


scaled.register_fake(lambda x, factor=2.0: (torch.empty_like(x), x.new_empty(x.shape[0])))


@pytest.fixture(autouse=True)
def _unregistered_afterwards():
    yield
    REGISTERED.clear()


def model(x):
    return scaled(x)[0] + scaled(x, 3.0)[1][:, None]


def test_the_error_for_an_unknown_operator_shows_the_way():
    with pytest.raises(
        tw.CompileError, match=r"@tw.register_decomposition\(torch.ops.decomposed.s"
    ):
        tw.compile(model, (torch.ones(2, 3),))
    tw.register_decomposition(torch.ops.decomposed.scaled)(lambda x, k=2.0: (x * k, x.sum(1)))
    program = tw.compile(model, (torch.ones(2, 3),), dynamic_shapes=({0: Dim("rows")},))
    torch.testing.assert_close(program(x := torch.randn(5, 3)), model(x))


@pytest.mark.slow
def test_it_can_replace_an_operator_of_pytorch():
    tw.register_decomposition(torch.ops.aten.tanh)(lambda x: x / (1 + x.abs()))
    assert tw.compile(lambda x: x.tanh(), (torch.ones(1),))(torch.ones(1)) == 0.5


def test_results_must_be_as_the_operator_declares():
    tw.register_decomposition(scaled)(lambda x, k=2.0: (x * k, x.sum(0)))
    with pytest.raises(tw.CompileError, match=r"returns .* \[3\], and the operator .* \[2\]"):
        tw.compile(model, (torch.ones(2, 3),))


@pytest.mark.parametrize(
    ("operator", "reason"),
    [(torch.tanh, "expected an operator"), (torch.ops.aten.tanh_, "changes an argument")],
)
def test_what_cannot_be_decomposed_is_refused(operator, reason):
    with pytest.raises(tw.UsageError, match=reason):
        tw.register_decomposition(operator)
