import subprocess
import sys
import zipfile
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

import gpu_bundle

# The machine has no compiler.
WITHOUT_COMPILER = """
import runpy, sys
sys.modules.update({"tilewright": None, "iree.compiler": None})
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def test_a_bundle_has_a_wheel_for_each_dependency_of_the_runtime():
    assert gpu_bundle.dependencies() == ["ml_dtypes", "msgspec", "zlib-ng", "iree-base-runtime"]


@pytest.mark.slow
def test_a_bundle_checks_its_answers_and_times_them(vulkan, tmp_path, monkeypatch):
    def run(*words):
        command = [sys.executable, *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    # It packs in this process, which has imported the compiler already.
    flags = ["--target", vulkan, "--python", "none", "-o", str(tmp_path / "all.zip")]
    monkeypatch.setattr(sys, "argv", ["", *flags, "--only", "int4", "split", "constant f16 1x"])
    serial = nullcontext(SimpleNamespace(map=map))
    monkeypatch.setattr(gpu_bundle, "ProcessPoolExecutor", lambda *_: serial)
    gpu_bundle.main()

    done = run("-c", WITHOUT_COMPILER, "all.zip", "--rounds", "1")
    assert "All 3 answers are right" in done.stdout, done.stdout + done.stderr
    _, times, rivals, scaling = (
        [line.split(" | ") for line in table.splitlines()[2:]]
        for table in done.stdout.strip().split("\n\n")[:4]
    )
    assert len(times) == 3 and all(float(row[1].replace(",", "")) > 0 for row in times)
    assert [row[1].endswith("(the default)") for row in rivals] == [True, False, False]
    assert scaling[0][1] == "1"

    zipfile.ZipFile(tmp_path / "all.zip").extractall(tmp_path / "changed")
    programs = sorted((tmp_path / "changed").glob("*/ours.vmfb"))
    programs[0].write_bytes(programs[1].read_bytes())
    done = run("changed", "--tables", "check")
    assert done.returncode == 1 and done.stderr.endswith("failed: f32 by constant f16 1x512x192\n")
    assert "| state, split | " in done.stdout
