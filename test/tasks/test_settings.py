"""Each setting in a checkpoint's files is followed, or refused by name."""

import io
import json
import shutil

import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
import transformers as hf

import checkpoints
import tilewright as tw
import tiny
from checkpoints import chirp, restate, texts
from tilewright.frontend.hugging_face.describing import describe
from tilewright_runtime.tasks.text.codec import Codec

pytestmark = pytest.mark.slow
SENTENCES = ["the sky is blue, isn't it? Größe: 12,5 fine.", "der himmel ist blau und weit"]


def unigram_tokenizer(**settings):
    backend = tokenizers.SentencePieceUnigramTokenizer()
    backend.train_from_iterator(SENTENCES, 60, False, tiny.SPECIAL, unk_token="<unk>")
    names = dict(zip(["unk_token", "bos_token", "eos_token"], tiny.SPECIAL, strict=True))
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, **names, **settings)


@pytest.mark.parametrize("make", [unigram_tokenizer, tiny.byte_level_tokenizer])
@pytest.mark.parametrize("setting", ["clean_up_tokenization_spaces", "split_special_tokens"])
def test_text_is_encoded_and_decoded_as_the_tokenizer_asks(tmp_path, make, setting):
    make().save_pretrained(tmp_path)
    restate(tmp_path / "tokenizer_config.json", **{setting: True})
    description = describe(str(tmp_path), tiny.model("llama"), 64)
    reference, text = hf.AutoTokenizer.from_pretrained(tmp_path), "it is</s> blue , is n't it ?"
    assert (tokens := Codec(description).encode(text)) == reference(text).input_ids
    assert Codec(description).decode(tokens) == reference.decode(tokens, skip_special_tokens=True)


def test_one_error_names_what_a_recognizer_cannot_follow_in_each_file(tmp_path):
    checkpoints.whisper(tmp_path)
    restate(tmp_path / "generation_config.json", condition_on_prev_tokens=True, language="de")
    restate(tmp_path / "generation_config.json", stop_strings=["."], typical_p=0.5)
    restate(tmp_path / "tokenizer_config.json", shouts=True)
    restate(tmp_path / "preprocessor_config.json", preemphasis=0.9)
    with pytest.raises(tw.CompileError) as refusal:
        tw.compile(f"hf:{tmp_path}")
    assert (
        ": stop_strings=['.'], typical_p=0.5, condition_on_prev_tokens=True in "
        "generation_config.json; shouts=True in tokenizer_config.json; "
        "preemphasis=0.9 in preprocessor_config.json. "
    ) in str(refusal.value)


@pytest.mark.filterwarnings("ignore::tilewright.PrecisionWarning")
def test_a_recognizer_is_calibrated_on_recordings_and_keeps_its_language(tmp_path):
    checkpoints.whisper(tmp_path)
    restate(tmp_path / "generation_config.json", condition_on_prev_tokens=False, language="de")
    program = tw.compile(f"hf:{tmp_path}", precision="int8", calibration=[chirp(1), chirp(3)])
    transcription = tw.transcribe(program, chirp(1))
    assert transcription.language == "de" and list(transcription.segments())
    measured = [each.module for each in program.manifest.layers if each.error]
    assert any(".encoder." in x for x in measured) and any(".decoder." in x for x in measured)


