"""`tilewright compile`: its sources, its dumps, stopping and resuming, and its errors."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import tilewright_runtime
from tilewright.pipeline import OWN_PASSES, STAGE_NAMES

slow = pytest.mark.slow
NET = "compile models.py:Net --input 3x8xf32"


def assert_is_net(path):
    result = tilewright_runtime.load(path)(np.eye(3, 8, dtype=np.float32))
    np.testing.assert_array_equal(result, np.arange(60).reshape(3, 20))


def banners(dump):
    return re.findall(r"^// -----// IR Dump After \S+: ([\w-]+).* //----- //$", dump, re.MULTILINE)


def test_a_class(tilewright):
    outcome = tilewright("compile models.py:Net --input f32[rows,8] -o net.vmfb")
    assert (outcome.out, outcome.err) == ("", "")
    assert_is_net("net.vmfb")


@pytest.mark.parametrize("name", ["net", "make"])
def test_an_instance_or_a_factory_is_imported_as_its_class_is(tilewright, name):
    for each in (name, "Net"):
        line = f"compile models.py:{each} --input f32[rows,8] --compile-to import -o {each}.mlir"
        outcome = tilewright(line)
        assert (outcome.out, outcome.err) == ("", "")
    assert Path(f"{name}.mlir").read_text().replace(name, "Net") == Path("Net.mlir").read_text()
    assert Path(f"{name}.irpa").read_bytes() == Path("Net.irpa").read_bytes()


@slow
def test_an_exported_program(tilewright):
    layer = torch.nn.Linear(8, 20, bias=False)
    layer.weight.data = torch.arange(160.0).reshape(8, 20).T
    torch.export.save(torch.export.export(layer, (torch.ones(3, 8),)), "net.pt2")
    tilewright("compile net.pt2 -o net.vmfb")
    assert_is_net("net.vmfb")
    refused = tilewright("compile net.pt2 --input 4x8xf32 -o net.vmfb", status=2)
    assert "already takes (f32[3,8]), not (f32[4,8])" in refused.err


@slow
def test_named_and_unnamed_dimensions(tilewright):
    tilewright("compile models.py:pair --input f32[n,?] --input f32[?,n] -o pair.vmfb")
    program = tilewright_runtime.load("pair.vmfb")
    assert [str(spec) for spec in program.signature.inputs] == ["f32[n,d0]", "f32[d0,n]"]
    with pytest.raises(tilewright_runtime.ArgumentError, match="must equal dimension 0"):
        program(np.ones((2, 3), np.float32), np.ones((3, 4), np.float32))


@pytest.mark.slow
def test_print_ir_after_all_covers_our_passes_and_irees(tilewright):
    outcome = tilewright(f"{NET} -o net.vmfb --print-ir-after-all")
    names = banners(outcome.err)
    assert tuple(name for name in names if name in OWN_PASSES) == OWN_PASSES
    assert {
        "convert-elementwise-to-linalg",
        "iree-stream-conversion",
        "iree-convert-to-llvm",
    } < set(names)
    assert outcome.out == ""
    assert_is_net("net.vmfb")


@slow
def test_print_ir_after_prints_only_the_named_passes(tilewright):
    flags = "--print-ir-after tile-contractions --print-ir-after iree-convert-to-llvm"
    dump = tilewright(f"{NET} -o net.vmfb {flags}").err
    assert set(banners(dump)) == {"tile-contractions", "iree-convert-to-llvm"}
    assert "linalg.mmt4d" in dump
    assert "llvm.intr.fmuladd" in dump


def kernels_of(tilewright, line):
    tilewright(f"{line} --compile-to kernels -o kernels.mlir")
    return Path("kernels.mlir").read_text().splitlines(), Path("kernels.irpa").read_bytes()


@pytest.mark.parametrize("stage", STAGE_NAMES[:-2])
def test_stopping_and_resuming_gives_the_same_kernels(tilewright, stage):
    tilewright(f"{NET} --compile-to {stage} -o stopped.mlir")
    lines = f"compile stopped.mlir --compile-from {stage}", NET
    resumed, whole = (kernels_of(tilewright, line) for line in lines)
    assert resumed == whole


@slow
def test_stopping_and_resuming_at_every_stage_gives_the_same_code(tilewright):
    tilewright(f"{NET} -o whole.vmfb")
    line = NET
    for stage in STAGE_NAMES:
        tilewright(f"{line} --compile-to {stage} -o {stage}.mlir")
        line = f"compile {stage}.mlir --compile-from {stage}"
    tilewright(f"{line} -o resumed.vmfb")
    assert_is_net("resumed.vmfb")
    for verb in ("objdump", "inspect"):
        whole, resumed = (tilewright(f"{verb} {name}.vmfb").out for name in ("whole", "resumed"))
        assert resumed.replace("resumed", "whole") == whole


def test_a_stage_is_printed_with_the_users_lines(tilewright):
    text = tilewright(f"{NET} --compile-to tiling").out
    assert all(op in text for op in ("linalg.pack", "linalg.mmt4d", "linalg.unpack"))
    assert 'models.py":19' in text


@slow
def test_resuming_checks_the_stage_the_target_and_the_weights(tilewright):
    tilewright(f"{NET} --target znver4 --compile-to tiling -o net.mlir")
    resume = "compile net.mlir -o net.vmfb"
    assert "stopped after tiling" in tilewright(f"{resume} --compile-from linalg", status=2).err
    assert "committed to znver4" in tilewright(f"{resume} --target haswell", status=2).err
    assert "already past" in tilewright(f"{resume} --compile-to linalg", status=2).err
    Path("net.irpa").unlink()
    assert "net.irpa is missing" in tilewright(resume, status=1).err


@pytest.mark.slow
def test_dump_dir_has_every_level(tilewright):
    tilewright(f"{NET} --target x86-64-v3 -o net.vmfb --dump-dir dump/deep")
    dump = Path("dump/deep")
    numbers = ["1", "2", "3", "4", "4b", "5", "6", "7"]
    stages = [f"{x}-{name}.mlir" for x, name in zip(numbers, STAGE_NAMES[:-1], strict=True)]
    assert sorted(path.name for path in dump.glob("*.mlir")) == [*stages, "Net.host.mlir"]
    assert "define internal" in (dump / "Net.optimized.ll").read_text()
    assert re.search(r"^Net_dispatch_1_mmt4d_3x20x8_f32f32:$", (dump / "Net.s").read_text(), re.M)
    assert (dump / "Net.elf").read_bytes().startswith(b"\x7fELF")
    tilewright("compile dump/deep/5-tiling.mlir -o resumed.vmfb")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("absent.py:f --input 2xf32", 2, "no such file: absent.py"),
        ("absent.mlir", 2, "no such file: absent.mlir"),
        ("models.py --input 2xf32", 2, "name the function or module"),
        ("models.py:lair --input 2xf32", 2, "defines no 'lair'; it has: layer, pair"),
        ("models.py:pair --input 2x2xf32", 2, "missing a required argument: 'b'"),
        ("models.py:Net --input 3x8xf31", 2, "bad SPEC '3x8xf31': 'f31' is not one of"),
        ("models.py:Net --input 3x-8xf32", 2, "'-8' is not a size"),
        ("models.py:Net --input f32[a,", 2, "bad SPEC"),
        ("models.py:Net --input 3x8xf32 --target pentium", 2, "unknown target 'pentium'"),
        ("models.py:Net --input 3x8xf32 --print-ir-after tile", 2, "unknown pass 'tile'"),
        ("models.py:Net --input 3x9xf32", 1, "models.py:19: torch.export cannot trace"),
        ("models.py:Net --input ?x?xf32", 1, "one that is fixed needs a number"),
        ("models.py:unsupported --input 2x2xf32", 1, "models.py:10: the operator aten.linalg_svd"),
        ("raises.py:f --input 2xf32", 1, "raises.py:2: ZeroDivisionError"),
        ("junk.mlir", 1, "junk.mlir:1: junk.mlir is not valid MLIR"),
        ("junk.pt2", 1, "junk.pt2 is not a program saved by torch.export.save"),
        ("junk.onnx", 2, "expected a .pt2 or .mlir file"),
    ],
)
def test_a_failure_is_short_and_leaves_the_output_whole(tilewright, arguments, status, message):
    Path("raises.py").write_text("\n1 / 0\n")
    for name in ("junk.mlir", "junk.pt2", "junk.onnx", "old.vmfb"):
        Path(name).write_text("precious")
    error = tilewright(f"compile {arguments} -o old.vmfb", status).err
    assert error.startswith("tilewright compile: error: ")
    assert message in error
    assert len(error) < 600
    assert Path("old.vmfb").read_text() == "precious"
    assert not list(Path().glob(".*"))


def test_a_failure_in_the_last_stage_leaves_the_output_whole(tilewright):
    Path("old.vmfb").write_text("precious")
    Path("call.mlir").write_text("""
    func.func private @absent(tensor<2xf32>) -> tensor<2xf32>
    func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
      %y = call @absent(%x) : (tensor<2xf32>) -> tensor<2xf32>
      return %y : tensor<2xf32>
    }""")
    assert "call.mlir:2: IREE cannot" in tilewright("compile call.mlir -o old.vmfb", status=1).err
    assert Path("old.vmfb").read_text() == "precious"
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("", "-o model.vmfb"),
        ("-o a/b.vmfb", "no folder a"),
        ("-o models.py", "overwrite the source"),
    ],
)
def test_a_bad_output_is_refused_before_the_work(tilewright, output, message):
    assert message in tilewright(f"{NET} {output}", status=2).err
