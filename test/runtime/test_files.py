"""Loading and saving .vmfb files."""

import errno
import json
import os
import resource
import shutil
import threading
import zipfile
import zlib
from pathlib import Path
from unittest import mock

import iree.runtime
import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright_runtime as rt
from support import ROOT
from tilewright_runtime.backends.iree.memory_kinds import Type, Usage
from tilewright_runtime.dtypes import DTYPES
from tilewright_runtime.format import artifact, sizes
from tilewright_runtime.format.manifest import FORMAT_VERSION, TargetInfo
from tilewright_runtime.format.variants import check_runs_here
from tilewright_runtime.gpus.finding import present
from tilewright_runtime.system import checksums, cpu

CURRENT = ROOT / f"test/fixtures/format{FORMAT_VERSION}.vmfb"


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
    rt.load(CURRENT).save(path)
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
        (None, "not a Tilewright program"),
        (lambda old: old | {"format_version": 99}, "format version 99.*upgrade"),
        (lambda old: old | {"signature": {}}, "manifest is malformed"),
        (lambda old: old, "its members are not those that its manifest lists"),
    ],
)
def test_a_foreign_file_is_refused(product_file, tmp_path, change, message):
    with pytest.raises(rt.LoadError, match=message):
        rt.load(rewritten(product_file, tmp_path / "foreign.vmfb", change))


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("format_version", "5"),
        ("name", 3),
        ("dispatches", [{"name": 1}]),
        ("target", None),
        ("borrowed", [7]),
        ("memory.launches", [-1]),
        ("signature.inputs", [{"name": "a", "dtype": "f32", "shape": [1.5]}]),
        ("signature.inputs", [{"name": "a", "dtype": ["f32"], "shape": []}]),
        ("signature.guards", "rows"),
        ("signature.guards", ["rows +"]),
        ("signature.guards", ["(" * 9999]),
        ("signature.ranges", {"d0": [0]}),
        ("signature.result", {"tuple": 3}),
        ("signature.result", {"namedtuple": [["a b", "tensor"]]}),
        ("signature.positional", []),
        ("signature.updates", [2]),
    ],
)
def test_a_manifest_of_the_wrong_types_is_refused(product_file, tmp_path, path, value):
    def change(manifest):
        *outer, name = path.split(".")
        (manifest[outer[0]] if outer else manifest)[name] = value
        return manifest

    with pytest.raises(rt.LoadError, match="manifest is malformed"):
        rt.load(rewritten(product_file, tmp_path / "foreign.vmfb", change))


def test_a_formula_cannot_ask_for_a_huge_number():
    assert sizes.evaluate("n**2 + 2**62", {"n": 3}) == 9 + 2**62
    for formula in ("9**9**9", "((n**99)**99)**99", "*".join(["n**99"] * 99), "(-n)**0.5", "abs()"):
        assert sizes.evaluate(formula, {"n": 3}) is None
    assert sizes.evaluate("round(n, -10**12)", {"n": 3}) == 0


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(rt.LoadError, match=r"absent.vmfb: No such file"):
        rt.load(tmp_path / "absent.vmfb")


def test_code_for_a_newer_cpu_is_refused(monkeypatch):
    monkeypatch.setitem(cpu.__cpu_features__, "AVX512F", False)
    with pytest.raises(rt.LoadError, match="built for znver4, but this CPU lacks avx512f"):
        check_runs_here(TargetInfo("znver4", cpu.host_architecture(), ["avx512f"]))


def test_a_feature_that_numpy_does_not_know_is_checked_too(monkeypatch):
    monkeypatch.setattr(cpu, "_linux_flags", lambda: ["bmi1"])
    with pytest.raises(rt.LoadError, match=r"this CPU lacks sse4a;"):
        check_runs_here(TargetInfo("znver3", cpu.host_architecture(), ["bmi", "sse4a"]))


FORMAT_1 = {name: ROOT / f"test/fixtures/format1-{name}.vmfb" for name in ("x86_64", "aarch64")}
X, ROW = np.ones((2, 3), np.float32), np.array([-1])


# One runs through IREE, and the other as native code. They hold the same model.
oldest_and_newest = pytest.mark.parametrize(
    "source", [FORMAT_1[cpu.host_architecture()], CURRENT], ids=["format1", "current"]
)


