import subprocess
import sys
import zipfile

import pytest

from support import ROOT

# The machine has no compiler.
WITHOUT_COMPILER = """
import runpy, sys
sys.modules.update({"tilewright": None, "iree.compiler": None})
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.slow
def test_a_bundle_checks_its_answers_and_times_them(vulkan, tmp_path):
    def run(*words):
        command = [sys.executable, *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    packer = ROOT / "benchmarks/gpu_bundle.py"
    packed = run(packer, "--target", vulkan, "-o", "bundle.zip", "--only", "int4", "split")
    assert packed.returncode == 0, packed.stderr
    done = run("-c", WITHOUT_COMPILER, "bundle.zip", "--rounds", "1")
    assert "All 2 answers are right" in done.stdout, done.stdout + done.stderr
    row = next(line for line in done.stdout.splitlines() if "int4" in line)
    assert all(float(cell) > 0 for cell in row.split("|")[3:-1])

    zipfile.ZipFile(tmp_path / "bundle.zip").extractall(tmp_path / "changed")
    path = next((tmp_path / "changed").glob("*/expected.npy"))
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    done = run("changed", "--rounds", "0")
    assert done.returncode == 1 and "failed: " in done.stderr
