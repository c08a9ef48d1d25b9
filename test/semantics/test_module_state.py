"""Whatever a call changes in a module is state, makes no difference, or is refused by its name."""

import collections
import copy
import textwrap
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import tilewright as tw
from support import DYNAMIC

slow = pytest.mark.slow


@dataclass(slots=True)
class Memo:
    last: torch.Tensor


def module(setup, step):
    """`m` lies inside another module, and `y` starts as `x`."""
    scope = {"torch": torch, "nn": nn, "np": np, "Memo": Memo, "deque": collections.deque}
    scope["z"] = lambda: torch.arange(3.0)
    body = textwrap.indent(step, " ")
    exec(f"def forward(m, x):\n y = x\n{body}\n return y", scope)
    inner = type("Inner", (nn.Module,), {"forward": scope["forward"]})()
    exec(setup, scope | {"m": inner})
    return nn.Sequential(inner).eval()


def assert_follows(setup, step):
    model, eager = module(setup, step), module(setup, step)
    before = repr(vars(model[0]))
    program = tw.compile(model, (torch.ones(3),))
    assert repr(vars(model[0])) == before
    inputs = torch.randn(4, 3)
    with torch.no_grad():
        expected = [eager(x.clone()).clone() for x in inputs]
    torch.testing.assert_close([program(x.clone()) for x in inputs], expected)
    program.reset()
    torch.testing.assert_close(program(inputs[0]), expected[0])
    return [each.name for each in program.signature.state]


def buffers(*names):
    return "; ".join(f"m.register_buffer('{name}', z() * {at})" for at, name in enumerate(names, 1))


@pytest.mark.parametrize(
    ("setup", "step", "state"),
    [
        ("m.t = z()", "m.t += 1; y = x * m.t", ["0.t"]),
        ("m.t = z()", "y = m.t; m.t = m.t + x", ["0.t"]),
        (buffers("a", "b"), "m.a, m.b = m.b + x, m.a; y = m.a - m.b", ["0.a", "0.b"]),
        ("m.s = (z(),) * 2", "h, c = m.s; y = h * c; m.s = (h + x, c - x)", 2),
        ("m.s = {'k': [z()]}", "m.s['k'][0][1:] += x[1:]; y = m.s['k'][0] * 2", 1),
        ("m.memo = Memo(z())", "y = x - m.memo.last; m.memo.last = x", 1),
        ("m.q = deque([z(), z() * 2])", "m.q.append(x); y = m.q.popleft() + 1", 2),
        (buffers("a") + "; m.b = m.a", "m.a.add_(x); y = m.b * 2", ["0.a"]),
        (buffers("a"), "m.a.data.mul_(0.5).add_(x); y = m.a.data * 2", ["0.a"]),
        (buffers("a") + "; m.old = m.a", "y = m.old + 1; m.old = m.a; m.a = m.a + x", 2),
        ("m.t = z(); m.calls = 0", "m.calls += 1; m.t = m.t * x; y = m.t + 1", ["0.t"]),
    ],
)
def test_a_tensor_that_a_call_changes_is_state(setup, step, state):
    names = assert_follows(setup, step)
    assert len(names) == state if isinstance(state, int) else sorted(names) == state


@pytest.mark.parametrize(
    ("setup", "step"),
    [
        ("m.seen = z()", "m.seen = y = x.relu()"),
        ("m.rnn = nn.GRU(3, 3)", "y = m.rnn(x[None])[0][0]"),
        ("m.seen = None", "m.seen = x.relu(); y = m.seen + 1"),
        ("m.table = None", "if m.table is None: m.table = z(); m.table[1:] *= 3\ny = x * m.table"),
        ("m.log = []", "m.log.append(x); y = x * torch.tensor([1, 2, 3])"),
        pytest.param("m.fc = nn.utils.weight_norm(nn.Linear(3, 3))", "y = m.fc(x)", marks=slow),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_change_that_no_later_call_feels_needs_no_state(setup, step):
    assert assert_follows(f"torch.manual_seed(0); {setup}", step) == []


@pytest.mark.parametrize(
    ("setup", "step", "name"),
    [
        ("m.n = 0", "m.n += 1; y = x * m.n", "0.n"),
        ("m.n = 0", "m.n += 1; y = x * 2 if m.n > 100 else x + 1", "0.n"),
        ("m.first = True", "y = x * 2 if m.first else x * 3; m.first = False", "0.first"),
        ("m.h = None", "m.h = x if m.h is None else m.h + x; y = m.h * 1", "0.h"),
        ("m.h = None", "if m.h is None: m.h = z()\nm.h[:1] += 1; y = x * m.h", "0.h"),
        ("", "y = x + getattr(m, 'last', 0); m.last = x", "0.last"),
        ("m.k = z()[:0]", "m.k = torch.cat([m.k, x]); y = x * m.k.sum()", "0.k"),
        ("m.log = []", "m.log.append(x); y = sum(m.log[-5:])", r"0.log\[0\]"),
        ("m.a = np.zeros(3, 'f4')", "m.a += 1; y = x * float(m.a[0])", r"0.a\[...\]"),
        (buffers("b"), "m.b.data = m.b + x; y = m.b * 1", "0.b"),
        ("m.t = z()", "m.t.data = m.t + x; y = m.t * 1", "0.t"),
        ("m.a = m.b = z()", "m.b.add_(1); y = m.a + x; m.a = x * 2", "0.a"),
    ],
)
def test_any_other_change_is_refused_by_its_name(setup, step, name):
    model = module(setup, step)
    before = repr(vars(model[0]))
    with pytest.raises(tw.CompileError, match=f"'{name}'"):
        tw.compile(model, (torch.ones(3),))
    assert repr(vars(model[0])) == before


@pytest.mark.slow
def test_a_function_has_state_in_its_variables():
    total, last, count = torch.zeros(3), torch.ones(3), 0

    def accumulate(x):
        nonlocal last
        difference, last = total.add_(x) - last, x
        return difference

    def counting(x):
        nonlocal count
        count += 1
        return x * count

    program = tw.compile(accumulate, (torch.ones(3),))
    assert {each.name for each in program.signature.state} == {"total", "last"}
    for x in torch.randn(3, 3):
        torch.testing.assert_close(program(x), accumulate(x))
    with pytest.raises(tw.CompileError, match="'count'"):
        tw.compile(counting, (torch.ones(3),))
    assert count == 0


def test_a_context_is_carried_across_chunks_of_any_length():
    model = module("m.left = z()[:2]", "y = torch.cat([m.left, x]); m.left = y[-2:]; y = y.diff()")
    program, eager = (
        tw.compile(model, (torch.ones(5),), None, ({0: DYNAMIC},)),
        copy.deepcopy(model),
    )
    for x in map(torch.randn, (4, 2, 9)):
        torch.testing.assert_close(program(x), eager(x))