@oldest_and_newest
def test_a_file_of_format_1_or_10_still_runs(source):
    program = rt.load(source)
    for total in ([7, 10], [13, 19]):
        results = program(X, ROW)
        assert (results["y"].tolist(), results["total"].tolist()) == ([[6, 9]] * 2, total)
    with pytest.raises(rt.RunError, match="out of range"):
        program(X, np.array([2]))
    program.reset()
    assert program(X[:1], ROW)["total"].tolist() == [7, 10]


def test_a_file_of_format_2_still_runs():
    assert_keeps_rows(rt.load(ROOT / f"test/fixtures/format2-{cpu.host_architecture()}.vmfb"))


def test_a_file_of_format_4_still_runs_and_has_its_plan():
    program = rt.load(ROOT / f"test/fixtures/format4-{cpu.host_architecture()}.vmfb")
    assert_keeps_rows(program)
    assert program.manifest.memory.scopes["cpu"]["state"] == "24"


def test_a_file_of_format_5_still_runs_on_either_architecture():
    program = rt.load(ROOT / "test/fixtures/format5.vmfb")
    assert_keeps_rows(program)
    assert [each.target.cpu for each in program.manifest.variants] == ["x86-64-v3", "cortex-a72"]


def test_a_file_of_format_6_still_runs_and_takes_keywords():
    program = rt.load(ROOT / "test/fixtures/format6.vmfb")
    assert_keeps_rows(program)
    assert program(new=np.ones((1, 2), np.float32), at=np.array([1])).tolist() == [1, 1]


def test_a_file_of_format_7_still_runs_as_native_code():
    assert_keeps_rows(rt.load(path := ROOT / "test/fixtures/format7.vmfb"))
    assert all(each.native for each in artifact.Artifact.for_each_target(path))


def test_a_file_of_format_8_still_has_its_entry_points_and_layers():
    program, x = rt.load(ROOT / "test/fixtures/format8.vmfb"), np.ones((1, 32), np.float32)
    assert [each.type for each in program.manifest.layers] == [
        "int8, a scale for each row at run time"
    ]
    program["add"](x)
    program["add"](2 * x)
    # Its weights were ones, and are stored as 62/63.
    np.testing.assert_allclose(program["total"](), [[96 * 62 / 63] * 8], rtol=1e-6)


def test_a_file_of_format_9_still_runs_and_keeps_a_failed_check_from_its_state():
    program, table = rt.load(ROOT / "test/fixtures/format9.vmfb"), torch.arange(32.0).view(8, 4)
    with pytest.raises(rt.RunError, match=r"failed: format9.py:\d+: .*out of range"):
        program(torch.tensor([8]))
    torch.testing.assert_close(program(torch.tensor([1, 5])), table[[1, 5]].softmax(-1) @ table.T)


def test_our_numbers_for_types_and_memories_are_irees():
    for dtype in DTYPES.values():
        name = iree.runtime.HalElementType(dtype.hal).name
        assert str(8 * dtype.numpy.itemsize) in name and ("FLOAT" in name) == ("f" in dtype.name)
    for ours, theirs in ((Type, iree.runtime.MemoryType), (Usage, iree.runtime.BufferUsage)):
        assert all(int(getattr(theirs, name)) == each for name, each in ours.__members__.items())


@pytest.mark.slow
def test_a_file_of_format_3_still_runs_or_names_the_subgroup_size(vulkan):
    path = ROOT / "test/fixtures/format3-lavapipe.vmfb"
    if any(each.info.subgroup_size == 8 for each in present(vulkan)):
        assert_keeps_rows(rt.load(path))
    else:
        with pytest.raises(rt.LoadError, match=r"subgroup size of \d+, not 8"):
            rt.load(path)


def assert_keeps_rows(program):
    new = np.array([[1, 2]], np.float32)
    for row, total in ((0, [1, 2]), (2, [2, 4]), (0, [2, 4])):
        assert program(np.array([row]), new).tolist() == total
    with pytest.raises(rt.RunError, match="out of range"):
        program(np.array([3]), new * 9)
    assert program(np.array([1]), new).tolist() == [3, 6]
    program.reset()
    assert program(np.array([1]), new).tolist() == [1, 2]


