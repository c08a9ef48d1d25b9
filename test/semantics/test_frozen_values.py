"""What would differ in the next eager call, and not in the program's, is refused."""

import datetime
import itertools
import logging
import os
import random
import secrets
import time
import types
import uuid
from random import gauss
from time import perf_counter

import numpy as np
import pytest
import sympy.core.random
import torch
from torch import manual_seed, nn

import tilewright as tw
from support import DYNAMIC
from tilewright.frontend.export import export

GENERATOR, COUNTER, STATE = np.random.default_rng(0), itertools.count(), torch.get_rng_state()


def seed_set_inside_forward(x):
    torch.manual_seed(7)
    first = torch.randn_like(x)
    torch.manual_seed(7)
    return x + first - torch.randn_like(x)


def forked(x):
    with torch.random.fork_rng():
        return x + torch.randn_like(x)


@pytest.mark.parametrize(
    "function",
    [
        seed_set_inside_forward,
        forked,
        lambda x: (manual_seed(7), torch.randn_like(x))[1],
        lambda x: (torch.set_rng_state(STATE), torch.randn_like(x))[1],
        lambda x: (torch.default_generator.manual_seed(7), torch.randn_like(x))[1],
    ],
)
def test_a_seed_that_the_model_sets_is_refused(function):
    state = torch.manual_seed(7).get_state()
    with pytest.raises(tw.CompileError, match=r"program\.seed"):
        tw.compile(function, (torch.ones(3),))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("function", "source"),
    [
        (lambda x: x * random.random(), "random.random"),
        (lambda x: x if random.random() < 0.999 else -x, "random.random"),
        (lambda x: x + gauss(0, 1), "'random'"),
        (lambda x: x + random.Random().random(), "from the system"),
        (lambda x: x + torch.from_numpy(np.random.randn(3)), "'numpy.random'"),
        (lambda x: x + GENERATOR.normal(), "GENERATOR"),
        (lambda x: x + np.random.default_rng().normal(), "os.urandom"),
        (lambda x: x + os.urandom(1)[0], "os.urandom"),
        (lambda x: x + secrets.randbelow(9), "os.urandom"),
        (lambda x: time.time() % 1 * x, "time.time"),
        (lambda x: x + torch.tensor([perf_counter()]), "time.perf_counter"),
        (lambda x: x + int(time.time() / 86400), "time.time"),
        (lambda x: (x, time.monotonic()), "time.monotonic"),
        (lambda x: x + time.localtime().tm_year, "time.localtime"),
        (lambda x: x + datetime.datetime.now().hour, "datetime.now"),
        (lambda x: x + next(COUNTER), "COUNTER"),
    ],
)
def test_a_value_that_differs_in_each_call_is_refused(function, source):
    before = random.getstate(), repr(COUNTER), time.time, perf_counter, datetime.datetime
    with pytest.raises(tw.CompileError, match=f"{source}.* cannot repeat"):
        tw.compile(function, (torch.ones(3),))
    assert (random.getstate(), repr(COUNTER), time.time, perf_counter, datetime.datetime) == before


class Timed(nn.Module):
    def __init__(self):
        super().__init__()
        self.clock, self.seconds, self.total = time.monotonic, [], 0.0

    def forward(self, x):
        start, is_dropped = self.clock(), random.uniform(0, 1) < 0.1
        y = x if self.training and is_dropped else x * random.Random(0).random()
        self.seconds.append(elapsed := self.clock() - start)
        self.total += elapsed
        logging.info("%s took %f s", uuid.uuid4(), elapsed)
        print(f"{datetime.datetime.now():%Y}: {1000 * elapsed:.0f} ms", "%.1f s" % elapsed)  # noqa: UP031
        return y


def test_a_generator_of_the_models_own_is_refused():
    generator = torch.Generator()
    with pytest.raises(tw.CompileError, match="passes a `generator`"):
        tw.compile(lambda x: x + torch.rand(4, generator=generator), (torch.ones(4),))


