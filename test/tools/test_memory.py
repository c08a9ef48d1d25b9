"""The memory plan against what the runtime allocates, `inspect`, and `--memory-limit`."""

import json
import re
import shutil
import zipfile
from collections import Counter
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from torch import nn

import tilewright as tw
from gpu_models import Counting
from support import DYNAMIC, exhaustive
from tilewright.analysis.disassembly.footprints import footprints
from tilewright.core.options import parse_limits
from tilewright.stages.link.memory_limits import limit_buffers, limit_kernels
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.tracing.events import memory_change

MLP = "{root}/samples/mlp.py:Mlp --input f32[batch,784]"


def stateful():
    return nn.Sequential(nn.Linear(32, 300), nn.Softmax(-1), nn.Linear(300, 32), Counting())


def convolutional():
    return nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.MaxPool2d(3, 2, 1), nn.GroupNorm(4, 16))


def encoder():
    return nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()


def sorting():
    return lambda x: (x.cumsum(0).sort().values, x)


def recorded(program, x, path):
    """From the driver's events and the buffers themselves. The CPU's weights are in the file."""
    program.save(path)
    with tw.trace() as trace:
        tw.load(path)(x)
    found = Counter()
    for event in trace.events:
        is_allocated = event.command == "ALLOC"
        if (is_allocated and event.name in ("weights", "results")) or event.name == "state":
            found[event.name] += event.bytes
        elif event.command == "TRANSFER_HOST_TO_DEVICE_ALWAYS":
            found["arguments"] += event.bytes
        elif event.command == "TRANSFER_DEVICE_TO_HOST" and (event.device, event.note) == (
            "cpu",
            "",
        ):
            found["results"] += event.bytes  # a copy of memory that the program does not own
    changes = [memory_change(each) for each in trace.events if each.name == "transients"]
    found["transient"] = max(accumulate(changes), default=0)
    if not program.manifest.gpu:
        with zipfile.ZipFile(path) as archive:
            found["weights"] = sum(x.file_size for x in archive.infolist() if ".bin" in x.filename)
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "make", "shapes"),
    [
        ("cpu", stateful, [(70, 32), (1, 32), (333, 32)]),
        ("cpu", convolutional, [(2, 3, 21, 18), (1, 3, 40, 33)]),
        ("gpu", stateful, [(70, 32)]),
        *exhaustive(
            ("cpu", encoder, [(2, 9, 32), (5, 77, 32)]),
            ("cpu", sorting, [(40, 50), (7, 300)]),
            ("gpu", stateful, [(70, 32), (33, 32)]),
        ),
    ],
)
def test_the_plan_is_what_the_runtime_allocates(device, make, shapes, request, tmp_path):
    target = "host" if device == "cpu" else request.getfixturevalue("vulkan")
    free = {
        at: DYNAMIC for at, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1
    }
    program = tw.compile(make(), (torch.ones(shapes[0]),), None, (free,), target)
    for x in map(torch.randn, shapes):
        real, amounts = recorded(program, x, tmp_path / "program.vmfb"), program.amounts([x])
        real["total"] = real.total()
        planned = {k: amounts(v) for k, v in program.manifest.memory.scopes[device].items()}
        assert real["transient"] > 0
        assert planned == pytest.approx({scope: real[scope] for scope in planned}, rel=0.05)


@pytest.fixture
def mlp(tilewright, made_once):
    """Puts mlp.vmfb into the test's folder, and returns its artifact."""
    folder = made_once("memory-mlp", lambda x: tilewright(f"compile {MLP} -o {x}/mlp.vmfb"))
    return Artifact(shutil.copy(folder / "mlp.vmfb", "mlp.vmfb"))


