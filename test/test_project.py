"""Building with CMake, and installing outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright_runtime
from support import ROOT

pytestmark = pytest.mark.slow
needs_cmake = pytest.mark.skipif(not shutil.which("cmake"), reason="CMake is not installed")
COMMAND = f"-DTILEWRIGHT_EXECUTABLE={Path(sys.executable).with_name('tilewright')}"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@needs_cmake
def test_cmake_builds_and_tests_the_samples(tmp_path):
    run("cmake", "-S", ROOT, "-B", tmp_path, COMMAND)
    run("cmake", "--build", tmp_path)
    assert "0 tests failed out of 2" in run("ctest", "--test-dir", tmp_path, "-R", "sample")
    assert "suite" in run("ctest", "--test-dir", tmp_path, "--show-only")


@needs_cmake
def test_another_project_compiles_a_model_when_it_changes(tmp_path):
    source, build = tmp_path / "my project", tmp_path / "build"
    source.mkdir()
    (source / "CMakeLists.txt").write_text(f"""
    cmake_minimum_required(VERSION 3.21)
    project(User LANGUAGES NONE)
    add_subdirectory("{ROOT}" tilewright)
    tilewright_add_module(fill SOURCE fill.mlir TARGET host OUTPUT models/fill.vmfb)""")
    run("cmake", "-S", source, "-B", build, COMMAND)
    for value in (1.0, 2.0):
        (source / "fill.mlir").write_text(f"""
        func.func @main() -> tensor<2xf32> {{
          %y = arith.constant dense<{value}> : tensor<2xf32>
          return %y : tensor<2xf32>
        }}""")
        assert "Compiling fill.mlir" in run("cmake", "--build", build)
        assert list(tilewright_runtime.load(build / "models/fill.vmfb")()) == [value] * 2
    assert "Compiling" not in run("cmake", "--build", build)


def install(project, folder):
    """Builds a wheel from a copy of the project, and installs it alone into a new environment."""
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    copy = shutil.copytree(project, folder / "source", ignore=ignored)
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv/bin/python"
    flags = ["--quiet", "--no-index", "--no-deps"]
    run(sys.executable, "-m", "pip", "wheel", *flags, "--no-build-isolation", "-w", folder, copy)
    run(sys.executable, "-m", "pip", "--python", python, "install", *flags, *folder.glob("*.whl"))
    shutil.rmtree(copy)
    return python, Path(run(python, "-c", "import site; print(site.getsitepackages()[0])").strip())


def test_the_installed_wheel_does_the_headline_job(tmp_path):
    python, packages = install(ROOT, tmp_path)
    # The dependencies come from this environment, whose link to the checkout is not followed.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copy(ROOT / "samples/mmt.py", tmp_path)
    place = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": ""}}
    assert str(packages) in run(python, "-c", "import tilewright; print(tilewright)", **place)
    for line in [
        "compile mmt.py:mmt --input ?x?x3200xf32 --input 8640x3200xf16 -o mmt.vmfb",
        "objdump mmt.vmfb --syntax intel",
        "run mmt.vmfb --input 4x128x3200xf32 --input 8640x3200xf16 --output y.npy",
    ]:
        run(python.with_name("tilewright"), *line.split(), **place)
    assert (packages / "tilewright/export/templates/header.h").is_file()
    assert (packages / "tilewright/insight/report/main.js").is_file()
    result = np.load(tmp_path / "y.npy")
    assert result.shape == (4, 128, 8640)
    assert result.std() == pytest.approx(3200**0.5, rel=0.01)
    assert "4x128" in run(python, ROOT / "samples/compare_mmt.py", "mmt.vmfb", **place)


def test_the_runtime_runs_on_its_declared_dependencies_alone(tmp_path):
    python, packages = install(ROOT / "runtime", tmp_path)
    (metadata,) = packages.glob("tilewright_runtime-*/METADATA")
    for line in metadata.read_text().splitlines():
        if line.startswith("Requires-Dist: ") and "extra ==" not in line:
            name = line.split()[1].split("=")[0].rstrip("<>!")
            for file in distribution(name).files:
                if file.parts[0] != "..":
                    (packages / file).parent.mkdir(parents=True, exist_ok=True)
                    (packages / file).symlink_to(file.locate())
    tw.compile(torch.matmul, (torch.empty(2, 3), torch.empty(3))).save(tmp_path / "product.vmfb")
    script = """
import importlib.util, numpy, tilewright_runtime
assert not any(map(importlib.util.find_spec, ["torch", "tilewright", "iree"]))
print(tilewright_runtime.load("product.vmfb")(numpy.ones((2, 3), "f4"), numpy.ones(3, "f4")))
"""
    assert run(python, "-I", "-c", script, cwd=tmp_path) == "[3. 3.]\n"
    command, place = python.with_name("tilewright"), {"cwd": tmp_path, "env": {}}
    inputs = ["product.vmfb", "--input", "2x3xf32", "--input", "3xf32"]
    assert "f32[2]" in run(command, "run", *inputs, **place)
    assert "GFLOP/s" in run(command, "bench", *inputs, "--seconds", "0.01", **place)
    old = [
        command,
        "run",
        ROOT / "test/fixtures/format6.vmfb",
        "--input",
        "1xi64",
        "--input",
        "1x2xf32",
    ]
    assert "runtime[iree]" in subprocess.run(old, capture_output=True, text=True, **place).stderr


def test_importing_the_compiler_does_not_import_pytorch():
    """That would add seconds to every command on IR, and to the process that links."""
    script = "import sys, tilewright; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
