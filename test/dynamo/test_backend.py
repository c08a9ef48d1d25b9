"""`torch.compile(backend="tilewright")`."""

import pytest
import torch
from torch import nn

import tilewright as tw
from gradient_requests import GRADIENT_REQUESTS
from tilewright_runtime.system.threads import usable_cpus


@pytest.fixture(autouse=True)
def gradients(compilations):
    """On, as they are for a user who does not turn them off."""
    with torch.enable_grad():
        yield


@pytest.mark.slow
def test_dynamic_shapes_share_one_program(compilations):
    model = nn.Sequential(nn.Linear(6, 9), nn.GELU(), nn.Flatten(0)).eval()
    compiled = torch.compile(model, backend="tilewright", dynamic=True)
    for rows in (4, 5, 33):
        x = torch.randn(rows, 6)
        torch.testing.assert_close(compiled(x), model(x))
    assert len(compilations) == 1
    for rows in (1, 0):
        x = torch.randn(rows, 6)
        torch.testing.assert_close(compiled(x), model(x))


def test_a_changed_parameter_shows(shared_cache):
    model, x = nn.Linear(3, 3), torch.randn(2, 3)
    compiled = torch.compile(model, backend="tilewright")
    with torch.no_grad():
        compiled(x)
        model.weight.mul_(2)
        torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.slow
def test_writes_through_views_survive_graph_breaks(compilations):
    def function(x, scale):
        y = (x * scale).t()
        row, column = x[0], y[1]
        torch._dynamo.graph_break()
        row.add_(1)
        column.zero_()
        return y + x.t() if y.sum().item() > 0 else y - x.t()

    compiled = torch.compile(function, backend="tilewright")
    for x in (torch.rand(3, 4), -torch.rand(3, 4)):  # one for each branch
        ours, theirs = x.clone(), x.clone()
        torch.testing.assert_close((compiled(ours, 2), ours), (function(theirs, 2), theirs))
    assert len(compilations) > 2


