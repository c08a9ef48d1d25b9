"""Loops stay loops, whether a size or the data says how often they run."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan

import tilewright as tw
from support import DYNAMIC, assert_like_module, dispatches

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def collatz(n):
    def step(n, count):
        return torch.where(n % 2 == 0, n // 2, 3 * n + 1), count + 1

    return torch.while_loop(lambda n, _: n > 1, step, (n, torch.zeros_like(n)))[1]


def test_the_data_says_when_a_loop_ends():
    program = tw.compile(collatz, (torch.tensor(6),))
    assert [program(torch.tensor(n)).item() for n in (1, 6, 27)] == [0, 8, 111]


def test_an_integer_is_carried_and_returned():
    def function(x, w):
        def step(i, h):
            return i + 2, (h @ w).tanh() + x.select(0, i)

        return torch.while_loop(lambda i, _: i < x.shape[0], step, (0, x.clone()))

    w = torch.randn(8, 8) / 3
    program = tw.compile(function, (torch.randn(3, 8), w), dynamic_shapes=({0: DYNAMIC}, None))
    for rows in (0, 1, 6):
        x = expected = torch.randn(rows, 8)
        for i in range(0, rows, 2):
            expected = (expected @ w).tanh() + x[i]
        count, result = program(x, w)
        assert count == rows + rows % 2
        torch.testing.assert_close(result, expected)


def test_a_loop_leaves_its_arguments_alone():
    def function(x, places):
        def step(i, a, b):
            return i + 1, b.index_put([places[i[None]]], a[:1]), a + 1

        return torch.while_loop(lambda i, *_: i < 3, step, (torch.tensor(0), x, x * 2))[1:]

    x, places = torch.arange(12.0).view(4, 3), torch.tensor([2, 0, 3])
    program = tw.compile(function, (x, places))
    torch.testing.assert_close(program(x, places), function(x, places))
    assert torch.equal(x, torch.arange(12.0).view(4, 3))
    with pytest.raises(tw.RunError, match=r"test_loops.py:\d+: an index is out of range"):
        program(x, torch.tensor([2, 4, 3]))


@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_scan_and_map_nest(reverse):
    def function(x, turn):
        def step(state, row):
            return state * turn + row.sum(), map_rows(lambda y, z: y * z.real, row, state)

        return scan(step, torch.zeros_like(turn), x, reverse=reverse)

    turn = torch.randn(2, dtype=torch.complex64)
    shapes = {0: DYNAMIC, 1: DYNAMIC}, None
    program = tw.compile(function, (torch.randn(4, 3, 2), turn), dynamic_shapes=shapes)
    for shape in (1, 2, 2), (7, 5, 2):
        x = torch.randn(shape)
        torch.testing.assert_close(program(x, turn), function(x, turn))


def test_a_branch_inside_a_loop_and_state_around_it():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = nn.Linear(16, 16), nn.Buffer(torch.zeros(3, 16))

        def forward(self, x, slot):
            def step(i, h):
                return i + 1, torch.cond(i % 2 == 0, self.layer, torch.sin, (h,))

            y = torch.while_loop(lambda i, _: i < 5, step, (torch.tensor(0), x))[1]
            self.seen[slot] = y
            return self.seen.sum(0)

    model = Model()
    program = tw.compile(model, (torch.randn(1, 16), torch.tensor([0])))
    for slot in (1, 2, 1):
        assert_like_module(program, model, torch.randn(1, 16), torch.tensor([slot]))


def test_a_condition_inside_a_branch_does_not_hold_after_it():
    def function(x, n, flag):
        y = torch.cond(flag, lambda: x.narrow(0, 0, n).sum(), lambda: x.sum())
        return y + x.narrow(0, 0, n).sum()

    x, no = torch.ones(4), torch.tensor(False)
    program = tw.compile(function, (x, 2, no), dynamic_shapes=(None, DYNAMIC, None))
    assert program(x, 3, no) == 7
    with pytest.raises(tw.RunError, match=r"does not satisfy|must be at most"):
        program(x, 4000, no)


def test_an_unsupported_operator_in_a_body_is_named():
    with pytest.raises(tw.CompileError, match=r"^\S*test_loops.py:\d+: .*linalg_svdvals"):
        tw.compile(lambda x: map_rows(lambda y: torch.linalg.svdvals(y), x), (torch.ones(2, 3, 3),))


@pytest.mark.exhaustive(but="LSTM-bidirectional|GRU-batch")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (nn.LSTM, {"num_layers": 2}),
        (nn.LSTM, {"bidirectional": True, "proj_size": 5, "num_layers": 2}),
        (nn.LSTM, {"bias": False, "proj_size": 5}),
        (nn.GRU, {"batch_first": True, "bidirectional": True}),
        (nn.GRU, {"bias": False, "num_layers": 3, "dropout": 0.5}),
        (nn.RNN, {"nonlinearity": "relu"}),
        (nn.RNN, {"bidirectional": True}),
    ],
    ids=lambda each: getattr(each, "__name__", None) or "-".join(each),
)
def test_a_recurrent_layer_takes_any_length_and_batch(kind, settings):
    model, shapes = kind(6, 24, **settings).eval(), ({0: DYNAMIC, 1: DYNAMIC},)
    program = tw.compile(model, (torch.randn(5, 3, 6),), dynamic_shapes=shapes)
    for shape in (1, 1, 6), (40, 2, 6), (3, 19, 6):
        assert_like_module(program, model, torch.randn(shape))
    with pytest.raises(tw.ArgumentError, match="the program needs"):
        program(torch.randn(0, 0, 6))


def test_a_longer_sequence_takes_no_more_code():
    model = nn.LSTM(6, 24).eval()
    short, long = (tw.compile(model, (torch.randn(steps, 1, 6),)) for steps in (40, 4000))
    assert len(dispatches(short)) == len(dispatches(long))
    assert_like_module(long, model, torch.randn(4000, 1, 6))


def test_results_of_one_shape_are_each_written_in_place():
    def function(x):
        return map_rows(lambda row: (row.sin(), row.cos()), x)

    x = torch.randn(50, 16)
    program = tw.compile(function, (x[:3, :5],), dynamic_shapes=({0: DYNAMIC, 1: DYNAMIC},))
    with tw.trace() as trace:
        torch.testing.assert_close(program(x), (x.sin(), x.cos()))
    copied = sum(each.bytes for each in trace.events if each.command.name == "COPY")
    assert copied <= 6 * x.nbytes


def test_irees_kernels_read_carried_tensors_of_dynamic_size():
    def function(x):
        def step(state, row):
            return (state[0].fmod(7) + row, state[1] + state[0].flip(0)), state[1].fmod(3)

        (a, b), rows = scan(step, (x[0] * 3, x[0].exp()), x)
        return a.fmod(2), b[1:].fmod(2), rows[1:].fmod(2)

    program = tw.compile(function, (torch.rand(3, 5),), dynamic_shapes=({0: DYNAMIC, 1: DYNAMIC},))
    for shape in (1, 40), (4, 100):
        x = torch.rand(shape, dtype=torch.float32)
        torch.testing.assert_close(program(x), function(x), rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_loops_and_draws_on_a_gpu(gpu):
    model, x = nn.LSTM(6, 24).eval(), torch.randn(5, 3, 6)
    program = tw.compile(model, (x,), dynamic_shapes=({0: DYNAMIC},), target=gpu)
    assert_like_module(program, model, torch.randn(11, 3, 6))
    assert tw.compile(collatz, (torch.tensor(6),), target=gpu)(torch.tensor(27)) == 111
    draws = [tw.compile(torch.rand_like, (x,), target=each) for each in ("host", gpu)]
    assert torch.equal(*((each.seed(3), each(x))[1] for each in draws))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_a_recurrent_layer_in_int8(is_calibrated):
    model, x = nn.LSTM(128, 128).eval(), torch.randn(20, 8, 128)
    program = tw.compile(
        model, (x,), precision="int8", calibration=[(x,)] if is_calibrated else None
    )
    assert_like_module(program, model, x, tolerance=0.05)


@pytest.mark.exhaustive
def test_a_recurrent_layer_that_the_user_exported(tmp_path):
    model, x = nn.GRU(6, 24).eval(), torch.randn(5, 3, 6)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "gru.pt2")
    assert_like_module(tw.compile(torch.export.load(tmp_path / "gru.pt2")), model, x)


def test_an_integer_argument_can_be_dynamic():
    def function(x, count):
        return x[:count] * count, torch.arange(count).sum(), count + 1

    x = torch.randn(6, 2)
    program = tw.compile(function, (x, 3), dynamic_shapes=(None, DYNAMIC))
    for count in (0, 1, 4, 9):
        torch.testing.assert_close(program(x, count), function(x, count))
    with pytest.raises(tw.RunError, match="the argument count must be at least 0"):
        program(x, -1)
    with pytest.raises(tw.ArgumentError, match=r"args\[1\] must be an integer"):
        program(x, 2.5)


def test_a_branch_on_an_integer_argument_is_checked():
    def function(x, count):
        return x.view(count, -1) if count % 2 else x

    x = torch.randn(30)
    program = tw.compile(function, (x, 3), dynamic_shapes=(None, DYNAMIC))
    assert torch.equal(program(x, 5), x.view(5, 6))
    for count in (2, 7):
        with pytest.raises(tw.RunError, match="does not satisfy"):
            program(x, count)
