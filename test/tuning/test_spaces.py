"""Whatever schedule the tuner may choose gives the right answer."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from einsums import Einsum, draw_case
from loop_nests import draw_nest
from support import DYNAMIC, assert_like_module, dispatches, require_target
from tilewright import pipeline
from tilewright.analysis.dispatches import dispatch_calls
from tilewright.codegen.kinds import kind_of, spaces_of
from tilewright.codegen.spaces.space import Setting
from tilewright.core.options import Options
from tilewright.frontend.sources import import_model
from tilewright.schedule.tuning_log import Outcome, TuningLog, TuningRecord
from tilewright.targets import Targets


def einsum(rng):
    case = Einsum(draw_case(rng, 20_000_000))
    return case.in_float32, [torch.randn_like(x) for x in case.examples], case.dynamic_shapes, {}


def convolutions(rng):
    channels, size = rng.choice([3, 16, 24, 64]), rng.choice([1, 3, 3, 5])
    middle, features = rng.choice([16, 32, 40]), rng.randint(1, 130)
    layers = torch.nn.Sequential(
        torch.nn.Conv2d(channels, middle, size, rng.randint(1, 2), size // 2),
        torch.nn.Conv2d(middle, middle, 3, rng.randint(1, 2), rng.randint(0, 1), groups=middle),
        torch.nn.ReLU6(),
        torch.nn.Conv2d(middle, features, 1),
    )
    x = torch.randn(2, channels, rng.randint(12, 30), rng.randint(12, 30))
    return layers, [x], rng.choice([None, [{0: DYNAMIC, 3: DYNAMIC}]]), {}


def attention(rng):
    queries, keys, depth = rng.randint(2, 150), rng.randint(2, 300), rng.choice([16, 40, 64])
    args = [torch.randn(3, size, depth) for size in (queries, keys, keys)]
    is_causal, shapes = rng.random() < 0.5, rng.choice([None, [{1: DYNAMIC}] * 3])
    return lambda *x: F.scaled_dot_product_attention(*x, is_causal=is_causal), args, shapes, {}


def gated(rng, **settings):
    depth, width = rng.choice([96, 200, 1100]), rng.randint(20, 300)
    gate, up = torch.randn(2, width, depth).to(rng.choice([torch.float32, torch.float16])).float()

    def layer(x):
        x = F.rms_norm(x, [depth])
        return F.silu(x @ gate.T) * (x @ up.T)

    return (
        layer,
        [torch.randn(rng.randint(2, 140), depth)],
        rng.choice([None, [{0: DYNAMIC}]]),
        settings,
    )


def nests(rng):
    return *draw_nest(rng), {}


FAMILIES = {each.__name__: each for each in (convolutions, gated, attention, einsum)} | {
    **{f"nests {each}": nests for each in "abc"},
    "int8": partial(gated, weights="int8"),
    "int4": partial(gated, weights="int4"),
    "bf16": partial(gated, precision="bf16"),
}


def write_random_log(rng, path, function, args, shapes, options):
    """With the end of a random walk through each space."""
    log = TuningLog.for_appending(path)
    with pipeline.compilation(options):
        pipeline.run_stages(unit := import_model(function, args, {}, shapes), options, "dispatch")
        (target,) = Targets.of(unit.op).cpus
        for _, kernel in dispatch_calls(unit):
            sizes = [
                x.static or rng.randint(1, 300)
                for x in kind_of(kernel).on_cpu(kernel, target.cpu, 0).workload
            ]
            for space in spaces_of(kernel, target.cpu):
                plan = space.default
                for _ in range(6):
                    changes = list(space.changes(plan, Setting(sizes, 2)))
                    changes = [(name.split()[0], x) for name, x in changes if space.allows(x)]
                    knob = rng.choice(sorted({name for name, _ in changes}) or [None])
                    plan = rng.choice([x for name, x in changes if name == knob] or [plan])
                print(space.workload, plan)
                log.append(
                    TuningRecord(target.name, space.workload, plan.to_fields(), Outcome.ACCEPTED)
                )


@pytest.mark.slow
@pytest.mark.filterwarnings("error::tilewright.TuningWarning")
@pytest.mark.parametrize("family", FAMILIES)
def test_random_schedules(family, sparse_seed, tmp_path):
    rng = random.Random(f"{family} {sparse_seed}")
    target = rng.choice(["host", "host", "x86-64-v3"])
    require_target(target)
    function, args, shapes, settings = FAMILIES[family](rng)
    write_random_log(
        rng, log := tmp_path / "log", function, args, shapes, Options(target, **settings)
    )
    program = tw.compile(function, args, None, shapes, target, tuning=log, **settings)
    # Where values are rounded, only the default schedule rounds them alike.
    reference = (
        tw.compile(function, args, None, shapes, target, **settings) if settings else function
    )
    assert_like_module(program, reference, *args, tolerance=2e-2 if settings else 1e-4)


@pytest.mark.slow
def test_each_of_several_cpus_gets_its_own_records(tmp_path):
    layer, args, log = torch.nn.Linear(64, 96), [torch.randn(100, 64)], tmp_path / "log"
    write_random_log(random.Random(0), log, layer, args, None, Options("haswell"))
    alone = tw.compile(layer, args, target="haswell", tuning=log)
    with pytest.warns(tw.TuningWarning, match="no record on znver4 for 1 of 1 kernel"):
        both = tw.compile(layer, args, target="znver4,haswell", tuning=log)
    wide, narrow = (list(each.schedules.values()) for each in both.manifest.variants)
    assert narrow == [dispatches(alone)[0].schedule] != wide
