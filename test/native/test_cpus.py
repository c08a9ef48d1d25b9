"""How many threads the native library starts, and on which CPUs."""

import ctypes
import os

import pytest

from tilewright.codegen.library import cpus
from tilewright.core.options import Options
from tilewright.core.unit import new_context
from tilewright.mlir import ir
from tilewright.toolchain.native_code import BASELINES, build_library
from tilewright_runtime.system import threads
from tilewright_runtime.system.cpu import host_architecture


@pytest.fixture(scope="module")
def native_quota(tmp_path_factory):
    with new_context(), ir.Location.unknown():
        define, architecture = lambda: cpus.quota.export("quota"), host_architecture()
        code = build_library(define, architecture, BASELINES[architecture], Options())
    (path := tmp_path_factory.mktemp("quota") / "quota.so").write_bytes(code)
    return ctypes.CDLL(path).quota


def version_1(group, quota):
    return {
        f"cpu/{group}/cpu.cfs_quota_us": f"{quota}\n",
        f"cpu/{group}/cpu.cfs_period_us": "100\n",
    }


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("", {"cpu.max": "250 100\n"}, 3),
        ("0::/\n", {"cpu.max": "max 100\n"}, 8),
        ("0::/a/b\n", {"a/b/cpu.max": "200 100\n", "a/cpu.max": "500 100\n"}, 2),
        ("0::/a/b c\n", {"a/b c/cpu.max": "max 100\n", "a/cpu.max": "500 100\n"}, 5),
        ("0::/a/b\n", {"a/c/cpu.max": "100 100\n"}, 8),
        ("3:cpu,cpuacct:/a/b\n0::/\n", version_1("a/b", -1) | version_1("a", 400), 4),
        ("3:cpuacct,cpu:/a\n", version_1("a", 50), 1),
        ("4:cpuset:/a\n3:cpu:/b\n", version_1("a", 100) | version_1("b", 600), 6),
        ("3:cpu:/as/the/host/names/it\n", version_1(".", 300), 3),
    ],
)
def test_the_least_quota_above_the_process_bounds_its_threads(
    native_quota, tmp_path, monkeypatch, memberships, files, expected
):
    for name, text in (files | {"memberships": memberships}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(threads, "CGROUPS", tmp_path)
    monkeypatch.setattr(threads, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(threads, "usable_cpus", lambda: range(8))
    assert threads.usable_threads() == expected
    assert min(native_quota(bytes(tmp_path), bytes(tmp_path / "memberships")), 8) == expected


def test_an_affinity_that_is_chosen_after_openmp_has_bound_the_thread_holds(monkeypatch):
    monkeypatch.setattr(threads, "_openmp_places", lambda: [{0}, {1}, {2}, {3}])
    for own, usable in (({0}, {0, 1, 2, 3}), ({2}, {2}), ({0, 1}, {0, 1})):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, own=own: own)
        assert threads.usable_cpus() == usable
