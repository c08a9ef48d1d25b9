"""The cache on disk: its keys, its folder, and `torch.compile` on top of both."""

import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.fx import symbolic_trace
from torch.testing import assert_close

import tilewright as tw
from tilewright.dynamo import fingerprint
from tilewright.dynamo.cache import Cache
from tilewright.dynamo.keys import digest, graph_key

A, B, C = map(digest, "abc")


def call_afresh(model, x, dynamic=None, **options):
    torch.compiler.reset()
    compiled = torch.compile(model, backend="tilewright", dynamic=dynamic, options=options)
    assert_close(compiled(x), model(x))


@pytest.mark.slow
def test_a_graph_compiles_once_for_all_sizes_and_parameters(compilations, cache_folder):
    for rows in (4, 9):
        call_afresh(nn.Linear(3, 5), torch.randn(rows, 3), dynamic=True)
    assert len(compilations) == 1
    (entry,) = cache_folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    for rows in (4, 9):
        call_afresh(nn.Linear(3, 5), torch.randn(rows, 3), dynamic=True)
    assert len(compilations) == 2


@pytest.mark.slow
def test_frozen_weights_are_in_the_key(compilations):
    model, x = nn.Linear(3, 5), torch.randn(2, 3)
    for count, each in [(1, model), (2, nn.Linear(3, 5)), (2, model)]:
        call_afresh(each, x, freeze=True)
        assert len(compilations) == count


@pytest.mark.slow
def test_another_process_finds_the_program(compilations, tmp_path):
    (tmp_path / "script.py").write_text("""
import torch, tilewright.api
if __name__ == "__main__":
    tilewright.api.compile = None
torch.manual_seed(0)
model, x = torch.nn.Linear(3, 5), torch.randn(2, 3)
compiled = torch.compile(model, backend="tilewright", dynamic=True, options={"freeze": True})
with torch.no_grad():
    torch.testing.assert_close(compiled(x), model(x))
""")
    runpy.run_path(str(tmp_path / "script.py"))
    assert len(compilations) == 1
    subprocess.run([sys.executable, tmp_path / "script.py"], check=True)


def key(function=lambda x: x + 1, inputs=(), **options):
    return graph_key(symbolic_trace(function), inputs, options)


def test_what_changes_the_program_changes_the_key():
    keys = [
        key(),
        key(lambda x: x + 1.0),
        key(lambda x: x + True),
        key(lambda x: x - 1),
        key(lambda x: nn.functional.max_pool2d(x, 2)),
        key(lambda x: x + torch.zeros(2)),
        key(lambda x: x + torch.ones(2)),
        key(inputs=[torch.zeros(2, dtype=torch.bfloat16)]),
        key(inputs=[torch.zeros(2, dtype=torch.float16)]),
        key(target="x86-64-v3"),
        key(precision="bf16"),
    ]
    with torch.autocast("cpu"):
        keys.append(key())
    torch.set_default_dtype(torch.float64)
    try:
        keys.append(key())
    finally:
        torch.set_default_dtype(torch.float32)
    assert None not in keys
    assert len(set(keys)) == len(keys)
    assert key(threads=1, timeout=5) == keys[0]


@torch.fx.wrap
def users_function(x):
    return x + 1


@torch.library.custom_op("tilewright_test::users_operator", mutates_args=())
def users_operator(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def test_what_cannot_be_described_has_no_key():
    assert key(lambda x: users_function(x)) is None
    assert key(lambda x: torch.ops.tilewright_test.users_operator(x)) is None
    assert key(nn.Sequential(nn.ReLU())) is None
    assert key(inputs=[object()]) is None


@pytest.mark.parametrize(
    "option", [{"dump_dir": "ir"}, {"print_ir_after_all": True}, {"print_ir_after": ["cse"]}]
)
def test_dumps_bypass_the_cache(option):
    assert key(**option) is None


def test_an_edit_to_the_compiler_changes_the_key(tmp_path, monkeypatch):
    def start_process():
        monkeypatch.setattr(fingerprint, "_AT_IMPORT", fingerprint._sources())
        monkeypatch.setattr(fingerprint, "_digest", read_sources)

    read_sources = fingerprint._digest.__wrapped__
    monkeypatch.setattr(fingerprint, "_PACKAGES", (tmp_path,))
    (tmp_path / "stage.py").write_text("old")
    start_process()
    before = key()
    (tmp_path / "stage.py").write_text("newer")
    assert key() is None
    start_process()
    assert key() not in (None, before)


@pytest.fixture(scope="module")
def program():
    return tw.compile(torch.neg, (torch.ones(2),))


def test_the_least_recently_used_entry_goes_first(program, tmp_path):
    program.save(tmp_path / "mine.vmfb")
    cache = Cache(tmp_path, 2 * (tmp_path / "mine.vmfb").stat().st_size)
    for draft, time in ((".tilewright-0a.tmp", (0, 0)), (".tilewright-0b.tmp", None)):
        (tmp_path / draft).touch()
        os.utime(tmp_path / draft, time)
    cache.store(A, program)
    cache.store(B, program)
    cache.load(A)
    cache.store(C, program)
    assert {path.stem for path in tmp_path.iterdir()} == {A, C, "mine", ".tilewright-0b"}


def test_readers_writers_and_eviction_may_overlap(program, tmp_path):
    program.save(tmp_path / "mine.vmfb")
    cache = Cache(tmp_path / "cache", (tmp_path / "mine.vmfb").stat().st_size)

    def work(name):
        cache.store(name, program)
        return cache.load(name)

    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(work, [A, A, B] * 8))
    # While they overlap, an entry may be evicted before it is loaded. Afterwards it may not.
    for each in [*filter(None, loaded), work(C)]:
        assert_close(each(torch.ones(2)), -torch.ones(2))


def test_a_folder_that_cannot_be_made_is_no_error(program, tmp_path):
    (tmp_path / "file").touch()
    cache = Cache(tmp_path / "file" / "cache", 1 << 30)
    cache.store(A, program)
    assert cache.load(A) is None


def test_a_folder_that_another_user_could_write_is_not_used(program, cache_folder, monkeypatch):
    cache = Cache.from_environment()
    cache.store(A, program)
    for path in (cache_folder, *cache_folder.iterdir()):
        path.chmod(0o777)
        assert cache.load(A) is None
        path.chmod(0o700)
    assert cache.load(A) is not None
    monkeypatch.setattr(os, "geteuid", lambda: cache_folder.stat().st_uid + 1)
    cache.store(B, program)
    assert cache.load(A) is None and len(list(cache_folder.iterdir())) == 1
    with pytest.warns(UserWarning, match="not yours"):
        assert Cache.from_environment() is None


def test_the_environment_places_limits_and_disables_it(monkeypatch, tmp_path, cache_folder):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "3")
    assert Cache.from_environment() == Cache(cache_folder, 3 << 20)
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "off")
    assert Cache.from_environment() is None
    monkeypatch.delenv("TILEWRIGHT_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    for base, expected in ((tmp_path / "xdg", "xdg"), ("relative", ".cache")):
        monkeypatch.setenv("XDG_CACHE_HOME", str(base))
        assert Cache.from_environment().folder == tmp_path / expected / "tilewright"
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "2G")
    with pytest.raises(tw.UsageError, match="TILEWRIGHT_CACHE_MB must be a whole number"):
        Cache.from_environment()
