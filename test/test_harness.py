"""The helpers on which other tests rely report what goes wrong, and every pass has a test."""

import re

import pytest
import torch

import run_lines
import tilewright as tw
from support import ROOT
from tilewright import pipeline

IR = "func.func @main() {\n  return\n}\n"


def run_file(request, path, lines):
    path.write_text("".join(f"// {line}\n" for line in lines) + IR)
    (item,) = run_lines.File.from_parent(request.session, path=path).collect()
    item.runtest()


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["RUN: tilewright opt %s | FileCheck %s", "CHECK: @other"], "@other"),
        (["RUN: tilewright opt %s | FileCheck %s", "CHECK-NOT: @main"], "ended with 1"),
        (["RUN: tilewright opt %s --pass absent | tilewright opt -"], "unknown pass 'absent'"),
        (["RUN: tilewright opt %s && \\", "RUN: not tilewright opt %s"], "ended with 0"),
        (["DEFINE: %{same} = cmp %s", "RUN: tilewright opt %s -o %t && %{same} %t"], "cmp"),
        (["CHECK: @main"], "no RUN line"),
    ],
)
def test_a_run_line_fails_if_any_of_its_commands_does(lines, message, request, tmp_path):
    with pytest.raises(pytest.fail.Exception, match=message):
        run_file(request, tmp_path / "case.mlir", lines)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["relu", "svdvals"])
def test_a_case_that_does_not_compile_fails_alone(name, together):
    def entry(name):
        return tw.Entry(torch.relu if name == "relu" else torch.linalg.svdvals, (torch.eye(3),))

    if name == "relu":
        together(entry).check()
    else:
        with pytest.raises(pytest.fail.Exception, match="linalg_svdvals"):
            together(entry)


def test_a_test_with_no_case_for_ci_is_refused(request, tmp_path, monkeypatch):
    (path := tmp_path / "test_never.py").write_text(
        "import pytest\n@pytest.mark.exhaustive\ndef test_never(): pass\n"
    )
    module = pytest.Module.from_parent(request.session, path=path)
    monkeypatch.setattr(pytest.Module, "ihook", request.node.ihook)  # those of our conftest.py
    with pytest.raises(pytest.Collector.CollectError, match="every case of test_never"):
        module.collect()


def test_every_pass_is_named_by_a_test():
    """A RUN line must have the name as a word, or a test in Python as a whole string."""
    named = set()
    for path in (ROOT / "test").rglob("*"):
        if run_lines.is_test(path):
            named.update(word for line in run_lines.run_lines(path) for word in line.split())
        elif path.match("test_*.py"):
            named.update(re.findall(r'"([a-z-]+)"', path.read_text()))
    missing = [name for name in pipeline.OWN_PASSES if name not in named]
    assert not missing, f"no test names {', '.join(missing)}"
