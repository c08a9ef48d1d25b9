import sys
from dataclasses import dataclass

import pytest

import tilewright_runtime
from support import ROOT
from tilewright.insight import roofline
from tilewright.toolchain.resolve_targets import resolve_target
from tilewright_tools.main import main

MODELS = """\
import torch

def layer(x, weight, bias):
    return torch.softmax(torch.nn.functional.linear(x, weight.float(), bias).relu(), -1)

def pair(a, b):
    return a @ b, a + 1

def unsupported(x):
    return torch.linalg.svdvals(x)

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = torch.nn.Dropout()
        self.weight = torch.nn.Parameter(torch.arange(8 * 20.0).reshape(8, 20))

    def forward(self, x):
        return (self.dropout(x) @ self.weight).relu()

net = Net().eval()

def make():
    return net
"""


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def shared_probes(made_once, monkeypatch):
    """Every profile and report measures a roofline with the same programs, so they are kept."""
    compile_probe = roofline._compile

    def shared(ranks, build, target, threads):
        def fill(folder):
            compile_probe(ranks, build, target, threads).save(folder / "probe.vmfb")

        # "host" and the name of this machine's CPU mean the same.
        name = f"probe{build.__name__}-{resolve_target(target).target.name}"
        return tilewright_runtime.load(made_once(name, fill) / "probe.vmfb", threads)

    monkeypatch.setattr(roofline, "_compile", shared)


@pytest.fixture
def tilewright(tmp_path, monkeypatch, capfd):
    """Runs a command line in this process, in a folder that holds `models.py`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "models.py").write_text(MODELS)

    def run(line, status=0):
        try:
            returned = main(line.format(root=ROOT).split())
        except SystemExit as stop:
            returned = stop.code
        outcome = Outcome(returned, *capfd.readouterr())
        assert outcome.status == status, outcome.err[-2000:]
        return outcome

    return run
