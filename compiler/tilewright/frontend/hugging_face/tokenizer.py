"""Loads a checkpoint's tokenizer in the form that the runtime runs: that of `tokenizers`."""

import re
from pathlib import Path
from typing import Any

import tokenizers
import transformers as hf

from tilewright.frontend.export import summary

_FILES = ("token*", "vocab*", "*.model", "tekken.json")
_PROBES = ("The sky is blue,  isn't it?", " Größe: 12,5 \N{LATIN SMALL LIGATURE FI}ne.\n")
_LANGUAGE = re.compile(">>.+<<")


class NoTokenizer(Exception):
    """It says why."""


def load_tokenizer(name: str) -> tuple[Any, Any]:
    """As transformers has it, and as a `tokenizers.Tokenizer`."""
    if Path(name).is_dir() and not any(any(Path(name).glob(each)) for each in _FILES):
        raise NoTokenizer("the checkpoint had none")
    try:
        loaded = hf.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        reason = summary(error).splitlines()[0]
        raise NoTokenizer(f"transformers could not load one ({reason})") from error
    # Without its files, a tokenizer is made of its class's special tokens alone.
    if set(loaded.get_vocab()) <= set(loaded.get_added_vocab()):
        raise NoTokenizer("the checkpoint had none")
    backend = getattr(loaded, "backend_tokenizer", None) or _from_sentence_pieces(loaded)
    if backend is None:
        raise NoTokenizer(f"the tokenizers library cannot run a {type(loaded).__name__}")
    return loaded, backend


def _from_sentence_pieces(loaded: Any) -> Any:
    """For a unigram model whose pieces get their ids from a vocabulary beside it, as Marian's do.

    None unless the result encodes and decodes as the original does.
    """
    processor = next(
        (x for x in vars(loaded).values() if hasattr(x, "serialized_model_proto")), None
    )
    ids = loaded.get_vocab()
    if processor is None or sorted(ids.values()) != list(range(len(ids))):
        return None
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    proto = ModelProto.FromString(processor.serialized_model_proto())
    scores = {each.piece: each.score for each in proto.pieces}
    # The pieces of the other language are only decoded, so they lose to any other way.
    never = 100 * min(scores.values()) - 1
    pieces = [(piece, scores.get(piece, never)) for piece in sorted(ids, key=ids.__getitem__)]
    made = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, loaded.unk_token_id))
    normalizers, table = tokenizers.normalizers, proto.normalizer_spec.precompiled_charsmap
    spaces = normalizers.Replace(tokenizers.Regex(" {2,}"), " ")
    steps = [*([normalizers.Precompiled(table)] if table else []), normalizers.Strip(), spaces]
    made.normalizer = normalizers.Sequence(steps)
    made.pre_tokenizer, made.decoder = (
        tokenizers.pre_tokenizers.Metaspace(),
        tokenizers.decoders.Metaspace(),
    )
    made.add_special_tokens([*loaded.all_special_tokens, *filter(_LANGUAGE.fullmatch, ids)])
    end = loaded.eos_token, loaded.eos_token_id
    made.post_processor = tokenizers.processors.TemplateProcessing(f"$A {end[0]}", None, [end])
    for text in _PROBES:
        tokens = loaded(text).input_ids
        decoded = loaded.decode(tokens, skip_special_tokens=True)
        if made.encode(text).ids != tokens or made.decode(tokens).split() != decoded.split():
            return None
    return made
