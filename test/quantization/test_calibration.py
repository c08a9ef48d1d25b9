"""`calibration=`: scales from examples."""

import os
import subprocess
import sys
import tracemalloc
import weakref
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import tilewright as tw
import tiny
from quantized_models import Residual, after_quantize, error_of, mlp
from support import DYNAMIC, dispatches, exhaustive, fenced, kinds
from tilewright_tools.main import main

FIXED = "int8, fixed scales"


def calibrated(model, examples, **options):
    return tw.compile(model, examples[0], precision="int8", calibration=examples, **options)


@pytest.mark.slow
def test_activations_stay_in_bytes(tmp_path):
    model, examples = mlp(64, 96, 80, 32), [(torch.randn(50, 64),) for _ in range(4)]
    calibrated(model, examples, dynamic_shapes=({0: DYNAMIC},)).save(tmp_path / "mlp.vmfb")
    program, x = tw.load(tmp_path / "mlp.vmfb"), torch.randn(77, 64)
    assert [(each.module, each.type) for each in program.manifest.layers] == [
        (x, FIXED) for x in "024"
    ]
    assert all(0.002 < each.error < 0.03 for each in program.manifest.layers)
    assert [kind for kind in kinds(program) if kind != "sizes"][-4:] == [
        "elementwise",
        *["mmt4d"] * 3,
    ]
    assert error_of(program(fenced(x)), model(x)) < 0.03


@pytest.mark.slow
def test_a_convolutional_network_stores_no_large_float():
    model, examples = Residual(), [(torch.randn(1, 3, 112, 112),) for _ in range(3)]
    program, x = calibrated(model, examples), torch.randn(1, 3, 112, 112)
    assert not [each.name for each in dispatches(program)[:-1] if each.name.endswith("f32")]
    assert error_of(program(fenced(x)), model(x)) < 0.03


@pytest.mark.slow
def test_a_pooled_image_that_only_a_layer_reads(tmp_path, monkeypatch):
    """Its floats are erased. glibc overwrites what is freed, so a later use of them crashes."""
    pool = nn.MaxPool2d(3, 2, 1)
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), pool, nn.Conv2d(32, 32, 1))
    model.requires_grad_(False)
    examples = torch.randn(3, 1, 3, 112, 112)
    torch.export.save(torch.export.export(model, (examples[0],)), tmp_path / "net.pt2")
    np.save(tmp_path / "images.npy", examples)
    monkeypatch.chdir(tmp_path)
    assert main(["compile", "net.pt2", "--compile-to=simplify", "-o", "floats.mlir"]) == 0
    flags = ["--precision=int8", "--calibration=images.npy", "-o", "net.vmfb"]
    tunables = {"GLIBC_TUNABLES": "glibc.malloc.perturb=165:glibc.malloc.tcache_count=0"}
    command = [sys.executable, "-m", "tilewright_tools", "compile", "floats.mlir", *flags]
    subprocess.run(command, env=os.environ | tunables, check=True)
    assert error_of(tw.load(tmp_path / "net.vmfb")(examples[0]), model(examples[0])) < 0.03


OUTLIERS = torch.ones(64).index_fill(0, torch.tensor([3, 40]), 100)


def nearly_constant():
    constant = torch.tensor([2024.1, 1013.3]).expand(256, 2)
    return torch.cat([torch.randn(256, 28), constant, constant + torch.randn(256, 2) / 100], 1)


# For each layer: its features, the number of its examples, and a function that draws one.
LAYERS = {
    "outliers": (64, 8, lambda: torch.randn(64, 64) * OUTLIERS),
    "rows": (64, 4, lambda: torch.randn(64, 64) * torch.randn(64, 1).mul(2).exp()),
    "sensitive": (16, 2, lambda: torch.randn(99, 16).repeat(1, 2) * 1000 + torch.randn(99, 32)),
    "identity": (16, 4, lambda: torch.rand(99, 16) * 2 - 1),
    "partly_idle": (64, 24, lambda: torch.cat([torch.rand(32, 56), torch.zeros(32, 8)], 1)),
    "idle": (64, 24, lambda: torch.zeros(32, 64)),
    "constant": (32, 8, nearly_constant),
}


@pytest.fixture
def layer(made_once):
    """Looks up a layer's module, program, type and function of examples. All share one build."""
    modules = {name: mlp(draw().shape[1], n)[0] for name, (n, _, draw) in LAYERS.items()}
    modules["outliers"].weight /= OUTLIERS
    modules["sensitive"].weight.copy_(torch.cat([torch.eye(16), -torch.eye(16)], 1))
    modules["identity"].weight.copy_(torch.eye(16))
    modules["identity"].bias.zero_()

    def fill(folder):
        named = {name: nn.Sequential(OrderedDict({name: x})) for name, x in modules.items()}
        entries = {name: tw.Entry(x, (LAYERS[name][2](),)) for name, x in named.items()}
        examples = [{name: (draw(),)} for name, (_, n, draw) in LAYERS.items() for _ in range(n)]
        tw.compile(entries, precision="int8", calibration=examples).save(folder / "all.vmfb")

    program = tw.load(made_once("calibrated-layers", fill) / "all.vmfb")
    torch.manual_seed(1)

    def look_up(name):
        (info,) = (x for x in program[name].manifest.layers if x.module == name)
        return modules[name], program[name], info.type, LAYERS[name][2]

    return look_up


