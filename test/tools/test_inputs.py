"""What users type for a source, a SPEC and a file of arrays."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tilewright_runtime.command.arrays import is_file
from tilewright_runtime.command.specs import parse_spec


@pytest.mark.parametrize(
    "text", ["5 x 64 x f32", "5X64XF32", "5x64xfloat32", " F32 [5, 64]", "torch.float32[5,64]"]
)
def test_the_spellings_of_a_spec(text):
    assert parse_spec(text) == parse_spec("5x64xf32") and not is_file(text)


def test_only_the_name_of_a_size_keeps_its_capitals():
    spec = parse_spec("F8e4m3FN[Batch,4]")
    assert (spec.dtype.name, spec.shape) == ("f8E4M3FN", ("Batch", 4))


@pytest.mark.parametrize(
    "spec", ["99999999999x99999999999xf32", "0x9999999999xf32", "?x" * 9 + "f32"]
)
def test_a_spec_past_the_limit_is_a_wrong_call(tilewright, spec):
    for verb in ("compile models.py:Net -o x.vmfb", "check models.py:Net"):
        assert "the limit is" in tilewright(f"{verb} --input {spec}", status=2).err


@pytest.mark.parametrize(
    ("source", "marked"),
    [("park/nets/m.py:f", True), ("park/nets/m.py:f", False), ("park.nets.m:f", True)],
)
def test_a_model_in_a_package(tilewright, source, marked):
    Path("park/nets").mkdir(parents=True)
    for folder in ("park", "park/nets") * marked:
        Path(folder, "__init__.py").touch()
    if not marked:  # a module of that name comes before a folder that is not marked
        Path("park/nets/park.py").touch()
    Path("park/shared.py").write_text("SCALE = 2.5")
    Path("park/nets/m.py").write_text("from ..shared import SCALE\nf = lambda x: x * SCALE")
    try:
        assert "2.5" in tilewright(f"compile {source} --input 3xf32 --compile-to import").out
        assert "defines no 'g'" in tilewright(f"compile {source[:-1]}g -o x.vmfb", status=2).err
        assert "no such file or module" in tilewright("compile park.n:f -o x.vmfb", status=2).err
    finally:
        for name in [each for each in sys.modules if each.split(".")[0].endswith("park")]:
            del sys.modules[name]


@pytest.mark.slow
def test_an_npz_file_holds_inputs_and_results_by_name(tilewright):
    Path("m.py").write_text("def f(a, b, n=2): return {'sum': a + n * b, 'file': [a - b]}")
    a, b = np.arange(6, dtype="f4").reshape(2, 3)
    np.savez("named.npz", b=b, A=a)
    np.savez("plain.npz", a, b)
    np.savez("some.npz", b=b)
    np.savez("other.npz", a=a, c=b)
    np.save("a.npy", a)
    tilewright("compile m.py:f --input 3xf32 --input 3xf32 -o m.vmfb")
    for inputs in ("named.npz", "plain.npz", "some.npz --input a.npy"):
        tilewright(f"run m.vmfb --input {inputs} --output OUT.NPZ")
        with np.load("OUT.NPZ") as results:
            np.testing.assert_equal(dict(results), {"sum": a + 2 * b, "file.0": a - b})
    assert "matches" in tilewright("check m.py:f --input named.npz").out
    assert "has a, c, but the inputs are a, b" in tilewright("run m.vmfb --input other.npz", 2).err
    assert "1 are left" in tilewright("run m.vmfb --input some.npz", 2).err
    Path("named.npz").write_text("text")
    assert "not a readable .npz" in tilewright("run m.vmfb --input named.npz", 1).err


def test_a_saved_program_names_an_operator_that_is_not_registered(tilewright):
    with torch.library._scoped_library("elsewhere", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
        model = torch.nn.Module()
        model.forward = lambda x: torch.ops.elsewhere.twice(x)
        torch.export.save(torch.export.export(model, (torch.ones(2),)), "m.pt2")
    refused = tilewright("compile m.pt2 -o m.vmfb", status=1)
    assert "uses the operator elsewhere.twice, which is not registered" in refused.err