@pytest.mark.slow
def test_inspect_gives_formulas_and_evaluates_them(tilewright, mlp):
    printed = tilewright("inspect mlp.vmfb").out
    assert re.search(r"cpu +arguments +3136\*batch\n", printed)
    assert re.search(r"cpu +transient +1024\*batch +a result of Mlp_dispatch_1.*hidden", printed)
    printed = tilewright("inspect mlp.vmfb --input 1000000x784xf32").out
    assert re.search(r"buffer\n +cpu +arguments +3,136,000,000 = 3136\*batch +pixels", printed)
    memory = json.loads(tilewright("inspect mlp.vmfb --json").out)["memory_report"]
    unknown = {each["scope"] for each in memory["scopes"] if each["bytes"] is None}
    assert unknown == {"arguments", "results", "transient", "total"}
    assert memory["largest"][0]["name"] == "hidden.weight.packed"
    assert memory["kernels"][0]["workgroup"] > 0 and memory["kernels"][0]["stack"] > 0
    assert "wrong shape" in tilewright("inspect mlp.vmfb --input 3x3xf32", 2).err


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cuda:sm_86", "hip:gfx942", "vulkan:ampere"])
def test_a_gpu_kernel_has_its_tiles_in_workgroup_memory(target, tmp_path):
    x = torch.ones(64, 64)
    tw.compile(lambda x: (x @ x, x[1:] + 1), (x,), target=target).save(tmp_path / "x.vmfb")
    artifact = Artifact(tmp_path / "x.vmfb")
    found = {each.kernel: each.workgroup for each in footprints(artifact)}
    product, sweep = sorted(artifact.manifest.dispatches, key=lambda x: "mmt4d" not in x.name)
    rows, columns, depth = map(
        int, re.search(r"(\d+)x(\d+)x(\d+) block", product.schedule[0]).groups()
    )
    assert (
        (rows + columns) * depth * 4 <= found[product.name] <= artifact.manifest.gpu.workgroup_bytes
    )
    assert found[sweep.name] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "message"),
    [
        (
            "0.5MiB",
            r"\(total\) is 824,\d+ bytes at batch = 1.*524,288.*\n +802,816 +weights: hidden",
        ),
        (
            "transient=1kB",
            r"limit is 1,000.*\n +1,024 +transient: a result of Mlp_dispatch_1.*mlp.py",
        ),
        ("workgroup=100", r"workgroup memory is .*\n.*workgroup: Mlp_dispatch_1"),
    ],
)
def test_a_limit_fails_with_the_buffers_to_blame(limit, message, mlp):
    with pytest.raises(tw.CompileError, match=message):
        limit_buffers(mlp.manifest, limits := parse_limits(limit))
        limit_kernels(mlp, limits)


@pytest.mark.slow
def test_a_limit_that_fails_leaves_the_old_output(tilewright):
    """A limit on kernels is the last to be checked, once the program has been written."""
    Path("pair.vmfb").write_text("old")
    inputs = "--input 8x8xf32 --input 8x8xf32"
    failure = tilewright(f"compile models.py:pair {inputs} --memory-limit stack=1 -o pair.vmfb", 1)
    assert "stack memory is" in failure.err and Path("pair.vmfb").read_text() == "old"


@pytest.mark.slow
def test_a_limit_holds_at_every_size():
    function, x = (lambda x: x[:, :1] * x[:, 0]), torch.ones(3, 4)
    bounded = ({0: torch.export.Dim("rows", max=1000)},)
    with pytest.raises(tw.CompileError, match="4,000,000 bytes at rows = 1000"):
        tw.compile(function, (x,), None, bounded, memory_limit={"results": "1MB"})
    program = tw.compile(function, (x,), None, ({0: DYNAMIC},), memory_limit={"results": "1MB"})
    assert program(torch.ones(500, 4)).nbytes == 10**6
    with pytest.raises(tw.ArgumentError, match=r"memory_bytes\(.*<= 1000000"):
        program(torch.ones(501, 4))


@pytest.mark.slow
def test_a_size_that_depends_on_the_data_is_unknown_and_not_zero():
    function, x = (lambda x: x[x > 0] * 2), torch.randn(9)
    program = tw.compile(function, (x,))
    assert program.amounts([x])(program.manifest.memory.scopes["cpu"]["results"]) is None
    with pytest.raises(tw.CompileError, match="depends on the data"):
        limit_buffers(program.manifest, parse_limits("1GB"))


def test_limits_are_read_as_people_write_them():
    limits = parse_limits(["64MiB", "weights = 1.5 gb", "stack=4096"])
    assert limits == (("total", 64 << 20), ("weights", 1_500_000_000), ("stack", 4096))
    assert parse_limits(7) == (("total", 7),)
    for wrong, message in [("heap=1", "no scope"), ("-1", "a size"), ("weights=", "a size")]:
        with pytest.raises(tw.UsageError, match=message):
            parse_limits(wrong)