@pytest.mark.slow
def test_a_model_may_time_itself_and_log(capsys):
    model, x = Timed().eval(), torch.randn(3)
    program = tw.compile(model, (x,))
    assert (model.clock, model.seconds, model.total) == (time.monotonic, [], 0.0)
    assert capsys.readouterr().out.startswith(time.strftime("%Y: "))
    torch.testing.assert_close(program(x), model(x))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda xs, named: xs.append(xs[0] * 2) or xs[0] + 1, r"xs\[2\]"),
        (lambda xs, named: xs.reverse() or xs[0] + 1, r"xs\[0\]"),
        (lambda xs, named: named.pop("a") + 1, r"named\['a'\]"),
        (lambda xs, named: named.update(a=xs[0] + 1), r"named\['a'\]"),
    ],
)
def test_a_change_to_a_container_among_the_arguments_is_refused(function, name):
    with pytest.raises(tw.CompileError, match=f"changes '{name}'.* change a copy"):
        tw.compile(function, ([torch.ones(3), torch.ones(3)],), {"named": {"a": torch.ones(3)}})


@pytest.mark.slow
def test_a_tensor_in_a_container_is_written_back():
    def function(xs, **options):
        xs[0] += options.pop("step")

    program, xs = tw.compile(function, ([torch.ones(3)],), {"step": 2}), [torch.ones(3)]
    program(xs, step=2)
    assert xs[0].tolist() == [3, 3, 3]


def test_a_count_in_a_hook_or_in_a_default_is_refused():
    counts, layer = [0], nn.ReLU()

    def scale(_module, _args, y):
        counts[0] += 1
        return y * counts[0]

    def remembering(x, seen=[]):  # noqa: B006
        seen.append(x)
        return x * len(seen)

    layer.register_forward_hook(scale)
    for model, name in [(nn.Sequential(layer), "counts"), (remembering, "__defaults__")]:
        with pytest.raises(tw.CompileError, match=f"a call changes .*{name}"):
            tw.compile(model, (torch.ones(3),))


@pytest.mark.parametrize("counts", [[0] * 20_000, np.zeros(200_000)], ids=["list", "array"])
def test_a_count_in_a_large_container_is_refused(counts):
    def function(x):
        counts[7] += 1
        return x * float(counts[7])

    with pytest.raises(tw.CompileError, match="a call changes 'counts"):
        tw.compile(function, (torch.ones(3),))


class Memoizing(nn.Module):
    def __init__(self, is_checked):
        super().__init__()
        self.is_checked, self.table = is_checked, None

    def forward(self, x):
        if self.table is None or (self.is_checked and self.table.shape[0] < x.shape[0]):
            self.table = torch.arange(x.shape[0])
        return x + (self.table[: x.shape[0]] if self.is_checked else self.table.sum())


def test_a_memo_of_the_first_calls_size_is_refused_unless_later_calls_check_it():
    example = (torch.ones(3),), {}, ({0: DYNAMIC},)
    with pytest.raises(tw.CompileError, match="a call changes 'table'"):
        export(Memoizing(is_checked=False), *example)
    traced = export(Memoizing(is_checked=True), *example).module()
    assert traced(torch.zeros(4)).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("folder", ["/home/a/.local/lib/site-packages", "/usr/lib/dist-packages"])
def test_a_library_outside_the_environment_may_read_the_clock(folder):
    library = {"__name__": "progress", "time": time}
    source = "def is_due(): return bool(time.time() > 0)"
    exec(compile(source, f"{folder}/progress.py", "exec"), library)
    module = types.ModuleType("progress")
    module.is_due = library["is_due"]
    traced = export(lambda x: (module.is_due(), x + 1)[1], (torch.ones(2),), {}, None)
    assert traced.module()(torch.zeros(2)).tolist() == [1, 1]


def test_the_draws_of_sympy_are_not_the_models(monkeypatch):
    """SymPy shuffles its assumptions as PyTorch reasons about sizes, wherever it is installed."""
    monkeypatch.setattr(sympy.core.random, "__file__", "/opt/python/sympy/core/random.py")

    def function(x):
        sympy.core.random._assumptions_shuffle([1, 2, 3])
        return x + 1

    traced = export(function, (torch.ones(2),), {}, None)
    assert traced.module()(torch.zeros(2)).tolist() == [1, 1]
