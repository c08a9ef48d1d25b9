"""The verbs that read a compiled program, and `opt` and `targets`."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import tilewright as tw
from support import DYNAMIC
from tilewright.targets import CPUS, GPUS
from tilewright_runtime.system.cpu import host_architecture

KERNEL = "layer_dispatch_1_mmt4d_Dx20x8_f32f16"
INPUTS = "--input 3x8xf32 --input 20x8xf16"


def layer(x, weight):
    y = x @ weight.float().T
    return y, y[:, 0].double().fmod(5).float()


@pytest.fixture(scope="module")
def compiled():
    examples = torch.empty(3, 8), torch.empty(20, 8).half()
    return tw.compile(layer, examples, None, ({0: DYNAMIC}, None))


@pytest.fixture(autouse=True)
def program_file(compiled, tmp_path):
    compiled.save(tmp_path / "layer.vmfb")


def test_run_reads_and_writes_npy_files(tilewright):
    x, weight = torch.randn(5, 8), torch.randn(20, 8).half()
    np.save("x.npy", np.asfortranarray(x))
    np.save("w.npy", weight.numpy().astype(">f2"))
    tilewright("run layer.vmfb --input x.npy --input @w.npy --output y.npy --output top.npy")
    for name, expected in zip(["y.npy", "top.npy"], layer(x, weight), strict=True):
        np.testing.assert_allclose(np.load(name), expected, atol=1e-5)


def test_run_fills_specs_with_the_same_values_each_time(tilewright):
    first, second = (tilewright(f"run layer.vmfb {INPUTS}").out for _ in range(2))
    assert first == second
    assert first.startswith("result0: f32[3,20]\n[[")
    assert "4 calls: median" in tilewright(f"run layer.vmfb {INPUTS} --repeat 4 --threads 1").out


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (f"absent.vmfb {INPUTS}", 2, "no such file: absent.vmfb"),
        (f"models.py {INPUTS}", 1, "not a Tilewright program"),
        ("layer.vmfb --input 3x8xf32", 2, "expected 2 arguments, got 1"),
        ("layer.vmfb --input 3x9xf32 --input 20x8xf16", 2, "wrong shape in dimension 1"),
        ("layer.vmfb --input 8xf32 --input 20x8xf16", 2, "has rank 1, not 2"),
        ("layer.vmfb --input 3x8xf32 --input 20x8xf32", 2, "wrong dtype"),
        ("layer.vmfb --input ?x8xf32 --input 20x8xf16", 2, "has a dynamic size"),
        ("layer.vmfb --input absent.npy", 2, "no such file: absent.npy"),
        ("layer.vmfb --input models.py", 1, "models.py is not a readable .npy file"),
        (f"layer.vmfb {INPUTS} --output y.npy", 2, "the program has 2"),
        (f"layer.vmfb {INPUTS} --output a/y.npy --output b.npy", 1, "cannot write a/y.npy"),
        (f"layer.vmfb {INPUTS} --repeat 0", 2, "expected a positive integer"),
    ],
)
def test_run_names_what_is_wrong(tilewright, arguments, status, message):
    assert message in tilewright(f"run {arguments}", status).err


def test_inspect_says_whose_each_dispatch_is(tilewright):
    report = tilewright("inspect layer.vmfb").out
    assert "layer(x: f32[d0,8], weight: f16[20,8]) -> (f32[d0,20], f32[d0])" in report
    assert f"{KERNEL}\n    kernel    ours" in report
    assert "layout    rhs tensor<20x8xf16>, row-major" in report
    assert "kernel    IREE: elementwise work that loops" in report
    manifest = json.loads(tilewright("inspect layer.vmfb --json").out)
    assert [each["generator"] for each in manifest["dispatches"]][:2] == ["tilewright", "iree"]


def test_objdump_names_the_kernels_that_inspect_lists(tilewright):
    manifest = json.loads(tilewright("inspect layer.vmfb --json").out)
    names = re.findall(r"^[0-9a-f]{16} <(\w+)>:$", tilewright("objdump layer.vmfb").out, re.M)
    assert {each["name"] for each in manifest["dispatches"]} <= set(names)


@pytest.mark.skipif(host_architecture() != "x86_64", reason="only x86-64 has two syntaxes")
def test_objdump_has_both_syntaxes(tilewright):
    att, intel = (tilewright(f"objdump layer.vmfb --syntax {s}").out for s in ("att", "intel"))
    assert re.search(r"vfmadd\d+ps %[yz]mm", att)
    assert re.search(r"vfmadd\d+ps [yz]mm", intel)
    assert "%" not in intel


@pytest.mark.skipif(not shutil.which("objdump"), reason="GNU objdump is not installed")
def test_gnu_objdump_shows_the_same_names_in_the_extracted_file(tilewright):
    ours = tilewright("objdump layer.vmfb --extract out").out
    theirs = subprocess.check_output(["objdump", "-d", "out/layer.elf"], text=True)
    headings = re.findall(r"^[0-9a-f]{16} <\w+_dispatch_\w+>:$", ours, re.M)
    assert any(KERNEL in heading for heading in headings)
    assert all(heading in theirs for heading in headings)


@pytest.mark.parametrize("device", ["local-sync", "local-task"])
def test_stock_iree_runs_the_file(tmp_path, device):
    tool = Path(sys.executable).with_name("iree-run-module")
    flags = [f"--module={tmp_path}/layer.vmfb", f"--device={device}", "--function=main"]
    flags += ["--input=99x8xf32=2", "--input=20x8xf16=3"]
    flags += ["--expected_output=99x20xf32=48", "--expected_output=99xf32=3"]
    assert "[SUCCESS]" in subprocess.check_output([tool, *flags], text=True)


def test_the_command_is_quiet_and_runs_without_the_compiler(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "tilewright_tools", "run", "layer.vmfb"]
    done = subprocess.run([*command, *INPUTS.split()], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0
    assert all(line.startswith("import time:") for line in done.stderr.splitlines())
    assert not re.search(r"\| +(torch|tilewright|iree\.compiler)$", done.stderr, re.M)


@pytest.mark.slow
def test_a_closed_pipe_is_no_error(tmp_path):
    command = f"'{sys.executable}' -m tilewright_tools objdump layer.vmfb | head -1"
    done = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.startswith("layer.vmfb: embedded ELF")
    assert done.stderr == ""


def test_opt_names_an_unknown_pass_and_a_missing_target(tilewright):
    Path("empty.mlir").write_text("")
    assert "ours are fold-scales" in tilewright("opt empty.mlir --pass fold-scale", status=2).err
    assert "assign-devices" in tilewright("opt empty.mlir --pass tile-contractions", status=2).err


def test_targets_lists_the_table(tilewright):
    tables = [each.splitlines()[1:] for each in tilewright("targets").out.split("\n\n")]
    cpus, gpus, devices = ([line.split()[0] for line in each] for each in tables)
    assert (cpus, gpus, set(devices)) == (["host", *CPUS], [*GPUS], {"cuda", "hip", "vulkan"})


@pytest.mark.slow
def test_a_split_model_resumes_runs_and_shows_both_kinds_of_code(tilewright, vulkan):
    source = "{root}/samples/mlp.py:Mlp --input f32[batch,784]"
    flags = f"--target {vulkan} --place output=host"
    tilewright(f"compile {source} {flags} --compile-to tiling -o tiled.mlir")
    tilewright(f"compile tiled.mlir {flags} -o split.vmfb --dump-dir dump")
    tilewright("run split.vmfb --input 3x784xf32 --output y.npy")
    np.testing.assert_allclose(np.load("y.npy").sum(1), 1, rtol=1e-5)
    assert re.findall(r"device +(\w+)", tilewright("inspect split.vmfb").out)[:2] == ["gpu", "cpu"]
    code = tilewright("objdump split.vmfb").out
    assert "embedded ELF" in code and "spirv.EntryPoint" in code
    assert all(Path("dump", name).exists() for name in ("Mlp.s", "Mlp.spirv.mlir"))
