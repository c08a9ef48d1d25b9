"""`generate` on encoder-decoders, against the tokens that transformers generates."""

import io
import json
import lzma
import platform
from dataclasses import replace

import numpy as np
import pytest
import sentencepiece
import torch
import transformers as hf

import checkpoints
import tilewright as tw
import tiny
from support import ROOT, exhaustive
from tilewright.frontend.hugging_face.decoder_checks import observe_encoder_decoder
from tilewright.frontend.hugging_face.generation_config import read_settings
from tilewright.frontend.hugging_face.tokenizer import load_tokenizer
from tilewright_runtime.tasks.table import TEXT_TO_TEXT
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


FAMILIES = ["bart", "marian", "mbart", "pegasus", "umt5", "m2m_100"]


@pytest.fixture(scope="module")
def compiled(made_once):
    def compile_family(family):
        def fill(folder):
            checkpoints.encoder_decoder(folder, family)
            tw.compile(f"hf:{folder}", context=40, streams=3).save(folder / "model.vmfb")

        folder = made_once(family, fill)
        return tw.load(folder / "model.vmfb"), hf.AutoModelForSeq2SeqLM.from_pretrained(folder)

    return compile_family


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_keeps_its_logits_inside_the_decoder(tmp_path, family):
    """The observation compares two beams with the model's own cache, and raises if they differ."""
    model, source = checkpoints.encoder_decoder(tmp_path, family), torch.tensor([PROMPTS[1]])
    assert observe_encoder_decoder(family, model, source).logits.shape == (1, 3, tiny.VOCABULARY)


@pytest.mark.parametrize("family", ["t5", *exhaustive(*FAMILIES)])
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
        expected = [model.generate(torch.tensor([each]))[0, 1:].tolist() for each in PROMPTS]
        expected = [each[:-1] if each[-1] in ends else each for each in expected]
        assert [list(tw.generate(program, x).token_ids()) for x in PROMPTS] == expected, stated
        assert [x.tokens for x in tw.generate_many(program, PROMPTS * 2)] == expected * 2, stated


@pytest.mark.parametrize("beams", [1, 4])
def test_prompts_share_their_steps(compiled, beams):
    program, _ = compiled("t5")
    with tw.trace() as trace:
        tw.generate_many(program, PROMPTS * 2, beams=beams, min_tokens=5, max_tokens=5)
    calls = [each.name.rpartition(".")[2] for each in trace.events if each.command.name == "END"]
    assert (calls.count("encode"), calls.count("decode")) == (6, 10)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored file has code for x86-64")
def test_a_stored_file_whose_beams_have_a_mask_still_generates(tmp_path):
    """Format 9 wrote the file from `checkpoints.encoder_decoder(folder, "bart")`."""
    packed = (ROOT / "test/fixtures/format9-bart.vmfb.xz").read_bytes()
    (file := tmp_path / "bart.vmfb").write_bytes(lzma.decompress(packed))
    program, model = tw.load(file), checkpoints.encoder_decoder(tmp_path, "bart")
    assert program.manifest.task == "text-to-text"
    for beams in (1, 4):
        limits = {"num_beams": beams, "min_new_tokens": 9, "max_new_tokens": 9}
        expected = [model.generate(torch.tensor([x]), **limits)[0, 1:-1].tolist() for x in PROMPTS]
        answers = tw.generate_many(program, PROMPTS, beams=beams, min_tokens=9, max_tokens=9)
        assert [each.tokens for each in answers] == expected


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


def test_a_call_a_reset_or_other_generations_change_no_answer(compiled):
    program, _ = compiled("t5")

    def start():
        return tw.generate(program["decode"], [5, 6], min_tokens=9, max_tokens=9).token_ids()

    expected = list(start())
    for disturb in (
        program.reset,
        lambda: program["encode"](np.array([[7, 8]]), np.array([0])),
        lambda: tw.generate_many(program, PROMPTS * 2, max_tokens=4),
    ):
        tokens = start()
        first, _ = next(tokens), disturb()
        assert [first, *tokens] == expected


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


def test_a_calibration_example_runs_the_encoder_and_the_decoder(compiled):
    with tw.trace() as trace:
        TEXT_TO_TEXT.module.run_example(compiled("t5")[0], "the sky")
    calls = {each.name.rpartition(".")[2] for each in trace.events if each.command.name == "END"}
    assert calls == {"encode", "decode"}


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
