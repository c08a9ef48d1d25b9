"""`generate` on encoder-decoders, against the tokens that transformers generates."""

import io
import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import sentencepiece
import torch
import transformers as hf

import checkpoints
import tilewright as tw
from tilewright.frontend.hugging_face.generation_config import read_settings
from tilewright.frontend.hugging_face.tokenizer import load_tokenizer
from tilewright_runtime.tasks.text.model import model_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::tilewright.TruncationWarning")]
PROMPTS = [[5], [9, 200, 31, 17, 250, 8, 2], list(range(40, 70))]
SETTINGS = [
    {},
    {"num_beams": 2},
    {"num_beams": 5, "length_penalty": 0.2, "eos_token_id": list(range(2, 40))},
    {"num_beams": 3, "early_stopping": True, "eos_token_id": list(range(2, 90)), "min_length": 5},
    {"num_beams": 3, "early_stopping": "never", "eos_token_id": list(range(2, 60))},
    {"num_beams": 4, "no_repeat_ngram_size": 2, "forced_bos_token_id": 7, "forced_eos_token_id": 2},
    {"num_beams": 4, "bad_words_ids": [[x] for x in range(3, 200)], "renormalize_logits": True},
    {"repetition_penalty": 1.4, "forced_bos_token_id": 7, "begin_suppress_tokens": [*range(300)]},
]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    @cache
    def compile_family(family):
        model = checkpoints.encoder_decoder(folder := tmp_path_factory.mktemp(family), family)
        return tw.compile(f"hf:{folder}", context=40), model

    return compile_family


@pytest.mark.exhaustive(but=r"^t5\]")
@pytest.mark.parametrize("family", ["t5", "bart", "marian", "mbart", "pegasus", "umt5", "m2m_100"])
def test_greedy_and_beams_give_the_tokens_of_transformers(compiled, family, monkeypatch):
    program, model = compiled(family)
    description = model_of(program).description
    for stated in SETTINGS:
        usual = {
            "max_length": 16,
            "decoder_start_token_id": 0,
            "eos_token_id": 2,
            "pad_token_id": 0,
        }
        model.generation_config = config = hf.GenerationConfig(**usual | stated)
        defaults, unfollowed = read_settings(config, has_tokenizer=True, has_encoder=True)
        ends = np.atleast_1d(config.eos_token_id).tolist()
        changed = replace(description, defaults=defaults, end_tokens=ends)
        monkeypatch.setattr(model_of(program), "description", changed)
        assert not unfollowed
        for prompt in PROMPTS:
            expected = model.generate(torch.tensor([prompt]))[0, 1:].tolist()
            expected = expected[:-1] if expected[-1] in ends else expected
            assert list(tw.generate(program, prompt).token_ids()) == expected, stated


def test_it_takes_text_and_ends_where_the_context_does(compiled, tilewright):
    program, _ = compiled("t5")
    generation = tw.generate(program, "the sky", beams=3, min_tokens=100)
    text = "".join(generation)
    assert (len(generation.tokens), generation.stop_reason) == (40, "context")
    program.save("t5.vmfb")
    flags = "--prompt", "the sky", "--beams", 3, "--min-tokens", 100
    assert tilewright("generate", "t5.vmfb", *flags).out.split() == text.split()
    profile = tilewright("profile", "t5.vmfb", "--prompt", "the sky", "--seconds", 0.01).out
    assert all(
        x in profile for x in ("kernels of decode", "choosing tokens", "outside the kernels")
    )


def test_a_step_copies_none_of_the_cache(compiled):
    program, _ = compiled("t5")
    with tw.trace() as trace:
        list(tw.generate(program, [5, 6], beams=4, max_tokens=5).token_ids())
    assert max((x.bytes for x in trace.events if x.command == "COPY"), default=0) <= 8
    assert len(program["decode"].manifest.state_in_place) == 4


def test_a_call_or_a_reset_during_a_generation_is_an_error(compiled):
    program, _ = compiled("t5")
    for disturb in (program.reset, lambda: program["encode"](np.array([[7, 8]]))):
        tokens = tw.generate(program["decode"], [5, 6], min_tokens=5).token_ids()
        next(tokens), disturb()
        with pytest.raises(tw.UsageError, match="a call or a reset has changed it"):
            next(tokens)


def test_what_it_cannot_do_is_refused(compiled):
    program, _ = compiled("t5")
    with pytest.raises(tw.UsageError, match="41 tokens, and the program's context holds 40"):
        tw.generate(program, [5] * 41)
    with pytest.raises(tw.UsageError, match="beams takes no temperature"):
        tw.generate(program, [5], beams=2, temperature=0.5)
    with pytest.raises(tw.UsageError, match="beams must be from 1 to 64"):
        tw.generate(program, [5], beams=65)
    with pytest.raises(tw.UsageError, match="not an embedding model: it is a language model"):
        tw.embed(program, ["a"])
    with pytest.raises(tw.RunError, match="have filled the cache's 160 slots"):
        list(tw.generate(program, [5], beams=64, min_tokens=40))


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::tilewright.PrecisionWarning")
def test_calibration_runs_the_task(tmp_path):
    checkpoints.encoder_decoder(tmp_path, "bart")
    program = tw.compile(f"hf:{tmp_path}", precision="int8", calibration=["the sky", "the sun"])
    assert any(x.error and ".decoder." in x.module for x in program.manifest.layers)
    assert list(tw.generate(program, "the air", min_tokens=3, max_tokens=3).token_ids())


def test_marians_two_vocabularies_become_one_tokenizer(tmp_path):
    texts = {
        "source": "the sky is blue, isn't it? Größe: 12,5 fine.",
        "target": "der himmel ist blau",
    }
    pieces = ["</s>", "<unk>", ">>de<<"]
    for side, text in texts.items():
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text] * 9),
            model_writer=(proto := io.BytesIO()),
            vocab_size=40,
            hard_vocab_limit=False,
            minloglevel=2,
        )
        (tmp_path / f"{side}.spm").write_bytes(proto.getvalue())
        trained = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
        pieces += map(trained.id_to_piece, range(3, len(trained)))
    ids = {piece: at for at, piece in enumerate(dict.fromkeys([*pieces, "<pad>"]))}
    (tmp_path / "vocab.json").write_text(json.dumps(ids))
    files = [str(tmp_path / each) for each in ("source.spm", "target.spm", "vocab.json")]
    hf.MarianTokenizer(*files).save_pretrained(tmp_path)
    original, converted = load_tokenizer(str(tmp_path))
    for text in ("the blue sky is fine", ">>de<< it is  blue"):
        assert converted.encode(text).ids == original(text).input_ids
    assert converted.decode(original(text_target="der himmel").input_ids) == "der himmel"
