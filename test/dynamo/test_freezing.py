"""`options={"freeze": True}`."""

import pytest
import torch
import torch._inductor.config
from torch import nn
from torch.testing import assert_close

import tilewright as tw
from tilewright.dynamo.freezing import Freezer


def frozen(model, **settings):
    return torch.compile(model, backend="tilewright", options={"freeze": True}, **settings)


def input_counts(programs):
    return [len(program.signature.inputs) for program in programs]


@pytest.mark.slow
def test_weights_are_baked_in_and_each_instance_keeps_its_own(compilations):
    models = [nn.Sequential(nn.Linear(6, 9), nn.BatchNorm1d(9)).eval() for _ in range(2)]
    pairs = [(model, frozen(model, dynamic=True)) for model in models]
    for rows in (4, 7):
        for model, compiled in pairs:
            x = torch.randn(rows, 6)
            assert_close(compiled(x), model(x))
    assert input_counts(compilations) == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("by_inductor", [False, True])
def test_a_changed_or_replaced_parameter_shows(compilations, by_inductor):
    model, x = nn.Linear(3, 3), torch.randn(2, 3)
    with torch._inductor.config.patch(freezing=by_inductor):
        compiled = torch.compile(model, backend="tilewright") if by_inductor else frozen(model)
        compiled(x)
        model.weight.mul_(2)
        assert_close(compiled(x), model(x))
        model.bias = nn.Parameter(torch.ones(3))
        assert_close(compiled(x), model(x))
    assert input_counts(compilations) == [1, 1, 1]


@pytest.mark.slow
def test_buffers_that_the_graph_writes_stay_the_modules():
    ours, theirs, x = nn.BatchNorm1d(3), nn.BatchNorm1d(3), torch.randn(5, 3)
    with torch._inductor.config.patch(freezing=True):  # the graph then holds the buffers
        compiled = frozen(ours)
        for _ in range(2):
            assert_close(compiled(x), theirs(x))
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.slow
def test_a_write_to_a_view_of_a_weight_shows():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.zeros(2, 3))

        def forward(self, x):
            x.add_(1)
            return self.table * 2

    model = Model()
    assert_close(frozen(model)(model.table[1]), torch.tensor([[0.0] * 3, [2.0] * 3]))


def test_freeze_is_a_boolean():
    with pytest.raises(Exception, match="freeze must be True or False") as caught:
        torch.compile(lambda x: x + 1, backend="tilewright", options={"freeze": "no"})(
            torch.ones(1)
        )
    assert isinstance(caught.value.inner_exception, tw.UsageError)


CHANGES = {
    "in place": lambda norm, linear: linear.weight[-1].zero_(),
    "through data": lambda norm, linear: linear.weight.data.mul_(2),
    "new data": lambda norm, linear: setattr(linear.weight, "data", torch.ones(64, 64)),
    "offloaded": lambda norm, linear: linear.weight.untyped_storage().resize_(0),
    "statistics": lambda norm, linear: norm(torch.randn(4, 64)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_outdates_the_snapshot(change):
    norm, linear = nn.BatchNorm1d(64), nn.Linear(64, 64)
    weights, freezer = [linear.weight, norm.running_mean], Freezer([0, 1])
    before = freezer.snapshot(weights)
    assert freezer.snapshot(weights) is before
    CHANGES[change](norm, linear)
    assert freezer.snapshot(weights) is not before


def test_a_weight_that_keeps_changing_becomes_an_argument():
    weights, freezer = [torch.zeros(2), torch.zeros(2)], Freezer([0, 1])
    snapshots = []
    for _ in range(8):
        weights[1] += 1
        snapshots.append(freezer.snapshot(weights))
    assert len(set(snapshots)) == 4
    assert snapshots[-1].positions == {0}


def test_a_tensor_without_a_version_counter_is_not_frozen():
    with torch.inference_mode():
        weight = torch.zeros(2)
    assert not Freezer([0]).snapshot([weight]).positions
