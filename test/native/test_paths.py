"""What a compiled file and a reproducer give away of the machine and the model."""

import importlib.util
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tilewright.mlir.locations import stored_line
from tilewright.toolchain import iree_tools
from tilewright_tools.main import main
from tilewright_tools.verbs import report

MODEL = """import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = torch.nn.Embedding(10, 32), torch.nn.Linear(32, 32)
    def forward(self, ids):
        x = self.words(ids)
        return self.head(x).cummax(0).values
"""


@pytest.fixture
def package(tmp_path):
    (folder := tmp_path / "private" / "nets").mkdir(parents=True)
    (folder / "__init__.py").touch()
    (folder / "model.py").write_text(MODEL)
    return folder


def assert_names_no_folder(path):
    with zipfile.ZipFile(path) as archive:
        contents = b"".join(map(archive.read, archive.namelist()))
    folders = (path.parent.parent, Path(tw.__file__).parent, Path(torch.__file__).parent)
    assert [each for each in folders if bytes(each) in contents] == []


@pytest.mark.slow
@pytest.mark.parametrize("target", ["host", "cuda:sm_86"])
def test_a_file_names_its_sources_from_their_package_on(package, tmp_path, target):
    spec = importlib.util.spec_from_file_location("model", package / "model.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    program = tw.compile(module.Net(), (torch.tensor([1, 2]),), target=target, weights="int8")
    program.save(tmp_path / "net.vmfb")
    assert_names_no_folder(tmp_path / "net.vmfb")
    manifest = program.manifest
    assert {x.source for x in manifest.dispatches} >= {"nets/model.py:7", "nets/model.py:8"}
    assert "nets/model.py:8" in {each.source for each in manifest.layers}
    if target == "host":
        with pytest.raises(tw.RunError, match=r"failed: nets/model\.py:7: an index"):
            program(torch.tensor([1, 10]))


@pytest.mark.slow
def test_a_file_that_was_compiled_from_ir_names_no_folder_either(tmp_path):
    (tmp_path / "square.mlir").write_text("""func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
      %y = arith.mulf %x, %x : tensor<4xf32>
      return %y : tensor<4xf32>
    }""")
    assert not main(["compile", str(tmp_path / "square.mlir"), "-o", str(tmp_path / "x.vmfb")])
    assert_names_no_folder(tmp_path / "x.vmfb")


def test_only_the_folders_of_a_line_are_dropped(package):
    assert stored_line(f"{package}/model.py:3: a/b is 1:2") == "nets/model.py:3: a/b is 1:2"
    assert stored_line("C:\\Users\\ann\\model.py:3") == "model.py:3"
    assert stored_line("n must be a/b") == "n must be a/b"


@pytest.mark.slow
def test_a_reproducer_has_the_weights_only_on_request(tmp_path, monkeypatch):
    real, faulty = iree_tools.find_tool, tmp_path / "faulty"
    faulty.write_text("import os, signal\nos.kill(os.getpid(), signal.SIGSEGV)")
    monkeypatch.setattr(iree_tools, "_DRIVER", faulty)
    large, small = torch.randn(50, 3), torch.randn(3)
    for is_asked in (False, True):
        monkeypatch.setenv("TILEWRIGHT_REPRODUCER_WEIGHTS", str(int(is_asked)))
        with pytest.raises(tw.CompileError, match="crashed") as raised:
            tw.compile(lambda x: (x * large).sin() + small, (torch.ones(50, 3),))
        folder = Path(re.search("run by (.*)", str(raised.value))[1]).parent
        contents = b"".join(each.read_bytes() for each in folder.iterdir())
        if not is_asked:
            path = f"{Path(real('iree-compile')).parent}:/usr/bin:/bin"
            subprocess.run([folder / "reproduce.sh"], env={"PATH": path}, check=True)
            assert (folder / "output").stat().st_size
        shutil.rmtree(folder)
        assert [x.numpy().tobytes()[:12] in contents for x in (large, small)] == [is_asked] * 2
        assert ("TILEWRIGHT_REPRODUCER_WEIGHTS=1 keeps" in str(raised.value)) != is_asked


@pytest.mark.slow
def test_a_report_still_joins_each_dispatch_to_its_line(package, tmp_path, monkeypatch):
    shown = []
    monkeypatch.setattr(report, "_timings", lambda *_: "measuring a roofline takes seconds")
    monkeypatch.setattr(report, "render", lambda contents: shown.append(contents) or "")
    source, page = (package / "model.py").rename(package / "reported.py"), tmp_path / "page.html"
    flags = ["--input", "2xi64", "--seconds", "0.01", "-o", str(page)]
    assert not main(["report", f"{source}:Net", *flags])
    (contents,) = shown
    assert contents["files"] == {str(source): MODEL.splitlines(keepends=True)}
    places = {f"{x['file']}:{x['line']}" for x in contents["places"] if x["kernels"]}
    assert {f"{source}:8"} <= {x["source"] for x in contents["dispatches"] if x["source"]} <= places
