"""Arguments and buffers that a model changes, and the memory of its results."""

import collections
import copy
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import tilewright as tw
from support import exhaustive
from together import compiled


def adds_and_doubles(x, y):
    x[1:] += y
    return x.mul_(2), y


@compiled(lambda: tw.Entry(adds_and_doubles, (torch.ones(3, 2), torch.ones(2))))
def test_an_argument_is_changed_in_any_layout(program):
    for x in (torch.randn(3, 2), torch.randn(2, 3).T, np.ones((6, 2), ">f4")[::2]):
        y = torch.randn(2)
        expected, _ = adds_and_doubles(torch.tensor(x.tolist()), y)
        results = program(x, y)
        assert results[0] is x and results[1] is y
        torch.testing.assert_close(torch.tensor(x.tolist()), expected)
    x = torch.ones(3, 2)
    with pytest.raises(tw.ArgumentError, match="shares memory with argument 1"):
        program(x, x[0])
    with pytest.raises(tw.ArgumentError, match="read-only"):
        program(np.broadcast_to(np.float32(1), (3, 2)), np.ones(2, np.float32))


@compiled(lambda: tw.Entry(lambda a, b: a - b, (torch.ones(2),) * 2))
def test_one_example_for_two_arguments(program):
    assert program(torch.ones(2), torch.zeros(2)).tolist() == [1, 1]


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.ones(3, 2))
        self.register_buffer("last", torch.zeros(1, 2))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, slot, row):
        self.calls += 1
        before = self.last.clone()
        self.last.copy_(row)
        self.rows[slot] = row
        return self.rows.clone(), before, self.calls + 0


@pytest.mark.slow
def test_state_lasts_until_reset_and_survives_a_failure():
    model, eager = Cache(), Cache()
    program = tw.compile(model, (torch.tensor([0]), torch.ones(1, 2)))

    def step(program, slot):
        args = torch.tensor([slot]), torch.randn(1, 2)
        results = program(*args)
        torch.testing.assert_close(results, eager(*args))
        for each in (*results, args[1]):
            each.zero_()  # none is the state itself

    for slot in (0, 2):
        step(program, slot)
    with pytest.raises(tw.RunError):
        program(torch.tensor([3]), torch.ones(1, 2))
    step(program, 1)
    step(pickle.loads(pickle.dumps(program)), 1)
    program.reset()
    eager = Cache()
    step(program, 2)
    assert model.calls == 0


@pytest.mark.slow
def test_batch_norm_in_training_keeps_its_statistics():
    class Normalize(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x), self.running_var * 1

    program, eager = tw.compile(Normalize(3), (torch.ones(4, 3),)), Normalize(3)
    for x in torch.randn(3, 4, 3):
        torch.testing.assert_close(program(x), eager(x))


WEIGHT = torch.arange(4.0)


def lookalikes(x):
    y = x + 1
    return y, y * 1, x + 1, x.view(2, 2).clone(), WEIGHT.clone(), torch.zeros(4), x.T.T + 0, y


@compiled(lambda: tw.Entry(lookalikes, (torch.ones(4),)))
def test_every_result_may_be_written_to(program):
    x = torch.ones(4)
    for _ in range(2):
        results = program(x)
        assert results[0] is results[-1]
        for result, expected in zip(results[:-1], lookalikes(torch.ones(4)), strict=False):
            assert torch.equal(result, expected)
            result.fill_(9)


@compiled(
    lambda: tw.Entry(
        lambda x, i: x.index_put((i,), torch.zeros(())), (torch.ones(4), torch.tensor([1]))
    )
)
def test_an_argument_is_never_scattered_into(program):
    program(x := torch.ones(4), torch.tensor([1]))
    assert x.tolist() == [1] * 4


@compiled(lambda: tw.Entry(lambda x: x.slice_scatter(x[:1] * 0, 0, 0, 1), (torch.ones(4),)))
def test_a_slice_of_an_argument_is_never_replaced_in_place(program):
    program(x := torch.ones(4))
    assert x.tolist() == [1] * 4


