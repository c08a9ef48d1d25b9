"""`bench` and `profile`, and the counts of work behind them. No test depends on a speed."""

import json
import random
import re

import pytest
import torch
from torch.nn import functional as F

import tilewright as tw
from support import DYNAMIC
from tilewright.analysis.costs.formula import Formula, extreme
from tilewright.insight.profile import time_shares
from tilewright.insight.roofline import Probes
from tilewright_runtime.format.sizes import evaluate
from tilewright_runtime.tracing.events import Command, Event

HIDDEN = 2 * 64 * 256 * 784


@pytest.fixture
def mlp(tilewright):
    tilewright("compile {root}/samples/mlp.py:Mlp --input f32[batch,784] -o mlp.vmfb")
    return "mlp.vmfb --input 64x784xf32 --seconds 0.05"


@pytest.mark.slow
def test_bench_and_profile(tilewright, mlp):
    assert re.search(r"median .*\nspread .*\n.*GFLOP/s\n.*GB/s", tilewright(f"bench {mlp}").out)
    bench = json.loads(tilewright(f"bench {mlp} --json").out)
    times = [bench["seconds"][each] for each in ("min", "p10", "median", "p90", "max")]
    assert times == sorted(times)
    assert bench["gflop_per_second"] == pytest.approx(bench["operations"] / times[2] / 1e9)

    profile = json.loads(tilewright(f"profile {mlp} --json").out)
    first, roof = profile["dispatches"][0], profile["rooflines"]["cpu"]
    assert first["module"] == "hidden" and HIDDEN < first["operations"] < 1.05 * HIDDEN
    assert first["source"].endswith("mlp.py:16")
    assert first["least_seconds"] >= HIDDEN / roof["flops"]
    assert first["roofline_share"] == pytest.approx(first["least_seconds"] / first["seconds"])
    assert sum(each["operations"] for each in profile["dispatches"]) == bench["operations"]
    assert profile["most_to_gain"] == max(profile["dispatches"], key=lambda x: x["seconds_to_gain"])
    assert "expected a positive number" in tilewright(f"profile {mlp} --seconds nan", 2).err


@pytest.mark.slow
def test_a_profile_on_vulkan(tilewright, vulkan):
    tilewright(f"compile models.py:net --input 5x8xf32 --target {vulkan} -o net.vmfb")
    printed = tilewright("profile net.vmfb --input 5x8xf32 --seconds 0.05").out
    assert re.search(r"%.*net_dispatch_1_mmt4d_5x20x8\w+ +models.py:19", printed)
    assert "roofline of the gpu" in printed and "most to gain: " in printed


def test_each_moment_goes_to_one_dispatch_or_is_shared():
    def event(command, start, seconds=None, dispatch=None):
        return Event(command, "cpu", "", None, start, seconds, dispatch=dispatch)

    call = [
        event(Command.ALLOC, 0),
        *(event(Command.LAUNCH, 1, 4, 0), event(Command.LAUNCH, 3, 4, 1)),
        *(event(Command.BARRIER, 7, 1), event(Command.LAUNCH, 8, 2, 2)),
        *(event(Command.COPY, 10), event(Command.BARRIER, 10, 5), event(Command.LAUNCH, 15, 1, 0)),
    ]
    assert time_shares(call) == {0: 2 + 1 + 1, 1: 1 + 2, 2: 1 + 2}


@pytest.mark.slow
def test_work_counts_what_is_touched():
    table, filters = torch.randn(1000, 32), torch.randn(8, 4, 3, 3)

    def function(ids, image, square):
        return table[ids], F.conv2d(image, filters, stride=2), square @ square, image[:, 1] + 1

    args = [torch.arange(5), torch.ones(1, 4, 9, 9), torch.ones(6, 6, dtype=torch.int64)]
    program = tw.compile(function, args, None, ({0: DYNAMIC}, None, {0: DYNAMIC, 1: DYNAMIC}))
    amounts = program.amounts([torch.arange(7), args[1], torch.ones(10, 10, dtype=torch.int64)])
    works = [each.work for each in program.manifest.dispatches]
    found = {tuple(map(amounts, (x.operations, x.bytes, x.stored_bytes))) for x in works}
    assert (0, 7 * 8 + 2 * 7 * 32 * 4, 7 * 32 * 4) in found
    assert (2 * 10**3, 2 * 100 * 8, 0) in found
    assert (81, 2 * 81 * 4, 0) in found
    assert 2 * 16 * 8 * 36 in {operations for operations, _, _ in found}


def test_formulas_have_the_values_of_their_arithmetic(seed):
    rng = random.Random(seed)
    known = {"a": rng.randrange(50), "b": rng.randrange(1, 50)}
    pairs = [(Formula.of(x), known.get(x, x)) for x in ("a", "b", 1, 6, 64)]
    for _ in range(40):
        (f, x), (g, y) = rng.choice(pairs), rng.choice(pairs[:7])
        made = [(f + g, x + y), (f * g, x * y), (extreme("min", [f, g], {}), min(x, y))]
        made.append((extreme("max", [f - g, Formula.of(0)], {}), max(x - y, 0)))
        if y:
            made += [(f // g, x // y), (f % g, x % y), (f.ceildiv(g), -(-x // y))]
        assert [evaluate(str(formula), known) for formula, _ in made] == [n for _, n in made]
        pairs.append(rng.choice(made))


@pytest.mark.slow
def test_the_bandwidth_probe_must_read_its_rows_in_every_round():
    """A round whose number is zero reads the first row, so no load can be hoisted."""
    streams = [torch.randint(9, (2, 100)).float() for _ in range(8)]
    rows = sum(streams).sum(1)
    totals = Probes("host", 2)._stream(*streams, torch.tensor([1.0, 0, 1]))
    torch.testing.assert_close(totals, 2 * rows + rows[0])
