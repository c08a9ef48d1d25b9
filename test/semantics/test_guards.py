"""Conditions on sizes are checked at each call, and conditions on values inside it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import tilewright as tw
from support import DYNAMIC, fenced
from together import compiled

N = Dim("n", min=3, max=9)


def ones(*shapes):
    return [torch.randn(shape) for shape in shapes]


@compiled(lambda: tw.Entry(lambda a, b: b[1::2] + a, ones(4, 9), None, ({0: N}, {0: 2 * N + 1})))
def test_ranges_and_derived_sizes(program):
    a, b = ones(9, 19)
    torch.testing.assert_close(program(a, b), b[1::2] + a)
    for sizes, message in [((2, 5), "between 3 and 9"), ((10, 21), "between"), ((4, 10), r"2\*n")]:
        with pytest.raises(tw.ArgumentError, match=message):
            program(*ones(*sizes))


class Branching(nn.Module):
    def forward(self, x, pair):
        if x.shape[0] % 4 == 0 and x.shape[0] > pair["y"].shape[0]:
            return x.view(-1, 4)
        return x


@pytest.mark.slow
@pytest.mark.parametrize("saved", [False, True])
def test_guards_of_branches_hold_in_a_saved_program_too(tmp_path, saved):
    x, y = ones(16, 3)
    shapes = ({0: DYNAMIC}, {"y": {0: DYNAMIC}})
    source = torch.export.export(Branching(), (x, {"y": y}), dynamic_shapes=shapes)
    if saved:
        torch.export.save(source, tmp_path / "model.pt2")
        source = tmp_path / "model.pt2"
    tw.compile(source).save(tmp_path / "model.vmfb")
    program = tw.load(tmp_path / "model.vmfb")
    assert program(torch.ones(24), {"y": y}).shape == (6, 4)
    with pytest.raises(tw.ArgumentError, match=r"% 4.*dimension 0 of argument 0 \(x\)\) is 18"):
        program(torch.ones(18), {"y": y})
    with pytest.raises(tw.ArgumentError, match="d0 > d1"):
        program(x, {"y": torch.ones(16)})


@compiled(lambda: tw.Entry(lambda x, *, gain: x * gain, ones(2), {"gain": 2}))
def test_a_fixed_scalar_is_checked(program):
    with pytest.raises(tw.ArgumentError, match="fixed to 2 at compile time"):
        program(torch.ones(2), gain=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "least"),
    [
        (lambda x: (x[:2], x[1:], x[-2:], x[::2], x[:-1]), 0),
        (lambda x: (x.sum(0), x.mean(0), x.prod(), x.any(0), x.cumsum(0), x.softmax(0)), 0),
        (lambda x: (x.T @ x, x @ x.T, torch.cat([x, x]), x.flip(0), x.reshape(-1)), 0),
        (lambda x: (x.roll(2, 0), x.logsumexp(0), F.batch_norm(x, *torch.ones(2, 3))), 0),
        (lambda x: (x.sort(0), x[x > 0], F.pad(x, (0, 0, 1, 2)), F.layer_norm(x, [3])), 0),
        (lambda x: (x[-1], x.amax(0), x.argmin()), 1),
        (lambda x: x[1], 2),
        (lambda x: x.squeeze(), 2),
        (lambda x: x * 2 if x.shape[0] > 1 else x, 2),
        (lambda x: x if x.shape[0] == 1 else x * 2, 2),
    ],
)
def test_sizes_zero_and_one_work_or_are_refused(function, least, together):
    def entry(function, least):
        return tw.Entry(function, ones((5, 3)), None, ({0: DYNAMIC},))

    program = together(entry).program
    for rows in (1, 2, 7) if least == 2 else (0, 1, 2, 7):
        x = fenced(torch.randn(rows, 3))
        if rows < least:
            with pytest.raises(tw.ArgumentError, match=f"is {rows}"):
                program(x)
        else:
            torch.testing.assert_close(program(x), function(x), equal_nan=True)


# Each function, and whether it counts a negative index from the end.
INDEXING = {
    "index": (lambda x, i: x[i], True),
    "index_put": (lambda x, i: x.index_put((i,), x[:3], accumulate=True), True),
    "embedding": (lambda x, i: F.embedding(i, x), False),
    "index_fill": (lambda x, i: x.index_fill(0, i, 7), True),
    "take": (lambda x, i: x[:, 0].take(i), True),
    "index_select": (lambda x, i: x.index_select(0, i), False),
    "gather": (lambda x, i: x.gather(0, i[:, None]), False),
    "scatter": (lambda x, i: x.scatter(0, i[:, None], x), False),
    "index_add": (lambda x, i: x.index_add(0, i, x[:3]), False),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:3]), False),
    "one_hot": (lambda x, i: F.one_hot(i, 5), False),
    "nll_loss": (lambda x, i: F.nll_loss(x.T, i), False),
}


@pytest.mark.parametrize("name", INDEXING)
def test_a_bad_index_raises_and_does_no_harm(name, together):
    def entry(name):
        return tw.Entry(INDEXING[name][0], (torch.ones(5, 3), torch.tensor([0, 1, 2])))

    function, wraps = INDEXING[name]
    x, good = fenced(torch.randn(5, 3)), torch.tensor([4, -5 if wraps else 0, 4])
    before, program = x.clone(), together(entry).program
    for bad in (5, -6 if wraps else -1, 2**32, 2**62, -(2**63)):
        with pytest.raises(tw.RunError, match=r"test_guards.py:\d+: an index is out of range"):
            program(x, torch.tensor([0, bad, 1]))
    torch.testing.assert_close(program(x, good), function(x, good))
    assert torch.equal(x, before)


@compiled(
    lambda: tw.Entry(
        lambda x, i: x[i], (torch.ones(3), torch.tensor([0, 1])), None, ({0: DYNAMIC},) * 2
    )
)
def test_indices_into_nothing_are_refused(program):
    indices = torch.tensor([0, 1])
    assert program(torch.ones(0), indices[:0]).shape == (0,)
    with pytest.raises(tw.ArgumentError):
        program(torch.ones(0), indices)


def sized_by_data(x, count):
    n = count.item()
    torch._check(n >= 0)
    return x.narrow(0, 0, n), x.nonzero(), x.unique(return_counts=True), n


@pytest.mark.slow
@compiled(lambda: tw.Entry(sized_by_data, (torch.ones(4), torch.tensor(2))))
def test_sizes_that_depend_on_data(program):
    x = torch.tensor([3.0, 0, 1, 3])
    for count in map(torch.tensor, (0, 4)):
        torch.testing.assert_close(program(x, count), sized_by_data(x, count))
    for count in map(torch.tensor, (-1, 5)):
        with pytest.raises(tw.RunError, match="depends on the data"):
            program(x, count)


def indexes_in_a_branch(x, i):
    y = torch.cond(i[0] < 3, lambda x, i: x[i] @ x, lambda x, i: x[:2] * 2, (x, i))
    return y + 1, torch.cond(x.shape[0] > 2, torch.cos, torch.sin, (y,))


@pytest.mark.slow
@compiled(lambda: tw.Entry(indexes_in_a_branch, (torch.ones(3, 3), torch.tensor([0, 1]))))
def test_only_the_branch_that_is_taken_can_fail(program):
    x = torch.randn(3, 3)
    for index in map(torch.tensor, ([2, 1], [9, 9])):
        torch.testing.assert_close(program(x, index), indexes_in_a_branch(x, index))
    with pytest.raises(tw.RunError, match="out of range"):
        program(x, torch.tensor([0, 9]))


TABLE = torch.arange(8.0).sin()


@compiled(lambda: tw.Entry(lambda x: TABLE[: x.shape[0]] + x, ones(5), None, ({0: DYNAMIC},)))
def test_a_table_serves_up_to_its_length(program):
    assert torch.equal(program(torch.zeros(8)), TABLE)
    with pytest.raises(tw.ArgumentError, match="is 9"):
        program(torch.zeros(9))


@compiled(
    lambda: tw.Entry(
        lambda x, extra: (x * 2, extra["y"] + 1),
        (torch.ones(4, 6),),
        {"extra": {"y": torch.ones(5)}},
        {"x": [Dim("batch"), 2 * Dim("half")], "extra": {"y": {0: Dim("items")}}},
    )
)
def test_a_dim_keeps_its_name_wherever_it_is_given(program):
    assert list(map(str, program.signature.inputs)) == ["f32[batch,2*half]", "f32[items]"]


@pytest.mark.parametrize(
    "code",
    [
        "open({!r}, 'w')",
        "torch.save(1, {!r})",
        "L['x'].numpy().tofile({!r})",
        "L.__class__",
        "9**9**9",
    ],
)
def test_a_guard_is_read_and_never_run(code, tmp_path):
    exported = torch.export.export(nn.ReLU(), (), {"input": torch.ones(3)})
    exported._guards_code = [code.format(str(tmp_path / "ran")).replace("'x'", "'input'")]
    with pytest.raises(tw.CompileError, match="no formula of sizes"):
        tw.compile(exported)
    assert not list(tmp_path.iterdir())