def test_code_for_another_architecture_is_refused():
    (other,) = FORMAT_1.keys() - {cpu.host_architecture()}
    with pytest.raises(rt.LoadError, match=f"it is {other} code"):
        rt.load(FORMAT_1[other])


@oldest_and_newest
def test_any_damaged_byte_is_refused_or_harmless(source, tmp_path):
    """Damages each byte of the headers and the directory, and samples every member's data."""
    contents, path = source.read_bytes(), tmp_path / "damaged.vmfb"
    with zipfile.ZipFile(source) as archive:
        positions = {*range(0, len(contents), 97), *range(archive.start_dir, len(contents))}
        for each in archive.infolist():
            end = min(artifact.member_offset(contents, each) + 8, each.header_offset + 160)
            positions.update(range(each.header_offset, end))
    for at in positions:
        path.unlink(missing_ok=True)
        path.write_bytes(contents[:at] + bytes([contents[at] ^ 0x15]) + contents[at + 1 :])
        try:
            program = rt.load(path)
        except rt.LoadError:
            continue
        assert program(X, ROW)["total"].tolist() == [7, 10], at


@pytest.mark.slow
def test_weights_are_checked_in_chunks_unless_that_is_declined(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_CHUNK_BYTES", 3000)
    weight, path = torch.full([5000], 3.0).index_fill(0, torch.tensor(0), 0.1), tmp_path / "w.vmfb"
    tw.compile(lambda x: x * weight, (weight.clone(),)).save(path)
    assert rt.load(path).signature.inputs[0].shape == (5000,)
    three, four = (np.full(64, each, np.float32).tobytes() for each in (3, 4))
    path.write_bytes(path.read_bytes().replace(three, four, 1))
    with pytest.raises(rt.LoadError, match="damaged"):
        rt.load(path)
    assert rt.load(path, check_weights=False).signature.inputs[0].shape == (5000,)


@pytest.mark.parametrize("has_threads", [True, False])
def test_the_checksums_of_chunks_add_up(monkeypatch, has_threads):
    monkeypatch.setattr(checksums, "_CHUNK_BYTES", 10_000)
    monkeypatch.setattr(checksums, "usable_threads", lambda: 4)
    if not has_threads:
        monkeypatch.setattr(threading.Thread, "start", mock.Mock(side_effect=RuntimeError))
    contents = memoryview(np.random.default_rng(0).bytes(200_001))
    for length in (0, 10_000, 10_001, 200_000, 200_001):
        assert checksums.crc32(contents[:length]) == zlib.crc32(contents[:length])


def test_weights_of_over_half_a_gigabyte_are_checked_too(product_file, tmp_path, monkeypatch):
    """The member is a hole in the file, and its recorded checksum is that of no bytes."""
    path, lengths = tmp_path / "large.vmfb", []
    monkeypatch.setattr(artifact, "crc32", lambda contents: lengths.append(len(contents)) or 1)
    with zipfile.ZipFile(product_file) as old, zipfile.ZipFile(path, "w") as new:
        manifest = json.loads(old.read("manifest.json"))
        new.writestr(member := zipfile.ZipInfo("large.bin"), b"")
        member.file_size = member.compress_size = 513 << 20
        new.start_dir += member.file_size
        members = [[member.filename, 0, member.file_size, 0]]
        new.writestr("manifest.json", json.dumps(manifest | {"members": members}))
    with pytest.raises(rt.LoadError, match=r"large\.bin fails its CRC-32"):
        rt.load(path)
    assert lengths == [513 << 20]


def test_a_good_file_is_not_called_damaged_when_the_system_runs_out(product_file, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    os.close(lowest := os.open(os.devnull, os.O_RDONLY))
    # The file opens, and its mapping then lacks a descriptor of its own.
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest + 1, limits[1]))
    try:
        with pytest.raises(rt.LoadError) as raised:
            rt.load(product_file)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert str(raised.value) == f"cannot load {product_file}: Too many open files"
    for failure in (OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)), MemoryError()):
        monkeypatch.setattr(artifact.mmap, "mmap", mock.Mock(side_effect=failure))
        with pytest.raises(rt.LoadError) as raised:
            rt.load(product_file)
        assert str(raised.value) == f"cannot load {product_file}: Cannot allocate memory"
