"""The runtime against a stand-in for NVIDIA's driver, each time in a process of its own."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch._higher_order_ops import scan

import tilewright as tw
from forked import forking_server
from support import DYNAMIC, ROOT
from tilewright.targets import GPUS
from tilewright_runtime.format.gpu_info import CUDA_ARCHITECTURES, HIP_ARCHITECTURES, GpuInfo
from tilewright_runtime.system.cpu import host_architecture
from tilewright_tools.main import main

PRELUDE = """
import gc, unittest.mock, numpy as np, pytest, tilewright_runtime as runtime
from concurrent.futures import ThreadPoolExecutor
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
    shutil.copy(source.with_name("stand_in.py"), folder)
    for name in ("format8-cuda.vmfb", "format9-cuda.vmfb"):
        shutil.copy(ROOT / "test/fixtures" / name, folder)
    shapes = ({0: DYNAMIC},)
    tw.compile(lambda x: (-x, x), (torch.ones(9),), None, shapes, "cuda:sm_86").save(
        folder / "neg.vmfb"
    )

    # The heap keeps its pages, since page faults would take most of the time of the large calls.
    heap = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=1000000000"
    with forking_server(PRELUDE, folder, LD_LIBRARY_PATH=str(folder), GLIBC_TUNABLES=heap) as fork:

        def run(script, capability=86, **programs):
            for name, program in programs.items():
                program.save(folder / f"{name}.vmfb")
            return fork(f"from stand_in import *\n{script}", CUDA_STAND_IN=str(capability))

        yield run


class Busy(torch.nn.Module):
    """Has weights, state, a checked index, a changed argument, a fill and a kernel of IREE's."""

    def __init__(self):
        super().__init__()
        self.table, self.layer = torch.nn.Embedding(50, 32), torch.nn.Linear(32, 32)
        self.register_buffer("total", torch.full((32,), 7.0))

    def forward(self, tokens, grid):
        x = self.layer(self.table(tokens)).softmax(-1)
        self.total += x.sum(0)
        grid[1:] += 1
        padded = torch.nn.functional.pad(grid.half(), (0, 0, 0, 3), value=1.5)
        return x.cumsum(0), torch.searchsorted(self.total, x), padded


@pytest.fixture(scope="module")
def busy():
    args = torch.ones(5, dtype=torch.int64), torch.ones(3, 4)
    return tw.compile(Busy(), args, None, ({0: DYNAMIC}, None), "cuda:sm_86")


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


both_runtimes = pytest.mark.parametrize("load", ["runtime.load", "load_in_iree"])


@both_runtimes
def test_any_thread_can_load_and_call_and_keeps_its_own_context(run, load):
    script = f"""
def work(program):
    program(x), {load}("neg.vmfb")(x)
    long = np.arange(5_000_000)[::-1]  # more than a staging buffer holds
    assert (program.to_device(long).numpy() == long).all()
    driver.cuCtxSetCurrent(ctypes.c_void_p(123))
    assert (program(x)[1] == x).all()
    driver.cuCtxGetCurrent(ctypes.byref(own := ctypes.c_void_p()))
    return own.value
print(ThreadPoolExecutor(1).submit(work, {load}("neg.vmfb")).result(), count("launches"))"""
    assert run(script) == "123 3\n"


def test_later_calls_allocate_no_memory_and_need_no_iree(run):
    script = """
program = runtime.load("neg.vmfb")
program(x)
before = count("device_allocations")
for _ in range(100):
    program(x)
print(count("device_allocations") - before, count("launches"), "iree" in sys.modules)"""
    assert run(script) == "0 101 False\n"


@pytest.mark.slow
@both_runtimes
def test_each_buffer_is_freed_once_however_the_sizes_vary(run, load):
    """Together the calls take several times the device's memory."""
    script = f"""
program, zeros = {load}("neg.vmfb"), np.zeros(20 << 19, "f4")
for size in range(1, 20):
    program.on_device(zeros[: size << 19])
del program
gc.collect()
print(count("double_frees"), count("frees") > 30)"""
    assert run(script) == "0 True\n"


def test_working_memory_goes_back_after_small_calls_a_reset_or_the_programs_end(run):
    script = """
program, large = runtime.load("neg.vmfb"), np.zeros(5_000_000, "f4")
held = lambda: count("device_allocations") - count("frees")
program(large)
program.reset()
assert held() == 0
program(large)
of_one_call = held()
for _ in range(40):
    program(x[:5])
assert held() == of_one_call and count("frees") == 2 * of_one_call
gc.disable()
del program
print(count("modules"))"""
    assert run(script) == "0\n"


class Recurrence(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("start", torch.randn(1 << 16))

    def forward(self, rows):
        return scan(lambda h, row: ((h + row).tanh(), h.sum()), self.start, rows)[0]


@pytest.mark.slow
def test_a_carried_value_that_starts_from_a_weight_takes_no_new_memory(run):
    """The stand-in runs no kernels, so the number of rounds must not depend on the data."""
    script = """
program, rows = runtime.load("loop.vmfb"), x.reshape(16, -1)
program(rows)
before = count("device_allocations")
for _ in range(40):
    program(rows)
print(count("device_allocations") - before)"""
    program = tw.compile(Recurrence(), (torch.ones(16, 1 << 16),), target="cuda:sm_86")
    assert run(script, loop=program) == "0\n"


@pytest.mark.slow
def test_a_split_program_keeps_its_staging_buffers(run):
    script = """
program, rows = runtime.load("split.vmfb"), x[:64].reshape(-1, 8)
program(rows)
before = count("pinned_allocations")
for size in (8, 3, 8):
    program(rows[:size])
print(count("pinned_allocations") - before)"""
    model, shapes = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Softmax(-1)), ({0: DYNAMIC},)
    split = tw.compile(model, (torch.ones(4, 8),), None, shapes, "cuda:sm_86", place={"1": "host"})
    assert run(script, split=split) == "0\n"


