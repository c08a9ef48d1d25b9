"""The helpers on which other tests rely report what goes wrong."""

import pytest
import torch

import run_lines
import tilewright as tw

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
