"""Whole runs of the tuner. Where a verdict matters, the times are scripted."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import faults
import tilewright as tw
from support import assert_like_module, dispatches, exhaustive
from tilewright.codegen.spaces.contraction import ContractionSpace
from tilewright.codegen.spaces.space import FusionSpace
from tilewright.schedule.tuning_log import TuningLog
from tilewright.tuning import tasks, tuner
from tilewright.tuning.run import TuningRun
from tilewright.tuning.whole_model import Timing

slow = pytest.mark.slow
PRODUCT = """
func.func @product(%a: tensor<70x96xf32>, %b: tensor<96x80xf32>, %c: tensor<70x80xf32>)
    -> tensor<70x80xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<70x96xf32>, tensor<96x80xf32>)
      outs(%c : tensor<70x80xf32>) -> tensor<70x80xf32>
  return %y : tensor<70x80xf32>
}"""


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "product.mlir").write_text(PRODUCT)
    return path


@pytest.fixture
def script(monkeypatch):
    """Limits the search, and sets a tuned build's times over the default's."""

    def set_up(changes, in_place, whole):
        real = TuningRun.time

        def scripted(run, paths, by_dispatch, share=1):
            first, *others = real(run, paths, by_dispatch, share=0)
            scaled = [{k: x * in_place for k, x in each.items()} for each in first.dispatches]
            return [first, *(Timing([x * whole for x in first.calls], scaled) for _ in others)]

        monkeypatch.setattr(TuningRun, "time", scripted)
        # One child and one thread do, since each child imports the compiler and threads spin.
        monkeypatch.setattr(tuner, "usable_cpus", lambda: [0])
        monkeypatch.setattr(tasks, "Harness", faults.FaultyHarness)
        monkeypatch.setattr(ContractionSpace, "changes", faults.only(*changes))
        monkeypatch.setattr(FusionSpace, "changes", faults.only())

    return set_up


@pytest.mark.slow
def test_faults_are_logged_the_winner_is_applied_and_nothing_is_measured_twice(
    source, script, capfd
):
    script([faults.CRASHES, faults.HANGS, faults.IS_WRONG, faults.IS_FAST], 0.5, 0.8)
    log = source.with_name("tuning.jsonl")
    tuning = tw.tune(source, log=log, budget="1h", timeout=10)
    assert tuning.outcomes == {"crash": 1, "hang": 1, "wrong": 1, "ok": 1}
    assert (tuning.speedup, tuning.kernels[0].speedup) == (pytest.approx(1.25), 2)
    assert "task 1/1: crash, best" in capfd.readouterr().err
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert [each["outcome"] for each in records] == ["crash", "hang", "wrong", "ok", "accepted"]
    assert {"version", "target", "workload", "schedule", "times"} <= records[0].keys()

    program = tw.compile(source, tuning=tuning)
    assert dispatches(program)[0].schedule[0].endswith("0 lines ahead")
    args = torch.randn(70, 96), torch.randn(96, 80), torch.randn(70, 80)
    assert_like_module(program, lambda a, b, c: a @ b + c, *args)

    before, again = log.read_text(), tw.tune(source, log=log, budget="1h", progress=False)
    assert (again.outcomes.total(), again.skipped, log.read_text()) == (0, 4, before)
    assert capfd.readouterr().err == ""


@slow
@pytest.mark.parametrize(("in_place", "whole"), [(0.5, 1.1), *exhaustive((1.1, 0.8))])
def test_a_winner_that_loses_in_the_model_is_not_applied(source, script, in_place, whole):
    script([faults.IS_FAST], in_place, whole)
    tuning = tw.tune(source, log=source.with_name("log"), budget="1h")
    assert [x.outcome for x in TuningLog.read(tuning.log).records] == ["ok", "rejected", "accepted"]
    assert "nothing beat the defaults" in str(tuning)
    assert dispatches(tw.compile(source, tuning=tuning)) == dispatches(tw.compile(source))


@slow
def test_the_algorithm_of_a_convolution_is_chosen_in_the_model(tmp_path, script):
    script([], 0.5, 0.8)
    layer, x = torch.nn.Conv2d(32, 32, 3, padding=1), torch.randn(1, 32, 24, 24)
    tuning = tw.tune(layer, (x,), log=tmp_path / "log", budget="1h")
    records = TuningLog.read(tuning.log).records
    assert [x.outcome for x in records] == ["ok", "ok", "accepted"]
    with pytest.warns(tw.TuningWarning, match="no record on"):
        program = tw.compile(layer, (x,), tuning=tuning)
    tiles = [x.schedule[0][2] for x in dispatches(program) if "winograd_input" in x.name]
    assert (records[-1].schedule["winograd_tile"], tiles) in [(0, []), (2, ["2"])]
    assert_like_module(program, layer, x)


@slow
def test_a_real_search_with_dynamic_sizes_and_state(tmp_path):
    class Counting(torch.nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x).softmax(-1) * self.calls

    model, shapes = Counting(200, 120), ({0: torch.export.Dim.DYNAMIC},)
    model.register_buffer("calls", torch.zeros(()))
    tuning = tw.tune(model, (torch.randn(40, 200),), None, shapes, log=tmp_path / "log", budget=1)
    assert set(tuning.outcomes) == {"ok"}
    assert any(", rows <= " in each.workload for each in tuning.kernels)
    assert model.calls == 0


@slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, *exhaustive(signal.SIGINT)])
def test_stopping_it_keeps_the_log_and_leaves_no_child(source, stop):
    log, folder = source.with_name("log"), source.with_name("temporary")
    folder.mkdir()
    command = [Path(sys.executable).with_name("tilewright"), "tune", source, "--log", log]
    environment = os.environ | {"TMPDIR": str(folder)}
    with subprocess.Popen(
        [*command, "--budget", "1h"], stderr=subprocess.PIPE, env=environment
    ) as run:
        while not (log.exists() and (seen := log.read_text()).count("\n") >= 2):
            assert run.poll() is None
            time.sleep(0.05)
        children = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
        run.send_signal(stop)
        said = run.stderr.read().decode()
    assert log.read_text().startswith(seen)
    assert len(TuningLog.read(log).records) >= 2
    assert "GFLOP/s" in said
    if stop == signal.SIGINT:
        assert (run.returncode, list(folder.iterdir())) == (130, [])
    deadline = time.monotonic() + 60
    while any(map(is_running, children)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "cuda:sm_80"}, "only kernels for a CPU"),
        ({"target": "x86-64-v3,x86-64-v4"}, "one target at a time"),
        (
            {"target": "haswell" if os.uname().machine == "aarch64" else "neoverse-n1"},
            "cannot be tuned on this",
        ),
        ({"threads": 0}, "threads must be a positive integer"),
        ({"timeout": 0}, "timeout must be a positive number"),
    ],
)
def test_what_cannot_be_tuned(source, settings, message):
    with pytest.raises(tw.UsageError, match=message):
        tw.tune(source, log=source.with_name("log"), **settings)
    assert not source.with_name("log").exists()