def m2m_100_tokenizer(folder):
    """Makes one like the real one: BPE pieces, whose ids are in a vocabulary beside them."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES * 9),
        model_writer=(proto := io.BytesIO()),
        model_type="bpe",
        vocab_size=80,
        minloglevel=2,
    )
    (folder / "pieces.model").write_bytes(proto.getvalue())
    trained = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    pieces = sorted(set(map(trained.id_to_piece, range(3, len(trained)))) - {"▁blau"})
    ids = {piece: at for at, piece in enumerate(["<s>", "<pad>", "</s>", "<unk>", *pieces])}
    (folder / "vocab.json").write_text(json.dumps(ids))
    return hf.M2M100Tokenizer(str(folder / "vocab.json"), str(folder / "pieces.model"))


@pytest.fixture(scope="module")
def translator(tmp_path_factory, made_once):
    def fill(folder):
        checkpoints.encoder_decoder(folder, "m2m_100")
        for each in folder.glob("token*"):
            each.unlink()
        m2m_100_tokenizer(tmp_path_factory.mktemp("pieces")).save_pretrained(folder)
        tw.compile(f"hf:{folder}").save(folder / "m2m.vmfb")

    folder = made_once("m2m", fill)
    return hf.AutoModelForSeq2SeqLM.from_pretrained(folder), folder, folder / "m2m.vmfb"


def assert_translates(program, model, tokenizer, source, target, **forced):
    tokenizer.src_lang, text = source, "der himmel ist blau, the fine sky \N{SNOWMAN}"
    prompt = tokenizer(text).input_ids
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=6, **forced)[0, 1:].tolist()
    languages = {"source_language": source, "target_language": target.upper()}
    generation = tw.generate(program, text, max_tokens=6, **languages)
    assert list(generation.token_ids()) == [each for each in expected if each != 2]
    assert generation.prompt_tokens == prompt


def test_m2m_100_translates_between_the_chosen_languages(translator, tilewright):
    model, folder, file = translator
    program, tokenizer = tw.load(file), hf.AutoTokenizer.from_pretrained(folder)
    french = tokenizer.get_lang_id("fr")
    assert_translates(program, model, tokenizer, "de", "fr", forced_bos_token_id=french)
    flags = "--source-language", "de", "--target-language", "fr", "--max-tokens", 9
    text = "".join(
        tw.generate(program, "a", source_language="de", target_language="fr", max_tokens=9)
    )
    assert tilewright("generate", file, "--prompt", "a", *flags).out == text + "\n"
    assert "__fr__" not in text
    with pytest.raises(tw.UsageError, match="knows no target language 'xx'; it has af, am"):
        tw.generate(program, "a", target_language="xx")


@pytest.mark.parametrize(
    ("kind", "source", "target", "keyword"),
    [
        (hf.NllbTokenizer, "deu_Latn", "fra_Latn", "forced_bos_token_id"),
        (hf.MBart50Tokenizer, "de_DE", "fr_XX", "forced_bos_token_id"),
        (hf.MBartTokenizer, "de_DE", "fr_XX", "decoder_start_token_id"),
    ],
)
def test_other_translators_mark_their_languages_in_their_own_way(
    translator, tmp_path, kind, source, target, keyword
):
    model, _, file = translator
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *"▁abdehilmrstu"]
    vocabulary = {"vocab": {piece: at for at, piece in enumerate(pieces)}, "merges": []}
    kind(**vocabulary if kind is hf.NllbTokenizer else {}).save_pretrained(tmp_path)
    program, tokenizer = tw.load(file), hf.AutoTokenizer.from_pretrained(tmp_path)
    own = json.loads(program.attachments["language.json"])
    program.attachments = describe(str(tmp_path), model, 40).to_attachments()
    start = tokenizer.convert_tokens_to_ids("ro_RO") if "start" in keyword else 0
    settings = json.loads(program.attachments["language.json"])
    settings |= {"start_tokens": [start], "paging": own["paging"], "convention_name": "batched"}
    program.attachments["language.json"] = json.dumps(settings).encode()
    forced = {keyword: tokenizer.convert_tokens_to_ids(target)}
    assert_translates(program, model, tokenizer, source, target, **forced)


@pytest.mark.parametrize(("classes", "kind"), [(2, "ForImageClassification"), (0, "Model")])
def test_a_checkpoint_of_timm_keeps_its_head(tmp_path, classes, kind):
    config = {"architecture": "resnet18", "pretrained_cfg": {}, "label_names": ["a", "b"]}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_classes": classes}))
    with pytest.raises(tw.CompileError, match=f"it is a TimmWrapper{kind},"):
        tw.compile(f"hf:{tmp_path}")


@pytest.mark.filterwarnings("ignore::tilewright.TruncationWarning")
def test_an_embedder_follows_its_files(tmp_path):
    checkpoints.saved(
        tmp_path, "bert", "mean", checkpoints.sentence_modules().Normalize(), truncate_dim=8
    )
    restate(tmp_path / "tokenizer_config.json", truncation_side="left", split_special_tokens=True)
    restate(tmp_path / "sentence_bert_config.json", processing_kwargs={"text": {"max_length": 20}})
    (tmp_path / "sentence_bert_config.json").rename(tmp_path / "sentence_roberta_config.json")
    given = [*texts(9), "a </s> b", "sky " * 50_000 + "the sun"]
    expected = checkpoints.sentence_model(str(tmp_path)).encode(given)
    assert expected.shape == (len(given), 8)
    np.testing.assert_allclose(tw.embed(tw.compile(f"hf:{tmp_path}"), given), expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore::tilewright.TruncationWarning")
def test_an_embedder_with_a_chat_template_takes_its_texts_as_messages(tmp_path):
    checkpoints.encoder(tmp_path, "bert")
    (tmp_path / "chat_template.jinja").write_text(tiny.TEMPLATE)
    first = checkpoints.sentence_modules().Transformer(str(tmp_path), max_seq_length=60)
    reference = checkpoints.sentence_model(
        modules=[first, checkpoints.sentence_modules().Pooling(32, "lasttoken")]
    )
    reference.save(str(tmp_path), create_model_card=False)
    assert "message" in first.modality_config
    program, given = tw.compile(f"hf:{tmp_path}"), [" the sky ", *texts(6), "sun " * 99]
    for prompt in (None, "find:"):
        expected = reference.encode(given, prompt=prompt)
        np.testing.assert_allclose(tw.embed(program, given, prompt=prompt), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("file", "settings", "named"),
    [
        ("tokenizer_config.json", {"shouts": True}, "shouts in tokenizer_config.json"),
        ("config_sentence_transformers.json", {"scale": 2}, "scale in config_sentence"),
        ("sentence_bert_config.json", {"layer": 3}, "layer in sentence_bert_config.json"),
        ("sentence_bert_config.json", {"config_args": {"is_causal": True}}, "is_causal in config_"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task fill"),
        (
            "sentence_bert_config.json",
            {"processing_kwargs": {"text": {"add_special_tokens": False}}},
            "add_special_tokens in processing_kwargs",
        ),
        ("1_Pooling/config.json", {"pooling_mode_median": True}, "pooling_mode_median in 1_Pool"),
        ("2_Dense/config.json", {"scale": 2}, "scale in 2_Dense/config.json"),
    ],
)
def test_an_embedder_is_refused_for_a_setting_that_we_lack(bert, tmp_path, file, settings, named):
    shutil.copytree(bert.file.parent, tmp_path, dirs_exist_ok=True)
    restate(tmp_path / file, **settings)
    with pytest.raises(tw.CompileError, match=named):
        tw.compile(f"hf:{tmp_path}")