def test_objdump_shows_the_host_code(capsys):
    if host_architecture() != "x86_64":
        pytest.skip("the fixture has host code for x86-64 only")
    assert not main(["objdump", str(ROOT / "test/fixtures/format9-cuda.vmfb"), "--host"])
    assert re.search(
        r"host code for x86_64 .launches on CUDA.*\bret", capsys.readouterr().out, re.S
    )


@pytest.mark.slow
def test_native_host_code_launches_what_irees_runtime_does(run, busy):
    """Graphs replay the later calls, and are patched for each new size."""
    script = """
ours, irees = runtime.load("busy.vmfb"), load_in_iree("busy.vmfb")
for rows in (5, 5, 5, 300, 0, 1, 5):
    found = []
    for program in (ours, irees):
        results = program(np.ones(rows, "i8"), np.ones((3, 4), "f4"))
        found.append((read_journal(with_addresses=False), [x.shape for x in results]))
    assert found[0] == found[1], found
assert count("graph_launches") >= 5 and count("patches")"""
    run(script, busy=busy)


@pytest.mark.slow
def test_a_repeated_call_replays_a_graph_as_it_is(run, busy):
    script = """
program, journals = runtime.load("busy.vmfb"), []
for _ in range(4):
    program(np.ones(5, "i8"), np.ones((3, 4), "f4"))
    journals.append(read_journal())
assert journals[1:] == journals[1:2] * 3 and count("patches") == 0
assert count("graph_launches") == 3 * count("graphs") > 0
tensors = [program.to_device(np.ones(5, "i8")) for _ in range(2)]
for each in tensors:
    program(each, np.ones((3, 4), "f4"))
    assert f"@{each.view.address} " in read_journal()"""
    run(script, busy=busy)


@pytest.mark.slow
def test_the_state_can_be_copied_and_a_trace_times_each_dispatch(run, busy):
    script = """
import pickle
program = runtime.load("busy.vmfb")
assert pickle.loads(pickle.dumps(program)).__getstate__()["state"][0].tolist() == [7] * 32
with runtime.trace() as trace:
    program(np.ones(5, "i8"), np.ones((3, 4), "f4"))
launches = [each for each in trace.events if each.command == "LAUNCH"]
assert {each.name for each in launches} >= {each.name for each in program.manifest.dispatches}
assert {(each.device, round(each.seconds * 1e6)) for each in launches} == {("gpu", 1)}"""
    run(script, busy=busy)


def test_a_failure_reaches_the_caller_and_the_next_call_works(run):
    """The first kernel leaves in its last buffer whether an index is out of range."""
    script = """
import signal
program, rows = runtime.load("format9-cuda.vmfb"), np.ones(3, "i8")
def report_a_bad_index():
    ctypes.c_int.from_address(int(re.findall(r"@(\\d+)", read_journal())[-1])).value = flag
flag = 1
with at_each_launch(report_a_bad_index), pytest.raises(runtime.RunError, match="out of range"):
    program(rows)
flag = 0
with at_each_launch(report_a_bad_index):
    program(rows)
with allocations_up_to(1 << 20), pytest.raises(runtime.RunError, match="out of memory"):
    program(np.ones(1 << 20, "i8"))
program.reset()
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
with at_each_launch(driver.interrupt), pytest.raises(KeyboardInterrupt):
    program(rows)
program.reset()
signal.signal(signal.SIGINT, lambda *_: program(rows))
with at_each_launch(driver.interrupt), pytest.raises(runtime.UsageError, match="signal handler"):
    program(rows)
program.reset()
print(program(rows).shape)"""
    assert run(script) == "(3, 8)\n"


def test_files_of_formats_8_and_9_still_run(run):
    script = """
for name in ("format9-cuda.vmfb", "format8-cuda.vmfb"):
    print(runtime.load(name)(np.ones(3, "i8")).shape, "iree" in sys.modules)
    assert "mmt4d" in read_journal()"""
    assert run(script) == "(3, 8) False\n(3, 8) True\n"


@pytest.mark.slow
@pytest.mark.skipif(bool(torch.version.cuda), reason="this PyTorch would use the stand-in itself")
def test_pytorchs_tensors_pass_with_no_copy_on_its_stream_and_its_device(run):
    script = """
torch = pretend_that_torch_has_cuda(device=1)
for load in (runtime.load, load_in_iree):
    assert load("neg.vmfb").to_device(x).memory.gpu.name == "A10"
assert count("opened_devices") == 0b10
program, tensor = runtime.load("neg.vmfb"), on_cuda(x, 1)
waits = count("waits")
for torch.stream in (0, 5, 5, 0):
    negated, same = program(tensor)
    assert (negated.shape, same is tensor) == (x.shape, True)
    assert f"@{tensor.data_ptr()} @{negated.data_ptr()} " in (journal := read_journal())
    print(re.sub(r"\\S+ (on \\d+).*", r"\\1", journal), end="")
assert count("waits") == waits
torch.stream = 13
with pytest.raises(runtime.UsageError, match="cannot be captured"):
    program(tensor)
torch.stream = 0
with pytest.raises(runtime.ArgumentError, match=r"runs on cuda:1.*torch.cuda.device.0."):
    program(on_cuda(x, 0))
assert str(load_in_iree("neg.vmfb")(tensor)[0].device) == "cuda:1"
"""
    streams = ["on 0", "stream 5 follows 0", "on 5", "on 5", "stream 0 follows 5", "on 0"]
    assert run(script).splitlines() == streams
