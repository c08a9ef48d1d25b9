"""The table of schemes, and what a stage boundary keeps of them."""

from pathlib import Path

import numpy as np
import pytest
import torch

import tilewright as tw
from quantized_models import mlp
from tilewright import schemes
from tilewright.mlir import ir, ops
from tilewright.mlir.structured import Operand
from tilewright.patterns.contraction import build_contraction
from tilewright.stages.quantize.layers import Layer
from tilewright.stages.quantize.writer import Choice, Writer
from tilewright.stages.quantize.writers import WRITERS
from tilewright_tools.main import main

STOCK = [f"{Path(__file__).parent.parent}/quantized_models.py:stock", "--input", "8x32xf32"]


class Halves(Writer):
    """The scheme that CONTRIBUTING.md adds."""

    def choose(self, layers):
        for layer in layers:
            if layer.has_plain_weight:
                values = self.constants.values(layer.weight.value)
                yield Choice(layer.op, {"halves": values.astype(np.float16)}, "f16 weights")

    def write(self, assigned):
        for op, fields in assigned:
            layer, f16, f32 = Layer.of(op, self.constants), ir.F16Type.get(), ir.F32Type.get()
            with ops.before(op):
                halves = self.constants.load(f"{layer.weight_name}.f16", fields["halves"], f16)
                weight, axes = Operand(halves, layer.weight.axes), layer.contraction.init.axes
                ops.replace(op, [build_contraction(layer.input, weight, axes, f32)])


def test_a_row_and_its_writer_make_a_scheme(monkeypatch, capsys):
    row = schemes.Scheme("weights", "f16", "halves")
    monkeypatch.setattr(schemes, "SCHEMES", (*schemes.SCHEMES, row))
    monkeypatch.setitem(WRITERS, "halves", Halves)
    model, x = mlp(32, 48, 16), torch.randn(8, 32)
    program = tw.compile(model, (x,), weights="f16", exclude=["2"])
    assert [(each.module, each.type) for each in program.manifest.layers] == [("0", "f16 weights")]
    model[0].weight.copy_(model[0].weight.half())
    torch.testing.assert_close(program(x), model(x), rtol=0, atol=1e-6)
    assert main(["compile", *STOCK, "--weights", "f16", "--compile-to", "quantize"]) == 0
    assert "tensor<48x32xf16>" in capsys.readouterr().out


def test_every_writer_has_a_row():
    assert {each.writer for each in schemes.SCHEMES} == set(WRITERS)


@pytest.mark.parametrize(
    "flags",
    [
        ["--precision=bf16"],
        pytest.param(["--weights=int4", "--calibration=x.npy"], marks=pytest.mark.slow),
    ],
    ids=["attention", "calibration"],
)
def test_resuming_after_the_stage_needs_neither_options_nor_examples(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", torch.randn(3, 1, 24, 32))
    source = [STOCK[0].replace("stock", "Attending"), "--input=1x24x32xf32", "--target=znver4"]
    dumps = ["--dump-dir=dumps", "--compile-to=tiling"]
    assert main(["compile", *source, *flags, *dumps, "-o", "x.mlir"]) == 0
    whole = [Path(each).read_bytes() for each in ("x.mlir", "x.irpa")]
    assert (b"tilewright.in_pairs" in whole[0]) == ("--precision=bf16" in flags)
    assert main(["compile", "dumps/4b-quantize.mlir", "--compile-to=tiling", "-o", "x.mlir"]) == 0
    assert Path("x.irpa").read_bytes() == whole[1]
    assert Path("x.mlir").read_bytes().count(b"in_pairs") == whole[0].count(b"in_pairs")


def test_a_scheme_that_comes_too_late_is_refused(tmp_path, capsys):
    path = str(tmp_path / "x.mlir")
    assert main(["compile", *STOCK, "--compile-to=quantize", "-o", path]) == 0
    assert main(["compile", path, "--weights=int4", "--compile-to=tiling"]) == 2
    assert "quantized without weights=int4" in capsys.readouterr().err
