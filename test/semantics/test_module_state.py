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


@dataclass(slots=True)
class Memo:
    last: torch.Tensor


def inner_module(setup, step):
    """Returns a module `m` that `setup` has prepared. Its call runs `step`, with `y` set to `x`."""
    scope = {"torch": torch, "nn": nn, "np": np, "Memo": Memo, "deque": collections.deque}
    scope["z"] = lambda: torch.arange(3.0)
    body = textwrap.indent(step, " ")
    exec(f"def forward(m, x):\n y = x\n{body}\n return y", scope)
    inner = type("Inner", (nn.Module,), {"forward": scope["forward"]})()
    torch.manual_seed(0)
    exec(setup, scope | {"m": inner})
    return inner.eval()


def module(setup, step):
    return nn.Sequential(inner_module(setup, step))


class SideBySide(nn.ModuleDict):
    """Calls each case on an argument of its own, so that one compile serves them all."""

    def forward(self, xs):
        return {name: each(xs[name]) for name, each in self.items()}


def compile_all(cases):
    model = SideBySide({name: inner_module(*case[:2]) for name, case in cases.items()})
    before = {name: repr(vars(each)) for name, each in model.items()}
    program = tw.compile(model, ({name: torch.ones(3) for name in cases},))
    assert {name: repr(vars(each)) for name, each in model.items()} == before
    return program


def assert_follows(program, cases, name):
    """Compares one case's results with eager PyTorch's over several calls, and after a reset."""

    def call(x):
        return program({each: x.clone() for each in cases})[name]

    eager, inputs = inner_module(*cases[name][:2]), torch.randn(4, 3)
    with torch.no_grad():
        expected = [eager(x.clone()).clone() for x in inputs]
    program.reset()
    torch.testing.assert_close([call(x) for x in inputs], expected)
    program.reset()
    torch.testing.assert_close(call(inputs[0]), expected[0])


def state_of(program, name):
    names = (each.name for each in program.signature.state)
    return sorted(each[len(name) + 1 :] for each in names if each.startswith(name))


def buffers(*names):
    return "; ".join(f"m.register_buffer('{name}', z() * {at})" for at, name in enumerate(names, 1))


# The setup, the step, and the names of the state or the number of its tensors.
WITH_STATE = {
    "written": ("m.t = z()", "m.t += 1; y = x * m.t", ["t"]),
    "rebound": ("m.t = z()", "y = m.t; m.t = m.t + x", ["t"]),
    "swapped": (buffers("a", "b"), "m.a, m.b = m.b + x, m.a; y = m.a - m.b", ["a", "b"]),
    "in_tuple": ("m.s = (z(),) * 2", "h, c = m.s; y = h * c; m.s = (h + x, c - x)", 2),
    "in_dict": ("m.s = {'k': [z()]}", "m.s['k'][0][1:] += x[1:]; y = m.s['k'][0] * 2", 1),
    "in_slot": ("m.memo = Memo(z())", "y = x - m.memo.last; m.memo.last = x", 1),
    "in_queue": ("m.q = deque([z(), z() * 2])", "m.q.append(x); y = m.q.popleft() + 1", 2),
    "two_names": (buffers("a") + "; m.b = m.a", "m.a.add_(x); y = m.b * 2", ["a"]),
    "by_data": (buffers("a"), "m.a.data.mul_(0.5).add_(x); y = m.a.data * 2", ["a"]),
    "delayed": (buffers("a") + "; m.old = m.a", "y = m.old + 1; m.old = m.a; m.a = m.a + x", 2),
    "counted": ("m.t = z(); m.calls = 0", "m.calls += 1; m.t = m.t * x; y = m.t + 1", ["t"]),
}
WITHOUT_STATE = {
    "never_read": ("m.seen = z()", "m.seen = y = x.relu()"),
    "flat_weights": ("m.rnn = nn.GRU(3, 3)", "y = m.rnn(x[None])[0][0]"),
    "read_at_once": ("m.seen = None", "m.seen = x.relu(); y = m.seen + 1"),
    "memo": ("m.t = None", "if m.t is None: m.t = z(); m.t[1:] *= 3\ny = x * m.t"),
    "log": ("m.log = []", "m.log.append(x); y = x * torch.tensor([1, 2, 3])"),
    "weight_norm": ("m.fc = nn.utils.weight_norm(nn.Linear(3, 3))", "y = m.fc(x)"),
}


@pytest.fixture(scope="module")
def with_state():
    return compile_all(WITH_STATE)


@pytest.fixture(scope="module")
def without_state():
    return compile_all(WITHOUT_STATE)


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_STATE)
def test_a_tensor_that_a_call_changes_is_state(name, with_state):
    assert_follows(with_state, WITH_STATE, name)
    found, wanted = state_of(with_state, name), WITH_STATE[name][2]
    assert (len(found) if isinstance(wanted, int) else found) == wanted


@pytest.mark.slow
@pytest.mark.parametrize("name", WITHOUT_STATE)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_change_that_no_later_call_feels_needs_no_state(name, without_state):
    assert_follows(without_state, WITHOUT_STATE, name)
    assert not without_state.signature.state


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


@pytest.mark.slow
def test_a_context_is_carried_across_chunks_of_any_length():
    model = module("m.left = z()[:2]", "y = torch.cat([m.left, x]); m.left = y[-2:]; y = y.diff()")
    program, eager = (
        tw.compile(model, (torch.ones(5),), None, ({0: DYNAMIC},)),
        copy.deepcopy(model),
    )
    for x in map(torch.randn, (4, 2, 9)):
        torch.testing.assert_close(program(x), eager(x))
