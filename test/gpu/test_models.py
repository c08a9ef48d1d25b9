"""Whole models on the GPU that `--gpu` names, against eager PyTorch."""

import mmt
import pytest
import torch
import transformers as hf

import tilewright as tw
import tiny
from emulation import emulated
from gpu_models import convolutional, encoder_layer
from quantized_models import Residual, error_of, mlp
from support import DYNAMIC, assert_like_module, exhaustive, generators, manifest
from tilewright.targets.table import AVX2_VNNI


@pytest.mark.slow
def test_the_headline_job_at_its_full_weight_size(gpu):
    weights, shapes = torch.randn(8640, 3200).half(), ({0: DYNAMIC, 1: DYNAMIC}, None)
    program = tw.compile(mmt.mmt, (torch.empty(4, 128, 3200), weights), None, shapes, gpu)
    moved = program.to_device(weights)
    for batch, rows in [(1, 1), (2, 9)]:
        x = torch.randn(batch, rows, 3200)
        assert_like_module(lambda x: program(x, moved), lambda x: mmt.mmt(x, weights), x)


@pytest.mark.slow
@pytest.mark.parametrize("name", [None, *exhaustive("sentence-transformers/all-MiniLM-L6-v2")])
def test_minilm(gpu, name):
    model = hf.AutoModel.from_pretrained(name).eval() if name else encoder_layer()
    args = torch.randint(1, 100, (2, 8)), (torch.arange(8) < torch.tensor([[8], [4]])).long()
    program = tw.compile(model, args, target=gpu)
    assert set(generators(program)) == {"tilewright"}
    with torch.no_grad():
        torch.testing.assert_close(program(*args)[0], model(*args)[0], rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_convolutional_network(gpu):
    model, image = convolutional(), torch.randn(2, 3, 21, 18)
    program = tw.compile(model, (image,), target=gpu)
    assert set(generators(program)) == {"tilewright"}
    assert_like_module(program, model, image)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tilewright.PrecisionWarning")
@pytest.mark.parametrize("place", [None, pytest.param({"0": "host"}, marks=pytest.mark.exhaustive)])
def test_int8_with_any_number_of_rows_gives_the_cpus_results(gpu, place):
    model, options = mlp(70, 144, 33), {"dynamic_shapes": ({0: DYNAMIC},), "precision": "int8"}
    program = tw.compile(model, (torch.ones(3, 70),), target=gpu, place=place, **options)
    assert sum(each.name.endswith("i8i8") for each in manifest(program).dispatches) == 2
    with emulated(None if place else AVX2_VNNI):  # a CPU that can saturate gets other integers
        on_cpu = tw.compile(model, (torch.ones(3, 70),), **options)
    for rows in (1, 3, 17, 300):
        x = torch.randn(rows, 70)
        assert error_of(program(x), on_cpu(x)) < 1e-3 < error_of(program(x), model(x)) < 0.03


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tilewright.PrecisionWarning")
@pytest.mark.parametrize("examples", [pytest.param(0, marks=pytest.mark.exhaustive), 8])
def test_int8_convolutions(gpu, examples):
    model, (image, *images) = Residual(), torch.randn(1 + examples, 1, 3, 96, 96)
    program = tw.compile(model, (image,), target=gpu, precision="int8", calibration=images or None)
    assert sum(each.name.endswith("i8i8") for each in manifest(program).dispatches) == 4
    assert error_of(program(image), model(image)) < 0.03


@pytest.mark.slow
def test_a_llama_decodes_with_its_cache_on_the_device(gpu, tmp_path):
    tiny.model("llama", tie_word_embeddings=True).bfloat16().save_pretrained(tmp_path)
    place = {"model.embed_tokens": "host"}
    program = tw.compile(f"hf:{tmp_path}", target=gpu, place=place, context=32)
    assert program.signature.in_place == (0, 1)
    assert not {2, 3} & set(manifest(program).cpu_operands)
    for _ in range(2):
        tiny.assert_steps_like_eager(program, tiny.eager(tmp_path))
        program.reset()
