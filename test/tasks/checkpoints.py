"""Tiny random checkpoints for the tasks, in folders as `save_pretrained` writes them."""

import json
import re

import numpy as np
import torch
import transformers as hf

import tiny

_BART = {
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
    "d_model": 32,
}
_T5 = {
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 48,
    "num_heads": 2,
    "num_layers": 2,
    "num_decoder_layers": 2,
}
_ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 160,
}
_TOKENS = {"vocab_size": tiny.VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Whisper's special tokens follow its text tokens, in this order, and its timestamps follow them.
END, START, ENGLISH, GERMAN, TRANSLATE, TRANSCRIBE, NO_TIMESTAMPS = range(300, 307)
WINDOW_SECONDS, RATE = 2, 16000
# The most tokens of an embedding model's text.
LIMIT = 150


def _made(kind, family, **settings):
    torch.manual_seed(0)
    model = kind.from_config(hf.AutoConfig.for_model(family, **settings)).eval()
    # The usual first weights are so small that attention would hardly matter.
    for name, parameter in model.requires_grad_(False).named_parameters():
        parameter.normal_(*((0, 0.3) if parameter.dim() > 1 or "bias" in name else (1, 0.2)))
    return model


def encoder_decoder(folder, family):
    sizes = _T5 if "t5" in family else _BART | {"max_position_embeddings": 40}
    model = _made(hf.AutoModelForSeq2SeqLM, family, **sizes, **_TOKENS, decoder_start_token_id=0)
    model.save_pretrained(folder)
    tiny.byte_level_tokenizer(None).save_pretrained(folder)
    # Marian does not save its table of positions.
    return hf.AutoModelForSeq2SeqLM.from_pretrained(folder)


def encoder(folder, family, **settings):
    _made(hf.AutoModel, family, **_ENCODER | _TOKENS | settings).save_pretrained(folder)
    tokenizer = tiny.byte_level_tokenizer(None)
    tokenizer.pad_token = "<unk>"
    tokenizer.save_pretrained(folder)


def whisper(folder):
    rows = WINDOW_SECONDS * 50
    model = _made(
        hf.AutoModelForSpeechSeq2Seq,
        "whisper",
        **_BART,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), END),
        vocab_size=NO_TIMESTAMPS + 2 + rows,
        decoder_start_token_id=START,
        max_source_positions=rows,
        max_target_positions=24,
    )
    # The tokens then depend on the position and on the sound, and not mostly on the last token.
    model.model.decoder.embed_positions.weight *= 20
    model.generation_config = hf.GenerationConfig(
        decoder_start_token_id=START,
        eos_token_id=END,
        pad_token_id=END,
        max_length=24,
        suppress_tokens=[0, 1, 2, *range(START, NO_TIMESTAMPS)],
        begin_suppress_tokens=[END],
        is_multilingual=True,
        lang_to_id={"<|en|>": ENGLISH, "<|de|>": GERMAN},
        task_to_id={"transcribe": TRANSCRIBE, "translate": TRANSLATE},
        no_timestamps_token_id=NO_TIMESTAMPS,
        max_initial_timestamp_index=10,
    )
    model.save_pretrained(folder)
    tiny.byte_level_tokenizer(None).save_pretrained(folder)
    hf.WhisperFeatureExtractor(chunk_length=WINDOW_SECONDS).save_pretrained(folder)
    return model


def texts(count):
    random = np.random.default_rng(0)
    words = re.findall(r"\w+", "The sky is blue because the air scatters the light of the sun")
    return [" ".join(random.choice(words, random.integers(1, 40))) for _ in range(count)]


def sentence_model(*args, **options):
    """Makes a `SentenceTransformer`. Only this imports its library, which takes seconds."""
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(*args, **options)


def sentence_modules():
    from sentence_transformers.sentence_transformer import modules

    return modules


def saved(folder, family, pooling="mean", *layers, settings=None, **options):
    """Saves an embedding model with sentence-transformers, and returns it as the reference."""
    modules = sentence_modules()
    encoder(folder, family, **settings or {})
    first = modules.Transformer(str(folder), max_seq_length=LIMIT)
    pool = modules.Pooling(32, pooling, include_prompt="prompts" not in options)
    reference = sentence_model(modules=[first, pool, *layers], **options)
    reference.save(str(folder), create_model_card=False)
    return reference


def restate(file, **settings):
    """Changes or adds settings in one of a checkpoint's files."""
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def chirp(seconds, rate=RATE):
    time = np.arange(int(seconds * rate)) / rate
    return (np.sin(900 * time + 70 * np.sin(9 * time)) * (0.3 + 0.2 * np.sin(time))).astype("f4")
