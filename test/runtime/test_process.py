"""What the runtime does to the process that uses it. Each test runs in a fresh one."""

import os
import subprocess
import sys

import pytest

CPUS = sorted(os.sched_getaffinity(0))

PRELUDE = """
import os, sys
import numpy as np
import tilewright_runtime

def call(rows, **options):
    program = tilewright_runtime.load(sys.argv[1], **options)
    result = program(np.ones((rows, 96), np.float32), np.ones((80, 96), np.float16))
    assert (result == 96).all()
    return program, result

def workers():
    tasks = os.listdir("/proc/self/task")
    names = {task: open(f"/proc/self/task/{task}/comm").read() for task in tasks}
    return [int(task) for task, name in names.items() if name.startswith("iree-worker")]
"""


@pytest.fixture
def run(product_file):
    def run(script):
        command = [sys.executable, "-c", PRELUDE + script, product_file]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    return run


def test_it_imports_neither_torch_nor_the_compiler(run):
    script = "call(3); print({'torch', 'tilewright', 'iree.compiler'} & set(sys.modules))"
    assert run(script) == "set()"


def test_exit_is_quiet_with_programs_and_results_alive(run):
    assert run("kept = [call(3), call(20000)]; kept.append(kept)") == ""


def test_a_small_call_starts_no_workers(run):
    assert run("call(3); print(len(workers()))") == "0"


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two cores")
def test_a_large_call_uses_the_workers_that_it_may(run):
    assert run("call(20000, threads=1); print(len(workers()))") == "0"
    assert run("call(20000, threads=2); print(len(workers()))") == "2"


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
@pytest.mark.exhaustive(but="100000")
@pytest.mark.parametrize(("rows", "calls"), [(3, 100_000), (4000, 3000)])
def test_many_calls_leave_memory_flat(run, rows, calls):
    script = f"""
program, _ = call({rows})
a, b = np.ones(({rows}, 96), "f4"), np.ones((80, 96), "f2")
def resident_after(calls):
    for _ in range(calls):
        program(a, b)
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
print(-resident_after(500) + resident_after({calls}))
"""
    assert int(run(script)) < 4 << 20
