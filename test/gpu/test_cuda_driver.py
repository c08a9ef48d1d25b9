"""The runtime against a stand-in for NVIDIA's driver, each time in a process of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tilewright.targets import GPUS
from tilewright_runtime.gpu_info import CUDA_ARCHITECTURES, HIP_ARCHITECTURES, GpuInfo

PRELUDE = """
import ctypes, numpy as np, tilewright_runtime as runtime
from concurrent.futures import ThreadPoolExecutor
driver = ctypes.CDLL("libcuda.so.1")
count = lambda name: ctypes.c_int.in_dll(driver, name).value
x = np.arange(1 << 20, dtype="f4")
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("no C compiler is installed")
    folder, source = tmp_path_factory.mktemp("cuda"), Path(__file__).with_name("cuda_driver.c")
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1", "-ldl"]
    subprocess.run(["cc", source, *flags], cwd=folder, check=True)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")  # hides a real driver
    program = tw.compile(lambda x: (x.neg(), x), (torch.ones(1 << 20),), target="cuda:sm_86")
    program.save(folder / "neg.vmfb")

    def run(script, capability=86):
        settings = {"LD_LIBRARY_PATH": str(folder), "CUDA_STAND_IN": str(capability)}
        command = [sys.executable, "-c", PRELUDE + script]
        done = subprocess.run(command, cwd=folder, env=os.environ | settings, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    return run


@pytest.mark.parametrize(
    ("capability", "message"),
    [
        (0, "there is no CUDA device"),
        (75, "bytes of workgroup memory, not 101,376; compile it with the target 'cuda:sm_75'"),
        (70, "no target runs on such a GPU"),
    ],
)
def test_a_device_that_does_not_suit_is_refused_with_advice(run, capability, message):
    script = "try: runtime.load('neg.vmfb')\nexcept runtime.LoadError as error: print(error)"
    printed = run(script, capability)
    assert "built for cuda:sm_86" in printed and message in printed


@pytest.mark.parametrize(
    ("api", "architecture", "target"),
    [
        *(("cuda", "sm_87", "cuda:sm_86"), ("cuda", "sm_90", "cuda:sm_90a")),
        *(("cuda", "sm_103", "cuda:sm_100"), ("cuda", "sm_121", "cuda:sm_120")),
        *(("hip", "gfx90a", "hip:gfx90a"), ("hip", "gfx1030", None)),
    ],
)
def test_the_advice_is_the_newest_target_that_runs(api, architecture, target):
    assert GpuInfo(api, architecture, 32, 1 << 16).best_target == target


def test_every_target_that_can_be_advised_exists():
    compiled = tuple(each.architecture for each in GPUS.values() if each.api != "vulkan")
    assert compiled == (*CUDA_ARCHITECTURES, *HIP_ARCHITECTURES)


def test_iree_finds_a_driver_that_lacks_the_name_it_asks_for(run):
    script = """
from tilewright_runtime.gpus.libraries import open_driver
open_driver("", ["libother.so", "libcuda.so.1"], "")
print(ctypes.CDLL("libother.so").cuInit(0))"""
    assert run(script) == "0\n"


def test_any_thread_can_load_and_call_and_keeps_its_own_context(run):
    script = """
def work(program):
    program(x), runtime.load("neg.vmfb")(x)
    long = np.arange(5_000_000)[::-1]  # more than the staging buffer holds
    assert (program.to_device(long).numpy() == long).all()
    driver.cuCtxSetCurrent(ctypes.c_void_p(123))
    program(x)
    driver.cuCtxGetCurrent(ctypes.byref(own := ctypes.c_void_p()))
    return own.value
print(ThreadPoolExecutor(1).submit(work, runtime.load("neg.vmfb")).result(), count("launches"))"""
    assert run(script) == "123 3\n"


def test_later_calls_allocate_no_memory(run):
    """IREE frees a call's buffers on a thread of its own, so the next may find them in use."""
    script = """
program = runtime.load("neg.vmfb")
for _ in range(100):
    program(x)
print(count("pinned_allocations"), count("device_allocations"), count("launches"))"""
    pinned, on_device, launches = map(int, run(script).split())
    assert (pinned, launches) == (1, 100) and on_device < 20


@pytest.mark.slow
@pytest.mark.skipif(bool(torch.version.cuda), reason="this PyTorch would use the stand-in itself")
def test_pytorchs_tensors_pass_with_no_copy_and_after_its_stream(run, tmp_path):
    """PyTorch for the CPU can hold a tensor on `cuda`, although it cannot compute with one."""
    tw.compile(torch.neg, (torch.ones(1 << 20),), target="cuda:sm_86").save(file := tmp_path / "a")
    script = f"""
import torch
from unittest import mock
from tilewright_runtime.dtypes import DTYPES
torch.cuda._lazy_init, torch.cuda.current_stream, waits = mock.Mock(), mock.Mock(), []
torch.cuda.current_stream().synchronize = lambda: waits.append(count("launches"))
program = runtime.load({str(file)!r})
moved = program.to_device(x)
tensor, copies = moved.memory.lend(moved.view, DTYPES["f32"]), count("copies")
del moved
results = [program(tensor), ThreadPoolExecutor(1).submit(program, tensor).result()]
assert [(str(each.device), each.shape) for each in results] == [("cuda:0", x.shape)] * 2
assert (count("copies"), waits) == (copies, [0, 1])
assert len(set(each.data_ptr() for each in (tensor, *results))) == 3
assert ctypes.string_at(tensor.data_ptr(), x.nbytes) == x.tobytes()
print(count("launches"))"""
    assert run(script) == "2\n"