Pair = collections.namedtuple("Pair", "low high")


@dataclass
class Output:
    total: torch.Tensor
    extreme: tuple


torch.export.register_dataclass(Output)


def with_fields(pair):
    return Output(pair.low + pair.high, pair.low.max(0)), None, pair.low.shape[0]


@compiled(lambda: tw.Entry(with_fields, (Pair(torch.ones(2), torch.ones(2)),)))
def test_fields_of_results_have_their_names(program):
    pair = Pair(torch.tensor([1.0, 5]), torch.ones(2))
    output, nothing, size = pickle.loads(pickle.dumps(program(pair)))
    assert (output.total.tolist(), output.extreme.indices, nothing, size) == ([2, 6], 1, None, 2)


UPDATES = [
    "y[1:] = y[:-1].clone()",
    "y[1:] = y[:-1] + 1",
    "y[:, 1:] = y[:, :-1] + 1",
    "y[1:] = y[:-1] @ y.T[:, :1].expand(6, 6)",
    "y[0], y[1] = y[1].clone(), y[0].clone()",
    "y[torch.arange(y.shape[0]).flip(0)] = y.clone()",
    "y[::2, ::2] = 0; y = torch.nn.functional.pad(y, (2, 2, 2, 2))",
]


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, *exhaustive(True)])
def test_a_tensor_is_updated_from_itself(dynamic):
    def function(pairs):
        """Runs each statement on a temporary and on an argument, which are its own."""
        results = {}
        for statement, (x, z) in zip(UPDATES, pairs, strict=True):
            scopes = [{"y": x * 2, "torch": torch}, {"y": z, "torch": torch}]
            for scope in scopes:
                exec(statement, scope)
            results[statement] = [scope["y"] * 1 for scope in scopes]
        return results

    pairs = [(torch.randn(4, 6), torch.randn(4, 6)) for _ in UPDATES]
    shapes = ([({0: torch.export.Dim.AUTO},) * 2] * len(UPDATES),) if dynamic else None
    program = tw.compile(function, (pairs,), None, shapes)
    torch.testing.assert_close(program(copy.deepcopy(pairs)), function(pairs))


def updates_temporaries(x, y):
    own = (x * 2).relu_().add_(y)
    y.view(4).abs_().mul_(3)
    torch.dropout_(x.view(4), 0.5, False)
    return own, (torch.ones(4) * 2).add_(1) + x


@compiled(lambda: tw.Entry(updates_temporaries, (torch.ones(4), torch.ones(4))))
def test_updates_of_temporaries_and_of_what_only_looks_like_one(program):
    x, y = torch.randn(4), torch.randn(4)
    ours = y.clone()
    torch.testing.assert_close(program(x, ours), updates_temporaries(x, y))
    torch.testing.assert_close(ours, y)


def writes_through_operators(x):
    aliases = [
        lambda y: nn.functional.dropout(y, 0.5, training=False),
        lambda y: nn.functional.feature_alpha_dropout(y, 0, training=True),
        lambda y: torch.einsum("ij->ji", y),
        lambda y: torch.meshgrid(y[0], y[1, :1], indexing="ij")[0],
        lambda y: y.unsafe_split(1)[1],
        torch.conj_physical,
    ]
    copies = [x * 2 for _ in aliases]
    for alias, y in zip(aliases, copies, strict=True):
        alias(y).relu_()
    return [y + 1 for y in copies]


@compiled(lambda: tw.Entry(writes_through_operators, (torch.ones(2, 3),)))
def test_a_write_reaches_the_input_that_an_operator_has_returned(program):
    x = -torch.rand(2, 3)
    torch.testing.assert_close(program(x), writes_through_operators(x))


def test_filling_an_expanded_tensor_is_refused():
    def function(x):
        y = x * 2
        y.expand(4, 4)[:, 1].zero_()
        return y

    with pytest.raises(tw.CompileError, match="zero_ writes to an expanded tensor"):
        tw.compile(function, (torch.ones(4),))