@pytest.mark.slow
def test_outlying_channels_move_into_the_weights(layer):
    module, with_data, _, draw = layer("outliers")
    without = tw.compile(module, (x := draw(),), precision="int8")
    assert error_of(with_data(x), module(x)) < error_of(without(x), module(x)) / 3


@pytest.mark.slow
def test_rows_of_very_different_sizes_keep_their_own_scales(layer):
    assert layer("rows")[2] == "int8, a scale for each row at run time"


@pytest.mark.slow
def test_a_sensitive_layer_stays_in_floats(layer):
    """Each of its outputs is the small difference of two large inputs."""
    module, program, kind, draw = layer("sensitive")
    assert kind.startswith("floats: int8 is off by")
    assert error_of(program(x := draw()), module(x)) < 1e-3


@pytest.mark.slow
def test_a_value_beyond_the_examples_saturates(layer):
    x = torch.tensor([1e3, 1e30, torch.inf, -1e3, -1e30, -torch.inf, 0, 0]).repeat(99, 2)
    assert (layer("identity")[1](x) - x.sign()).abs().max() < 0.75


@pytest.mark.slow
@pytest.mark.parametrize("name", ["partly_idle", "idle"])
def test_a_channel_that_was_idle_has_the_range_of_the_others(layer, name):
    module, program, kind, draw = layer(name)
    assert kind.startswith("int8")
    for x in (draw(), torch.rand(32, 64)):
        assert error_of(program(x), module(x)) < 0.02


@pytest.mark.slow
def test_large_features_that_are_constant_or_nearly_so(layer):
    module, program, kind, draw = layer("constant")
    result, expected = program(x := draw()), module(x)
    assert kind.startswith("int8")
    assert error_of(result - expected.mean(0), expected - expected.mean(0)) < 0.03


@pytest.mark.slow
def test_a_patch_embedding_is_calibrated_in_little_memory():
    """It has many rows of few channels, and many taps."""
    layer, examples = nn.Conv2d(3, 128, 16, 16), [(torch.randn(1, 3, 448, 448),)]
    tracemalloc.start()
    try:
        after_quantize(layer, examples[0], examples, precision="int8")
        assert tracemalloc.get_traced_memory()[1] < 500 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_one_example_is_held_at_a_time():
    made = []

    def example():
        assert not any(each() is not None for each in made)
        made.append(weakref.ref(x := torch.randn(8, 32)))
        return (x,)

    examples = (example() for _ in range(5))
    after_quantize(mlp(32, 32), (torch.ones(8, 32),), examples, precision="int8")
    assert len(made) == 5


GOOD = (torch.ones(8, 32),)


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([], "the calibration set is empty"),
        (iter([]), "the calibration set is empty"),
        ([GOOD, GOOD, (torch.ones(8, 31),)], r"example 2: .*31"),
        ([GOOD, (GOOD[0] * torch.nan,)], "example 1: .* has a NaN"),
        ([GOOD * 2], "example 0: expected 1 argument, got 2"),
        (GOOD[0], "takes a list or another iterable of examples"),
        ("some text", "names no file or folder"),
        pytest.param(iter([GOOD, (GOOD[0] / 0,)]), "example 1: .*infinity", marks=pytest.mark.slow),
    ],
)
def test_bad_examples_are_refused(examples, message):
    with pytest.raises(tw.UsageError, match=message):
        tw.compile(mlp(32, 32), GOOD, precision="int8", calibration=examples)


def test_calibration_needs_something_to_quantize():
    with pytest.raises(tw.UsageError, match="add precision='int8'"):
        tw.compile(mlp(32, 32), GOOD, calibration=[GOOD])


@pytest.mark.slow
def test_calibrated_weights_keep_the_outputs_closer_in_as_many_bytes():
    layer, mixing = nn.Linear(256, 128).requires_grad_(False), torch.randn(32, 256)
    *examples, (x,) = [(torch.randn(200, 32) @ mixing + torch.randn(200, 256),) for _ in range(9)]
    plain, fitted = (
        tw.compile(layer, (x,), weights="int4", calibration=c) for c in (None, examples)
    )
    assert error_of(fitted(x), layer(x)) < 0.6 * error_of(plain(x), layer(x))
    assert fitted.manifest.weights == plain.manifest.weights


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"precision": "int8"}, *exhaustive({"weights": "int4"})], ids=str
)
def test_a_language_model_takes_texts(tmp_path, options):
    tiny.byte_level_tokenizer().save_pretrained(tmp_path)
    tiny.model("llama").save_pretrained(tmp_path)
    texts = ["the sky is blue " * 30, "because the air scatters the light of the sun"]
    program = tw.compile(f"hf:{tmp_path}", context=64, calibration=texts, **options)
    assert any(each.error for each in program.manifest.layers)
    tokens = torch.randint(3, tiny.VOCABULARY, (1, 9))
    logits = torch.from_numpy(program(tokens.numpy(), np.arange(9)))
    assert error_of(logits, tiny.eager(tmp_path)(tokens).logits[:, -1]) < 0.4
