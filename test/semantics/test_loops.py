"""Loops stay loops, whether a size or the data says how often they run."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan

import tilewright as tw
from support import DYNAMIC, assert_like_module, dispatches, exhaustive
from together import compiled

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:LSTM with projections")]
MATRIX = {0: DYNAMIC, 1: DYNAMIC}


def collatz(n):
    def step(n, count):
        return torch.where(n % 2 == 0, n // 2, 3 * n + 1), count + 1

    return torch.while_loop(lambda n, _: n > 1, step, (n, torch.zeros_like(n)))[1]


@compiled(lambda: tw.Entry(collatz, (torch.tensor(6),)))
def test_the_data_says_when_a_loop_ends(program):
    assert [program(torch.tensor(n)).item() for n in (1, 6, 27)] == [0, 8, 111]


def counts_in_twos(x, w):
    def step(i, h):
        return i + 2, (h @ w).tanh() + x.select(0, i)

    return torch.while_loop(lambda i, _: i < x.shape[0], step, (0, x.clone()))


@compiled(
    lambda: tw.Entry(
        counts_in_twos, (torch.ones(3, 8), torch.ones(8, 8)), None, ({0: DYNAMIC}, None)
    )
)
def test_an_integer_is_carried_and_returned(program):
    w = torch.randn(8, 8) / 3
    for rows in (0, 1, 6):
        x = expected = torch.randn(rows, 8)
        for i in range(0, rows, 2):
            expected = (expected @ w).tanh() + x[i]
        count, result = program(x, w)
        assert count == rows + rows % 2
        torch.testing.assert_close(result, expected)


def scatters_in_a_loop(x, rows):
    def step(i, a, b):
        return i + 1, b.index_put([rows[i[None]]], a[:1]), a + 1

    return torch.while_loop(lambda i, *_: i < 3, step, (torch.tensor(0), x, x * 2))[1:]


@compiled(lambda: tw.Entry(scatters_in_a_loop, (torch.ones(4, 3), torch.tensor([2, 0, 3]))))
def test_a_loop_leaves_its_arguments_alone(program):
    x, rows = torch.arange(12.0).view(4, 3), torch.tensor([2, 0, 3])
    torch.testing.assert_close(program(x, rows), scatters_in_a_loop(x, rows))
    assert torch.equal(x, torch.arange(12.0).view(4, 3))
    with pytest.raises(tw.RunError, match=r"test_loops.py:\d+: an index is out of range"):
        program(x, torch.tensor([2, 4, 3]))


def maps_in_a_reversed_scan(x, turn):
    def step(state, row):
        return state * turn + row.sum(), map_rows(lambda y, z: y * z.real, row, state)

    return scan(step, torch.zeros_like(turn), x, reverse=True)


@compiled(
    lambda: tw.Entry(
        maps_in_a_reversed_scan, (torch.ones(4, 3, 2), torch.ones(2) * 1j), None, (MATRIX, None)
    )
)
def test_scan_and_map_nest(program):
    turn = torch.randn(2, dtype=torch.complex64)
    for shape in (1, 2, 2), (7, 5, 2):
        x = torch.randn(shape)
        torch.testing.assert_close(program(x, turn), maps_in_a_reversed_scan(x, turn))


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


def narrows_in_a_branch(x, n, flag):
    y = torch.cond(flag, lambda: x.narrow(0, 0, n).sum(), lambda: x.sum())
    return y + x.narrow(0, 0, n).sum()


@compiled(
    lambda: tw.Entry(
        narrows_in_a_branch, (torch.ones(4), 2, torch.tensor(False)), None, (None, DYNAMIC, None)
    )
)
def test_a_condition_inside_a_branch_does_not_hold_after_it(program):
    x, no = torch.ones(4), torch.tensor(False)
    assert program(x, 3, no) == 7
    with pytest.raises(tw.RunError, match=r"does not satisfy|must be at most"):
        program(x, 4000, no)


def test_an_unsupported_operator_in_a_body_is_named():
    with pytest.raises(tw.CompileError, match=r"^\S*test_loops.py:\d+: .*linalg_svdvals"):
        tw.compile(lambda x: map_rows(lambda y: torch.linalg.svdvals(y), x), (torch.ones(2, 3, 3),))


RECURRENT = {
    "projecting LSTM": lambda: nn.LSTM(6, 8, proj_size=5),
    "bidirectional GRU": lambda: nn.GRU(6, 8, batch_first=True, bidirectional=True),
    "RNN": lambda: nn.RNN(6, 24, num_layers=2, nonlinearity="relu", bias=False),
    "bidirectional LSTM": lambda: nn.LSTM(6, 24, 2, bias=False, bidirectional=True, proj_size=5),
    "deep GRU": lambda: nn.GRU(6, 24, bias=False, num_layers=3, dropout=0.5),
    "bidirectional RNN": lambda: nn.RNN(6, 24, bidirectional=True),
}


@pytest.mark.parametrize(
    "name",
    [
        *("projecting LSTM", "bidirectional GRU", "RNN"),
        *exhaustive("bidirectional LSTM", "deep GRU", "bidirectional RNN"),
    ],
)
def test_a_recurrent_layer_takes_any_length_and_batch(name, together):
    def entry(name):
        return tw.Entry(RECURRENT[name]().eval(), (torch.ones(5, 3, 6),), None, (MATRIX,))

    case = together(entry)
    program, model = case.program, case.entry.model
    for shape in (1, 1, 6), (40, 2, 6), (3, 19, 6):
        assert_like_module(program, model, torch.randn(shape))
    with pytest.raises(tw.ArgumentError, match="the program needs"):
        program(torch.randn(0, 0, 6))


def test_a_longer_sequence_takes_no_more_code():
    model, lengths = nn.LSTM(6, 24).eval(), {"short": 40, "long": 4000}
    program = tw.compile({k: tw.Entry(model, (torch.ones(n, 1, 6),)) for k, n in lengths.items()})
    assert len(dispatches(program["short"])) == len(dispatches(program["long"]))
    assert_like_module(program["long"], model, torch.randn(4000, 1, 6))


def maps_to_two_results(x):
    return map_rows(lambda row: (row.sin(), row.cos()), x)


@compiled(lambda: tw.Entry(maps_to_two_results, (torch.ones(3, 5),), None, (MATRIX,)))
def test_results_of_one_shape_are_each_written_in_place(program):
    x = torch.randn(50, 16)
    with tw.trace() as trace:
        torch.testing.assert_close(program(x), (x.sin(), x.cos()))
    copied = sum(each.bytes for each in trace.events if each.command.name == "COPY")
    assert copied <= 6 * x.nbytes


def scans_remainders(x):
    def step(state, row):
        return (state[0].fmod(7) + row, state[1] + state[0].flip(0)), state[1].fmod(3)

    (a, b), rows = scan(step, (x[0] * 3, x[0].exp()), x)
    return a.fmod(2), b[1:].fmod(2), rows[1:].fmod(2)


@compiled(lambda: tw.Entry(scans_remainders, (torch.ones(3, 5),), None, (MATRIX,)))
def test_irees_kernels_read_carried_tensors_of_dynamic_size(program):
    for shape in (1, 40), (4, 100):
        x = torch.rand(shape, dtype=torch.float32)
        torch.testing.assert_close(program(x), scans_remainders(x), rtol=0, atol=1e-4)


def test_loops_and_draws_on_a_gpu(gpu):
    model, x = nn.LSTM(2, 4).eval(), torch.randn(5, 1, 2)
    entries = {
        "lstm": tw.Entry(model, (x,), dynamic_shapes=({0: DYNAMIC},)),
        "collatz": tw.Entry(collatz, (torch.tensor(6),)),
        "draw": tw.Entry(torch.rand_like, (x,)),
    }
    program = tw.compile(entries, target=gpu)
    assert_like_module(program["lstm"], model, torch.randn(11, 1, 2))
    assert program["collatz"](torch.tensor(6)) == 8
    draws = [program["draw"], tw.compile(torch.rand_like, (x,))]
    assert torch.equal(*((each.seed(3), each(x))[1] for each in draws))


@pytest.mark.parametrize("is_calibrated", [True, *exhaustive(False)])
def test_a_recurrent_layer_in_int8(is_calibrated):
    model, x = nn.LSTM(128, 128).eval(), torch.randn(20, 8, 128)
    program = tw.compile(
        model, (x,), precision="int8", calibration=[(x,)] if is_calibrated else None
    )
    assert_like_module(program, model, x, tolerance=0.05)


def test_a_recurrent_layer_that_the_user_exported(tmp_path):
    model, x = nn.GRU(6, 24).eval(), torch.randn(2, 3, 6)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "gru.pt2")
    assert_like_module(tw.compile(torch.export.load(tmp_path / "gru.pt2")), model, x)


def counts(x, count):
    return x[:count] * count, torch.arange(count).sum(), count + 1


@compiled(lambda: tw.Entry(counts, (torch.ones(6, 2), 3), None, (None, DYNAMIC)))
def test_an_integer_argument_can_be_dynamic(program):
    x = torch.randn(6, 2)
    for count in (0, 1, 4, 9):
        torch.testing.assert_close(program(x, count), counts(x, count))
    with pytest.raises(tw.RunError, match="the argument count must be at least 0"):
        program(x, -1)
    with pytest.raises(tw.ArgumentError, match=r"args\[1\] must be an integer"):
        program(x, 2.5)


@compiled(
    lambda: tw.Entry(
        lambda x, n: x.view(n, -1) if n % 2 else x, (torch.ones(30), 3), None, (None, DYNAMIC)
    )
)
def test_a_branch_on_an_integer_argument_is_checked(program):
    x = torch.randn(30)
    assert torch.equal(program(x, 5), x.view(5, 6))
    for count in (2, 7):
        with pytest.raises(tw.RunError, match="does not satisfy"):
            program(x, count)
