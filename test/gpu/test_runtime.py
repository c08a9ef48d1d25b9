"""Tensors that stay on a GPU, and the devices and calls that are refused."""

import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
import zipfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import tilewright as tw
from gpu_models import Counting
from support import DYNAMIC, ROOT, gpu_with
from tilewright_runtime.backends.iree.gpu_memory import GpuMemory
from tilewright_runtime.gpus import finding
from tilewright_runtime.system.cpu import host_architecture

pytestmark = pytest.mark.slow


def accumulate(x, total):
    total += x.sum(0)
    return x * 2 + 1


def add_to_slice(x, y):
    x[1:] += y
    return x * 2


def linear_layer():
    torch.manual_seed(0)
    return torch.nn.Linear(64, 96)


@pytest.fixture(scope="module")
def shared_file(gpu, made_once):
    def fill(folder):
        free, ones = ({0: DYNAMIC}, None), torch.ones
        entries = {
            "accumulate": tw.Entry(accumulate, (ones(3, 4), ones(4)), dynamic_shapes=free),
            "add_to_slice": tw.Entry(add_to_slice, (ones(3, 2), ones(2))),
            "linear": tw.Entry(linear_layer(), (ones(5, 64),)),
        }
        tw.compile(entries, target=gpu).save(folder / "shared.vmfb")

    return made_once("gpu-runtime", fill) / "shared.vmfb"


@pytest.fixture(scope="module")
def step(shared_file):
    return tw.load(shared_file)["accumulate"]


@pytest.fixture(scope="module")
def vulkan_file(vulkan, gpu, request, tmp_path_factory):
    if gpu == vulkan:
        return request.getfixturevalue("shared_file")
    path = tmp_path_factory.mktemp("vulkan") / "neg.vmfb"
    tw.compile(torch.neg, (torch.ones(4),), target=vulkan).save(path)
    return path


def test_results_stay_on_the_device_and_go_into_the_next_call(step):
    x, total = step.to_device(np.ones((2, 4), "f4")), step.to_device(np.zeros(4, "f4"))
    with mock.patch.object(x.memory, "adopt") as adopt, mock.patch.object(x.memory, "read") as read:
        for _ in range(3):
            x = step.on_device(x, total)
        assert not read.called and not adopt.called
    assert (x.shape, x.dtype) == ((2, 4), np.float32)
    assert (x.numpy() == 15).all() and (total.torch() == 22).all()
    on_host = np.zeros(4, "f4")
    result = step(x, on_host)
    assert isinstance(result, np.ndarray) and (result == 31).all() and (on_host == 30).all()


def test_each_call_copies_from_its_own_arguments(step):
    program = step["add_to_slice"]
    for x, y in zip(torch.randn(3, 3, 2), torch.randn(3, 2), strict=True):
        torch.testing.assert_close(program(x.clone(), y), add_to_slice(x, y))


def test_a_tensor_on_the_device_is_checked_like_any_other(step):
    wrong = step.to_device(torch.ones(3, 5).bfloat16())
    assert wrong.torch().dtype == torch.bfloat16
    with pytest.raises(tw.ArgumentError, match="wrong dtype"):
        step.on_device(wrong, torch.ones(4))
    with pytest.raises(tw.ArgumentError, match="expected a tensor"):
        step.to_device([1.0])
    rows, at = step.to_device(torch.ones(2, 3)), torch.tensor([0])
    for name in ("format10", f"format1-{host_architecture()}"):
        on_cpu = tw.load(ROOT / f"test/fixtures/{name}.vmfb")
        with pytest.raises(tw.ArgumentError, match=r"take its numpy\(\)"):
            on_cpu(rows, at)
        with pytest.raises(tw.UsageError, match="runs on the CPU"):
            on_cpu.on_device(rows.torch(), at)


def test_the_weights_go_to_the_device_once(shared_file, tmp_path):
    """After loading, the program does not read the file's copy of the weights again."""
    model, x, path = linear_layer(), torch.randn(5, 64), Path(shutil.copy(shared_file, tmp_path))
    program = tw.load(path)["linear"]
    with zipfile.ZipFile(path) as archive:
        (weights,) = [archive.read(name) for name in archive.namelist() if name.endswith(".bin")]
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(weights))
        file.write(bytes(len(weights)))
    for _ in range(2):
        torch.testing.assert_close(program(x), model(x))
    assert not tw.load(path, check_weights=False)["linear"](x).any()


