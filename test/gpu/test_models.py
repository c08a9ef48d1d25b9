"""Whole models on the GPU that `--gpu` names, against eager PyTorch."""

import mmt
import pytest
import torch
import transformers as hf

import tilewright as tw
import tiny
from gpu_models import convolutional
from support import DYNAMIC, assert_like_module, generators, manifest


@pytest.mark.slow
def test_the_headline_job_at_its_full_weight_size(gpu):
    weights, shapes = torch.randn(8640, 3200).half(), ({0: DYNAMIC, 1: DYNAMIC}, None)
    program = tw.compile(mmt.mmt, (torch.empty(4, 128, 3200), weights), None, shapes, gpu)
    moved = program.to_device(weights)
    for batch, rows in [(1, 1), (2, 9)]:
        x = torch.randn(batch, rows, 3200)
        assert_like_module(lambda x: program(x, moved), lambda x: mmt.mmt(x, weights), x)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_minilm(gpu):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = (
        hf.AutoModel.from_pretrained(name).eval(),
        hf.AutoTokenizer.from_pretrained(name),
    )
    encoded = tokenizer(["The sky is blue today.", "Rain."], padding=True, return_tensors="pt")
    args = encoded.input_ids, encoded.attention_mask
    program = tw.compile(model, args, target=gpu)
    assert set(generators(program)) == {"tilewright"}
    with torch.no_grad():
        torch.testing.assert_close(program(*args)[0], model(*args)[0], rtol=0, atol=1e-4)


def test_a_convolutional_network(gpu):
    model, image = convolutional(), torch.randn(2, 3, 21, 18)
    program = tw.compile(model, (image,), target=gpu)
    assert set(generators(program)) == {"tilewright"}
    assert_like_module(program, model, image)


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
