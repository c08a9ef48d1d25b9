"""Streams and the task helpers on the GPU that `--gpu` names, against transformers."""

import numpy as np
import pytest
import torch
import transformers as hf

import checkpoints
import tilewright as tw
import tiny
from support import exhaustive, generators

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::tilewright.PrecisionWarning")]


@pytest.mark.parametrize(
    ("family", "options", "tolerance"),
    [
        ("llama", {"cache": "f16"}, 0.002),
        *exhaustive(
            ("llama", {"cache": "int8", "place": {"lm_head": "host"}}, 0.02), ("mistral", {}, 1e-4)
        ),
    ],
)
def test_streams_read_their_pages_in_place(gpu, tmp_path, family, options, tolerance):
    model = tiny.model(family, **{"sliding_window": 20} if family == "mistral" else {})
    model.save_pretrained(tmp_path)
    program = tw.compile(f"hf:{tmp_path}", target=gpu, context=304, streams=2, **options)
    assert not [x for x in program.manifest.dispatches if "elementwise_2xDxD" in x.name]
    assert not program.manifest.copied_state
    assert tiny.logit_error(program, model) < tolerance
    prompts, lengths = tiny.prompts(5, 40, 1), {"max_new_tokens": 4, "min_new_tokens": 4}
    answers = tw.generate_many(program, prompts, max_tokens=4, min_tokens=4, temperature=0)
    expected = [model.generate(torch.tensor([x]), **lengths)[0, -4:].tolist() for x in prompts]
    assert [each.tokens for each in answers] == expected


@pytest.mark.parametrize(("precision", "tolerance"), [("exact", 1e-5), *exhaustive(("int8", 0.03))])
def test_embed(gpu, tmp_path, precision, tolerance):
    checkpoints.encoder(tmp_path, "bert", hidden_size=64, intermediate_size=256)
    (reference := checkpoints.sentence_model(str(tmp_path))).save(
        str(tmp_path), create_model_card=False
    )
    program = tw.compile(f"hf:{tmp_path}", target=gpu, precision=precision)
    assert set(generators(program)) == {"tilewright"}
    assert any(x.name.endswith("i8i8") for x in program.manifest.dispatches) == (tolerance > 1e-5)
    texts = ["the sky", "is blue because " * 9, ""]
    expected = reference.encode(texts)
    assert np.linalg.norm(tw.embed(program, texts) - expected) < tolerance * np.linalg.norm(
        expected
    )


def assert_translates(gpu, folder, place, family):
    model, prompt = checkpoints.encoder_decoder(folder, family), list(range(40, 70))
    program = tw.compile(f"hf:{folder}", target=gpu, context=40, place=place)
    for beams in (1, 3):
        lengths = {"max_new_tokens": 6, "min_new_tokens": 6}
        expected = model.generate(torch.tensor([prompt]), num_beams=beams, **lengths)
        answers = tw.generate_many(program, [prompt] * 2, beams=beams, max_tokens=6, min_tokens=6)
        assert [x.tokens for x in answers] == [[x for x in expected[0, 1:].tolist() if x != 2]] * 2


def assert_transcribes(gpu, folder, place):
    model, samples = checkpoints.whisper(folder), checkpoints.chirp(1.25)
    extractor = hf.AutoFeatureExtractor.from_pretrained(folder)
    features = extractor(samples, sampling_rate=16000, return_tensors="pt").input_features
    expected = [x for x in model.generate(features)[0].tolist() if x < checkpoints.END]
    found = tw.transcribe(tw.compile(f"hf:{folder}", target=gpu, place=place), samples).segments()
    assert expected and [token for each in found for token in each.tokens] == expected


@pytest.mark.parametrize(
    ("family", "place"),
    [
        ("bart", {"*encoder": "host"}),
        *exhaustive(
            ("t5", None),
            ("bart", {"*encoder_attn": "host"}),
            ("whisper", None),
            ("whisper", {"*decoder": "host"}),
        ),
    ],
)
def test_an_encoder_decoder(gpu, tmp_path, family, place):
    """Split so, both devices read the embeddings, or the checks of indices pass between them."""
    if family == "whisper":
        assert_transcribes(gpu, tmp_path, place)
    else:
        assert_translates(gpu, tmp_path, place, family)
