"""Loading and saving .vmfb files."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

import tilewright as tw
import tilewright_runtime as rt
from tilewright_runtime import cpu
from tilewright_runtime.manifest import TargetInfo


def rewritten(source, path, change):
    """A copy of the archive whose manifest is `change` of the old one, or missing."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            if name != "manifest.json":
                new.writestr(name, old.read(name))
            elif change:
                new.writestr(name, json.dumps(change(json.loads(old.read(name)))))
    return path


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's /proc")
def test_the_file_is_mapped_and_may_be_read_only(product_file, tmp_path, operands):
    path = Path(shutil.copy(product_file, tmp_path))
    path.chmod(0o444)
    program = rt.load(path)
    assert program(*operands).shape == (300, 80)
    assert str(path) in Path("/proc/self/maps").read_text()


def test_saving_over_a_loaded_program_does_not_disturb_it(product_file, tmp_path, operands):
    path = Path(shutil.copy(product_file, tmp_path))
    program = rt.load(path)
    expected = program(*operands)
    program.save(path)
    assert path.read_bytes() == product_file.read_bytes()
    tw.compile(torch.neg, (torch.ones(2),)).save(path)
    assert torch.equal(program(*operands), expected)
    assert list(tmp_path.iterdir()) == [path]


def test_a_failed_save_names_the_path(product_file, tmp_path):
    with pytest.raises(rt.Error, match=r"cannot write .*absent/x.vmfb: No such file"):
        rt.load(product_file).save(tmp_path / "absent" / "x.vmfb")


def flip_a_bit_of_the_code(contents):
    at = contents.index(b"\x7fELF") + 5000
    return contents[:at] + bytes([contents[at] ^ 1]) + contents[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda _: b"text", lambda old: old[: len(old) // 2], flip_a_bit_of_the_code],
)
def test_a_damaged_file_is_refused(product_file, tmp_path, damage):
    (tmp_path / "bad.vmfb").write_bytes(damage(product_file.read_bytes()))
    with pytest.raises(rt.LoadError, match=r"bad.vmfb: it is damaged"):
        rt.load(tmp_path / "bad.vmfb")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "Tilewright did not compile it"),
        (lambda old: old | {"format_version": 99}, "format version 99.*upgrade"),
        (lambda old: old | {"signature": {}}, "manifest is malformed"),
        (lambda old: old | {"target": old["target"] | {"architecture": "vax"}}, "it is vax code"),
    ],
)
def test_a_foreign_file_is_refused(product_file, tmp_path, change, message):
    with pytest.raises(rt.LoadError, match=message):
        rt.load(rewritten(product_file, tmp_path / "foreign.vmfb", change))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(rt.LoadError, match=r"absent.vmfb: No such file"):
        rt.load(tmp_path / "absent.vmfb")


def test_code_for_a_newer_cpu_is_refused(monkeypatch):
    monkeypatch.setitem(cpu.__cpu_features__, "AVX512F", False)
    with pytest.raises(rt.LoadError, match="built for znver4, but this CPU lacks avx512f"):
        cpu.check_runs_here(TargetInfo("znver4", cpu.host_architecture(), ["avx512f"]))
