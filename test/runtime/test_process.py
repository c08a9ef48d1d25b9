"""What the runtime does to the process that uses it. Each test runs in one of its own."""

import os
from pathlib import Path

import pytest
import torch

from forked import forking_server
from support import ROOT
from tilewright_runtime.system.cpu import host_architecture
from tilewright_runtime.system.threads import usable_threads

CPUS = sorted(os.sched_getaffinity(0))
needs_two_cores = pytest.mark.skipif(len(CPUS) < 2, reason="needs two cores")

PRELUDE = """
import os, sys
import numpy as np
import tilewright_runtime

def call(rows, **options):
    program = tilewright_runtime.load(os.environ["PRODUCT"], **options)
    result = program(np.ones((rows, 96), np.float32), np.ones((80, 96), np.float16))
    assert (result == 96).all()
    return program, result

def workers():
    tasks = os.listdir("/proc/self/task")
    names = {task: open(f"/proc/self/task/{task}/comm").read() for task in tasks}
    return [int(task) for task, name in names.items() if name.startswith("tilewright")]
"""


@pytest.fixture(scope="module")
def run(product_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("process")
    with forking_server(PRELUDE, folder, PRODUCT=str(product_file)) as run:
        yield lambda script, **environment: run(script, **environment).strip()


def test_it_imports_neither_torch_nor_iree_nor_the_compiler(run):
    script = "call(3); print({'torch', 'tilewright', 'iree'} & set(sys.modules))"
    assert run(script) == "set()"


def test_it_runs_on_a_python_without_memfd_create_such_as_conda_forges(run):
    script = """
vars(os).pop("memfd_create", None)
from tilewright_runtime.gpus.libraries import open_driver
call(3)
open_driver("test", ["libtilewright-alias.so", "libm.so.6"], "")
print(hasattr(open_driver("test", ["libtilewright-alias.so"], ""), "cos"))
"""
    assert run(script) == "True"


def test_exit_is_quiet_with_programs_and_results_alive(run):
    assert run("kept = [call(3), call(20000)]; kept.append(kept)") == ""


def test_a_small_call_starts_no_workers(run):
    assert run("call(3); print(len(workers()))") == "0"


@needs_two_cores
def test_a_large_call_uses_the_workers_that_it_may(run):
    assert run("call(20000, threads=1); print(len(workers()))") == "0"
    assert run("call(20000, threads=2); print(len(workers()))") == "1"


@pytest.mark.parametrize("count", [1, 2])
def test_workers_stay_within_the_affinity(run, count):
    allowed = set(CPUS[-count:])
    script = f"""
os.sched_setaffinity(0, {allowed})
call(20000, threads=64)
print(len(workers()) <= {count} and all(os.sched_getaffinity(t) <= {allowed} for t in workers()))
"""
    assert run(script) == "True"


def test_a_program_works_after_a_fork_and_both_exit(run):
    script = """
program, kept = call(20000)
for rows in (3, 20000):
    if not os.fork():
        assert (program(np.ones((rows, 96), "f4"), np.ones((80, 96), "f2")) == kept[:rows]).all()
        del program, kept
        sys.exit(0)
    print(os.wait()[1], flush=True)
call(20000)
"""
    assert run(script) == "0\n0"


@pytest.mark.slow
def test_a_program_under_iree_keeps_its_state_and_works_after_a_fork(run):
    script = f"""
program = tilewright_runtime.load("{ROOT}/test/fixtures/format4-{host_architecture()}.vmfb")
program(np.array([0]), row := np.ones((1, 2), "f4"))
if os.fork():
    assert os.wait()[1] == 0
print(program(np.array([1]), row).tolist())
"""
    assert run(script) == "[2.0, 2.0]\n[2.0, 2.0]"


@needs_two_cores
def test_the_child_of_a_fork_keeps_to_the_affinity_that_it_chooses(run):
    script = f"""
program, _ = call(20000, threads=2)
for allowed in ({{{CPUS[-1]}}}, {set(CPUS)}):
    if not os.fork():
        os.sched_setaffinity(0, allowed)
        assert (program(np.ones((20000, 96), "f4"), np.ones((80, 96), "f2")) == 96).all()
        print([os.sched_getaffinity(each) == allowed for each in workers()])
        sys.exit(0)
    os.wait()
"""
    assert run(script) == "[]\n[True]"


@needs_two_cores
def test_workers_are_not_pinned_and_serve_every_program(run):
    script = "kept = [call(20000) for _ in range(3)]; print(*map(os.sched_getaffinity, workers()))"
    assert run(script) == " ".join([str(set(CPUS))] * (usable_threads() - 1))


@pytest.mark.slow
@needs_two_cores
def test_workers_leave_the_core_that_openmp_binds_the_main_thread_to(run):
    """Loads only the OpenMP library that importing torch would."""
    (openmp,) = Path(torch.__file__).with_name("lib").glob("libgomp*")
    script = f"""
import ctypes
ctypes.CDLL({str(openmp)!r})
assert len(os.sched_getaffinity(0)) == 1
call(20000, threads=2)
print(*map(os.sched_getaffinity, workers()))
"""
    assert run(script, OMP_PROC_BIND="true") == str(set(CPUS))


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_a_containers_quota_bounds_the_threads(tmp_path, monkeypatch, files, threads):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("tilewright_runtime.system.threads.CGROUPS", tmp_path)
    monkeypatch.setattr("tilewright_runtime.system.threads.usable_cpus", lambda: range(8))
    assert usable_threads() == threads


@needs_two_cores
def test_idle_workers_go_to_sleep(run):
    script = """
import time
kept, states = call(20000, threads=2), ""
while states != "S":
    time.sleep(0.01)
    states = "".join(open(f"/proc/self/task/{t}/stat").read().split()[2] for t in workers())
call(20000, threads=2)
"""
    assert run(script) == ""


def test_exit_is_quiet_with_a_daemon_thread_inside_a_call(run):
    script = """
import threading
program, _ = call(3)
a, b, started = np.ones((50000, 96), "f4"), np.ones((80, 96), "f2"), threading.Event()
def forever():
    while True:
        program(a, b)
        started.set()
threading.Thread(target=forever, daemon=True).start()
started.wait()
"""
    assert run(script) == ""


@pytest.mark.slow
def test_a_child_can_call_a_program_that_another_thread_was_inside(run):
    script = """
import threading
program, kept = call(20000)
a, b, done = np.ones((20000, 96), "f4"), np.ones((80, 96), "f2"), threading.Event()
def keep_calling():
    while not done.is_set():
        program(a, b)
(busy := threading.Thread(target=keep_calling)).start()
for _ in range(20):
    if not os.fork():
        os._exit(int((program(a, b) != kept).any()))
    assert os.wait()[1] == 0
done.set()
"""
    assert run(script) == ""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_process_pool_can_use_a_program(run, method):
    script = f"""
import multiprocessing
program, _ = call(20000)
calls = [(np.ones((rows, 96), "f4"), np.ones((80, 96), "f2")) for rows in (1, 20000)]
with multiprocessing.get_context("{method}").Pool(2) as pool:
    print([int(result.mean()) for result in pool.starmap(program, calls)])
"""
    assert run(script) == "[96, 96]"


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "calls"), [(3, 100_000), (4000, 300)])
def test_many_calls_leave_memory_flat(run, rows, calls):
    script = f"""
program, _ = call({rows})
a, b = np.ones(({rows}, 96), "f4"), np.ones((80, 96), "f2")
def resident_after(calls):
    for _ in range(calls):
        program(a, b)
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
print(-resident_after({calls // 10}) + resident_after({calls}))
"""
    assert int(run(script)) < 4 << 20