def test_the_state_stays_on_the_device_and_can_be_reset_and_copied(gpu):
    model, x = Counting(), torch.randn(3, 32)
    program = tw.compile(Counting(), (x,), target=gpu)
    first = model(x)
    torch.testing.assert_close(program(x), first)
    copy, second = pickle.loads(pickle.dumps(program)), model(x)
    with mock.patch.object(GpuMemory, "adopt", autospec=True, side_effect=GpuMemory.adopt) as adopt:
        torch.testing.assert_close(program(x), second)
    # CUDA's own back end copies an argument into its arena instead.
    assert [call.args[1].shape for call in adopt.call_args_list] == [x.shape] * (gpu != "cuda")
    torch.testing.assert_close(copy(x), second)
    program.reset()
    torch.testing.assert_close(program(x), first)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_error_and_does_not_hang(step):
    def call():
        with pytest.raises(tw.LoadError, match="spawn"):
            step(np.ones((1, 4), "f4"), np.ones(4, "f4"))

    step.to_device(torch.ones(1))
    (child := multiprocessing.get_context("fork").Process(target=call)).start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"subgroup_size": 2}, r"has a subgroup size of 2, not \d+"),
        ({"features": ("fp64", "int64")}, "lacks the features .*storage16"),
        ({"workgroup_bytes": 1024}, "has a limit of 1,024 bytes of workgroup memory"),
        ({"loop_rounds": 9}, "has a limit of 9 rounds of loops"),
    ],
)
def test_a_device_that_does_not_match_is_refused(change, message, vulkan_file):
    device = finding.present("vulkan")[0]
    other = replace(device, info=replace(device.info, **change))
    with (
        mock.patch.object(finding, "present", lambda _: [other]),
        pytest.raises(tw.LoadError, match=message),
    ):
        tw.load(vulkan_file)


def test_no_thread_of_an_idle_device_competes_with_other_work(step):
    def states():
        return {x.name: (x / "status").read_text() for x in Path("/proc/self/task").iterdir()}

    step.to_device(torch.ones(1))
    awake = states().keys() - {str(threading.get_native_id())}
    for _ in range(50):
        time.sleep(0.01)
        awake &= {thread for thread, text in states().items() if "State:\tR" in text}
    assert [os.getpriority(os.PRIO_PROCESS, int(thread)) for thread in awake] == [19] * len(awake)


def load_elsewhere(path, **environment):
    script = f"""
import tilewright_runtime as runtime
try:
    runtime.load({str(path)!r})
except runtime.LoadError as error:
    print(error)
"""
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, text=True, env=os.environ | environment)


def test_a_missing_driver_is_named(tmp_path):
    path = ROOT / "test/fixtures/format3-lavapipe.vmfb"
    none = dict.fromkeys(["VK_ICD_FILENAMES", "VK_DRIVER_FILES"], str(tmp_path / "none.json"))
    assert "the Vulkan driver is missing" in load_elsewhere(path, **none)


def test_work_beyond_a_devices_limits_is_refused_and_changes_nothing(vulkan):
    class Keeping(Counting):
        def forward(self, x):
            return super().forward(x).cumsum(0)

    x = torch.randn(3, 32)
    with gpu_with(vulkan, buffer_bytes=1 << 20, loop_rounds=1000):
        program = tw.compile(Keeping(), (x,), None, ({0: DYNAMIC},), vulkan)
        with pytest.raises(tw.CompileError, match=r"300000xf32> is too large.*1 MiB"):
            tw.compile(torch.neg, (torch.ones(300_000),), target=vulkan)
    with pytest.raises(tw.RunError, match="loop more than 1,000 times"):
        program(torch.ones(2000, 32))
    torch.testing.assert_close(program(x), Keeping()(x))


def test_a_device_without_f64_is_told_what_needs_it(vulkan):
    message = r"test_runtime.py:\d+: .*has no f64"
    with gpu_with(vulkan, features=("int64",)), pytest.raises(tw.CompileError, match=message):
        tw.compile(lambda x: x.sin(), (torch.ones(3),), target=vulkan)
