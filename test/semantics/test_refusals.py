"""What cannot be compiled gets one error, which names all of it."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

import tilewright as tw
from tilewright.toolchain import iree_tools


class Unsupported(nn.Module):
    def forward(self, x):
        a = torch.linalg.pinv(x).relu()
        b = torch.linalg.eigvalsh(a).abs() * 2
        return torch.poisson(b) + torch.linalg.svdvals(x)


def test_every_unsupported_operator_is_listed_with_its_line():
    with pytest.raises(tw.CompileError) as raised:
        tw.compile(Unsupported(), (torch.eye(3),))
    found = re.findall(r"test_refusals.py:(\d+): the operator aten\.(\w+)", str(raised.value))
    first = Unsupported.forward.__code__.co_firstlineno
    assert [(int(line) - first, name) for line, name in found] == [
        (1, "linalg_pinv"),
        (2, "linalg_eigvalsh"),
        (3, "poisson"),
        (3, "linalg_svdvals"),
    ]


def test_a_tensor_past_the_limit_is_refused():
    with pytest.raises(tw.CompileError, match="the limit is 2,147,483,647"):
        tw.compile(lambda x: x[:, None] * x, (torch.empty(50_000),))


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("signal.raise_signal(signal.SIGSEGV)", "crashed with SIGSEGV"),
        ("time.sleep(60)", "in 2 s"),
    ],
)
def test_a_crash_or_a_hang_leaves_a_reproducer(tmp_path, monkeypatch, script, message):
    real, faulty = iree_tools.find_tool, tmp_path / "faulty"
    faulty.write_text(f"import signal, time\n{script}")
    monkeypatch.setattr(iree_tools, "_DRIVER", faulty)
    with pytest.raises(tw.CompileError, match=message) as raised:
        tw.compile(lambda x: x @ x, (torch.ones(3, 3),), timeout=2 if "sleep" in script else None)
    reproducer = Path(str(raised.value).rpartition("run by ")[2])
    path = f"{Path(real('iree-compile')).parent}:/usr/bin:/bin"
    subprocess.run([reproducer], env={"PATH": path}, check=True)
    assert (reproducer.parent / "output").stat().st_size
    shutil.rmtree(reproducer.parent)


@pytest.mark.slow
def test_a_huge_step_towards_a_small_constant_is_not_folded():
    function = lambda x: x + torch.ones(40000, 40000).triu()[:3, :3]  # noqa: E731
    program = tw.compile(function, (torch.ones(3, 3),))
    assert not program.manifest.weights


def test_a_constant_that_eager_pytorch_refuses_names_its_line():
    table = torch.ones(3)
    with pytest.raises(tw.CompileError, match=r"test_refusals.py:\d+: .*out of bounds"):
        tw.compile(lambda x: x + table[torch.arange(2, 4)], (torch.ones(2),))