@pytest.mark.slow
def test_buffers_are_updated():
    ours, theirs, x = nn.BatchNorm1d(3), nn.BatchNorm1d(3), torch.randn(5, 3)
    compiled = torch.compile(ours, backend="tilewright")
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(compiled(x), theirs(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.slow
def test_every_way_of_asking_for_a_gradient_is_refused(shared_cache):
    model, x = nn.Linear(3, 3), torch.randn(2, 3)
    compiled = torch.compile(model, backend="tilewright")
    torch.testing.assert_close(compiled(x).add_(1), model(x) + 1)
    for request in GRADIENT_REQUESTS.values():
        with pytest.raises(tw.Error, match="for inference"):
            request(compiled, x)
    with pytest.raises(tw.Error, match="for inference"):
        torch.autograd.grad(compiled(x).sum() + model.weight.sum(), model.weight)


@pytest.mark.slow
def test_a_gradient_of_a_frozen_weight_or_through_a_changed_argument_is_refused():
    model, total = nn.Linear(3, 3), torch.zeros(2, 3)
    options = {"freeze": True}
    step = torch.compile(lambda x: total.add_(model(x)), backend="tilewright", options=options)
    assert step(torch.ones(2, 3)) is total
    torch.testing.assert_close(total, model(torch.ones(2, 3)))
    with pytest.raises(tw.Error, match="for inference"):
        torch.autograd.grad(total.sum() + model.bias.sum(), model.bias)


@pytest.mark.slow
def test_switches_of_the_gradient_mode_hold_for_views_and_after_the_graph():
    def function(x):
        kept, doubled = x[:1], x * 2
        torch.set_grad_enabled(False)
        return kept, x[1:], doubled, doubled + 1

    x = torch.ones(3, requires_grad=True)
    kept, cut, doubled, plain = torch.compile(function, backend="tilewright")(x)
    assert not torch.is_grad_enabled()
    torch.set_grad_enabled(True)
    assert (doubled.requires_grad, plain.requires_grad) == (True, False)
    assert torch.autograd.grad(kept.sum() + cut.sum(), x)[0].tolist() == [1, 0, 0]


@pytest.mark.slow
def test_results_can_grow_and_leave_their_neighbours_alone():
    compiled, x = torch.compile(lambda x: (x + 1, x * 2), backend="tilewright"), torch.arange(4.0)
    first, second = compiled(x)
    first.resize_(1000)[4:] = 7
    assert (first[:5].tolist(), second.tolist()) == ([1, 2, 3, 4, 7], [0, 2, 4, 6])
    torch.cat([x, x], out=second.resize_(0))
    assert compiled(-x)[1].tolist() == [0, -2, -4, -6]
    assert (first[:5].tolist(), second.tolist()) == ([1, 2, 3, 4, 7], [0, 1, 2, 3] * 2)


@pytest.mark.slow
def test_a_compiled_function_may_call_a_program():
    program, x = tw.compile(torch.neg, (torch.ones(3),)), torch.arange(3.0)
    compiled = torch.compile(lambda x: program(x + 1) * 2, backend="eager")
    assert [compiled(x).tolist() for _ in range(2)] == [[-2, -4, -6]] * 2
    with pytest.raises(tw.Error, match="for inference"):
        GRADIENT_REQUESTS["grad"](compiled, x)


@pytest.mark.parametrize("mode", torch._inductor.list_mode_options())
def test_every_mode_is_accepted(mode, shared_cache):
    compiled = torch.compile(lambda x: x[1:], backend="tilewright", mode=mode)
    assert compiled(torch.arange(3)).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"mode": "fastest"}, "unknown mode 'fastest'"),
        ({"options": {"max_autotune": True}}, "unknown option 'max_autotune'.* precision"),
        ({"options": {"fallback": "no"}}, "True or False"),
        ({"options": {"precision": "f4"}}, "not supported"),
    ],
)
def test_a_wrong_setting_is_a_usage_error(settings, reason):
    with pytest.raises(tw.UsageError, match=reason):
        torch.compile(lambda x: x + 1, backend="tilewright", **settings)(torch.ones(2))


@pytest.mark.slow
def test_numbers_that_keep_changing_share_a_program(compilations):
    def function(x, n, scale):
        return x[: abs(n)] * n + torch.arange(3) * scale

    compiled, x = torch.compile(function, backend="tilewright"), torch.randn(40, 3)
    for n in range(2, 30):
        torch.testing.assert_close(compiled(x, n, n / 7), function(x, n, n / 7))
    assert len(compilations) == 3
    for n in (-5, -6, 1, 0, 50):
        torch.testing.assert_close(compiled(x, n, 0.1), function(x, n, 0.1))


@pytest.mark.slow
@torch._dynamo.config.patch(recompile_limit=2)
def test_a_number_that_cannot_be_dynamic_gets_few_programs(compilations):
    function = lambda x, n: torch.nn.functional.softplus(x, 1.0) + (n & 6)  # noqa: E731
    compiled, x = torch.compile(function, backend="tilewright", dynamic=True), torch.randn(3)
    with pytest.warns(tw.FallbackWarning, match="keeps changing") as warned:
        for n in range(2, 12):
            torch.testing.assert_close(compiled(x, n), function(x, n))
    assert (len(compilations), len(warned)) == (2, 1)


@pytest.mark.slow
@pytest.mark.skipif(len(usable_cpus()) < 2, reason="needs two cores")
def test_it_uses_as_many_threads_as_torch_is_told_to():
    compiled, x = torch.compile(torch.exp, backend="tilewright"), torch.ones(1 << 20)
    usual, used = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 1):
            torch.set_num_threads(threads)
            with tw.trace() as trace:
                compiled(x)
            used.append([each.note for each in trace.events if each.command == "BARRIER"])
    finally:
        torch.set_num_threads(usual)
    assert used == [[], ["2 threads"], []]
