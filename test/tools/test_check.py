"""`check`, with faults that are planted in the compiler."""

import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tilewright.codegen import kinds
from tilewright.codegen.cpu.contraction import ContractionKernel
from tilewright.frontend.decompositions import recurrent
from tilewright.insight.checking.differences import compare
from tilewright.mlir import arith, math, ops

MODEL = """\
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32)

    def forward(self, x):
        y = self.linear(x).relu_()
        return x + y.sqrt()

class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.block, self.last = nn.Linear(32, 32), Block(), nn.Linear(32, 8)
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        y = self.last(self.block(self.first(x).relu()))
        self.total += y.sum(0)
        return y + self.total

class Uneven(nn.Module):
    def __init__(self):
        super().__init__()
        self.loud, self.quiet = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return self.quiet(x) * 0.01 + self.loud(x) + (x @ x.T).sum(0)[:, None]

class Recurrent(nn.GRU):
    def __init__(self):
        super().__init__(4, 8)

    def forward(self, x):
        return super().forward(x)[0].abs()

def drawing(x):
    return torch.rand_like(x)

def noisy(x):
    return x.sqrt() if torch.compiler.is_exporting() else x

class Shallow(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        return self.block(x)
"""


@pytest.fixture(autouse=True)
def model_file(tilewright):
    Path("deep.py").write_text(MODEL)


@pytest.mark.slow
def test_a_right_program_passes(tilewright):
    np.save("x.npy", np.ones((1, 32), np.float32))
    printed = tilewright("check deep.py:Deep --input f32[rows,32]=x.npy").out
    assert "result0 of a second call: off by" in printed and "matches eager" in printed
    assert not Path("reproducer.py").exists()


def test_a_model_that_draws_cannot_be_checked(tilewright):
    assert "no result can be compared" in tilewright("check deep.py:drawing --input 4xf32", 1).err


@pytest.mark.slow
def test_a_fault_in_a_recurrent_layer_is_reproduced(tilewright, monkeypatch):
    with monkeypatch.context() as planted:
        planted.setitem(recurrent.CELLS, "gru", lambda x, *_: [x[:, :8]])
        assert "recurrent" in tilewright("check deep.py:Recurrent --input 5x1x4xf32", 1).out
        with pytest.raises(AssertionError, match="not close"):
            runpy.run_path("reproducer.py")
    subprocess.run([sys.executable, "reproducer.py"], check=True)


@pytest.mark.slow
def test_a_planted_fault_is_named_and_reproduced(tilewright, monkeypatch, capfd):
    Path("reproducer.py").write_text("the user's own")
    with monkeypatch.context() as planted:
        planted.setattr(math, "sqrt", math.absf)
        printed = tilewright("check deep.py:Shallow --input ?x32xf32", 1).out
        assert "first to diverge: aten.sqrt at deep.py:11 in block\n" in printed
        script = Path("reproducer2.py").read_text()
        assert script.count("torch.ops.") == 1 and "Dim.AUTO" in script
        with pytest.raises(AssertionError, match="not close"):
            runpy.run_path("reproducer2.py")
    runpy.run_path("reproducer2.py")
    assert "matches eager" in capfd.readouterr().out
    assert Path("reproducer.py").read_text() == "the user's own"


@pytest.mark.slow
def test_a_fault_of_fusion_is_reproduced_with_what_it_is_fused_to(tilewright, monkeypatch):
    """Only a product's kernel has its choices the wrong way round."""

    def read(function, *target):
        for op in ops.walk(function, "arith.select"):
            with ops.before(op):
                ops.replace(op, [arith.select(*(op.operands[at] for at in (0, 2, 1)))])
        return ContractionKernel.read(function, *target)

    planted = replace(kinds._KINDS["contraction"], on_cpu=read)
    monkeypatch.setitem(kinds._KINDS, "contraction", planted)
    printed = tilewright("check deep.py:Deep --input 9x32xf32 --reproducer fused.py", 1).out
    assert "first to diverge: aten.relu at deep.py:20\n" in printed
    assert Path("fused.py").read_text().count("torch.ops.") == 2
    with pytest.raises(AssertionError, match="not close"):
        runpy.run_path("fused.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "ranked"),
    [("--weights int4", ["loud", "quiet"]), ("--precision bf16", ["aten.matmul", "loud", "quiet"])],
)
def test_layers_are_ranked_by_the_error_that_they_add(flag, ranked, tilewright):
    printed = tilewright(f"check deep.py:Uneven --input 16x64xf32 {flag}").out
    rows = [line.split() for line in printed.splitlines() if "aten." in line]
    assert [row[2] for row in rows] == ranked
    loud, quiet = ({row[2]: row for row in rows}[name] for name in ("loud", "quiet"))
    assert 50 < float(loud[0]) / float(quiet[0]) < 200
    assert 0.5 < float(loud[1]) / float(quiet[1]) < 2


@pytest.mark.slow
def test_a_saved_program_is_checked_on_its_own_examples(tilewright):
    exported = torch.export.export(torch.nn.Softmax(-1), (torch.randn(3, 50),))
    torch.export.save(exported, "softmax.pt2")
    assert "aten.softmax" in tilewright("check softmax.pt2 --tolerance 1e-12", 1).out


@pytest.mark.slow
def test_a_difference_that_export_made_is_told_apart(tilewright):
    assert (
        "no operator of the exported graph"
        in tilewright("check deep.py:noisy --input 4xf32", 1).out
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.pt2", "no such file"),
        ("{root}/test/link/assembly.mlir", "no eager form"),
        ("deep.py:Deep --input f32[n,32]=3x31xf32", "does not fit"),
        ("deep.py:Deep --input 3x32xf32 --reproducer deep.py", "overwrite the source"),
        ("deep.py:Deep --input 3x32xf32 --reproducer x.pt", "must end in .py"),
    ],
)
def test_wrong_calls(arguments, message, tilewright):
    assert message in tilewright(f"check {arguments}", 2).err


def test_special_values_must_match_and_hide_nothing():
    lowest, inf = torch.finfo().min, torch.inf
    wanted = torch.tensor([1, torch.nan, inf, lowest])
    assert compare(wanted.clone(), wanted).error == 0
    assert compare(torch.tensor([1.5, torch.nan, inf, lowest]), wanted).error == 0.5
    for wrong in ([1, 0, inf, lowest], [1, torch.nan, 9, lowest], [torch.nan] * 4):
        assert compare(torch.tensor(wrong), wanted).error == inf
    assert str(compare(torch.tensor([1, 2]), torch.tensor([1, 3]))) == "at [1] it is 2, not 3"
