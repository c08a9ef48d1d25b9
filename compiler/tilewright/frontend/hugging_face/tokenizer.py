"""Loads a checkpoint's tokenizer in the form that the runtime runs: that of `tokenizers`."""

import inspect
import re
from pathlib import Path
from typing import Any

import tokenizers
import transformers as hf
from transformers.tokenization_utils_base import generate_merges

from tilewright.frontend.export import summary
from tilewright.frontend.hugging_face import known_keys
from tilewright.frontend.hugging_face.checkpoints import read_json

_FILES = ("token*", "vocab*", "*.model", "tekken.json")
_PROBES = ("The sky is blue,  isn't it?", " Größe: 12,5 \N{LATIN SMALL LIGATURE FI}ne.\n")
_LANGUAGE = re.compile(">>.+<<")


class NoTokenizer(Exception):
    """The checkpoint has no tokenizer that the runtime can run. The message says why."""


def load_tokenizer(name: str) -> tuple[Any, Any]:
    """Returns the tokenizer as transformers has it, and as a `tokenizers.Tokenizer`."""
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


def unknown_settings(name: str, loaded: Any) -> dict[str, Any]:
    """Returns the keys of tokenizer_config.json that neither we nor the tokenizer's class know."""
    stated = read_json(name, "tokenizer_config.json") or {}
    own = inspect.signature(type(loaded).__init__).parameters
    tokens = [key for key in stated if key.endswith(("_token", "_token_id"))]
    return known_keys.unknown(stated, {*known_keys.TOKENIZER, *own, *tokens})


def cleans_spaces(loaded: Any) -> bool:
    """Whether decoding cleans up spaces. transformers leaves those of a BPE tokenizer alone."""
    model = getattr(getattr(loaded, "backend_tokenizer", None), "model", None)
    is_forced = loaded.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output
    is_spared = isinstance(model, tokenizers.models.BPE) and not is_forced
    return bool(loaded.clean_up_tokenization_spaces) and not is_spared


def language_tokens(loaded: Any) -> dict[str, int]:
    """Returns the token of each language's code, for a tokenizer that marks a text's language."""
    if not hasattr(loaded, "set_src_lang_special_tokens"):
        return {}
    extra = {str(x): loaded.convert_tokens_to_ids(str(x)) for x in loaded.extra_special_tokens}
    return dict(getattr(loaded, "lang_code_to_id", extra))


def token_aliases(loaded: Any, backend: Any) -> dict[int, int]:
    """Maps to the unknown token each sentence piece that the model's vocabulary lacks."""
    if hasattr(loaded, "backend_tokenizer"):
        return {}
    lacking = range(len(_vocabulary(loaded)), backend.get_vocab_size())
    return dict.fromkeys(lacking, loaded.unk_token_id)


def _vocabulary(loaded: Any) -> dict[str, int]:
    return loaded.get_vocab() | getattr(loaded, "lang_token_to_id", {})


def _from_sentence_pieces(loaded: Any) -> Any:
    """Converts a model whose pieces get their ids from a vocabulary beside it, as in Marian.

    Returns None unless the result encodes and decodes as the original does.
    """
    processor = next(
        (x for x in vars(loaded).values() if hasattr(x, "serialized_model_proto")), None
    )
    ids, languages = _vocabulary(loaded), list(language_tokens(loaded).values())
    if processor is None or sorted(ids.values()) != list(range(len(ids))):
        return None
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    proto = ModelProto.FromString(processor.serialized_model_proto())
    made = tokenizers.Tokenizer(_piece_model(proto, ids, loaded.unk_token))
    normalizers, table = tokenizers.normalizers, proto.normalizer_spec.precompiled_charsmap
    spaces = normalizers.Replace(tokenizers.Regex(" {2,}"), " ")
    steps = [*([normalizers.Precompiled(table)] if table else []), normalizers.Strip(), spaces]
    made.normalizer = normalizers.Sequence(steps)
    made.pre_tokenizer, made.decoder = (
        tokenizers.pre_tokenizers.Metaspace(),
        tokenizers.decoders.Metaspace(),
    )
    marks = [*map(made.id_to_token, languages), *filter(_LANGUAGE.fullmatch, ids)]
    made.add_special_tokens([*loaded.all_special_tokens, *marks])
    framed = loaded.build_inputs_with_special_tokens([None])
    made.post_processor = tokenizers.processors.TemplateProcessing(
        ["$A" if each is None else made.id_to_token(each) for each in framed],
        special_tokens=[(made.id_to_token(each), each) for each in framed if each is not None],
    )
    aliases = token_aliases(loaded, made)
    for text in _PROBES:
        tokens = loaded(text).input_ids
        words = [each for each in tokens if each not in languages]
        decoded = loaded.decode(words, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        encoded = [aliases.get(each, each) for each in made.encode(text).ids]
        if encoded != tokens or made.decode(tokens).split() != decoded.split():
            return None
    return made


def _piece_model(proto: Any, ids: dict[str, int], unknown: str) -> Any:
    """Builds the unigram or BPE model. Pieces that the vocabulary lacks get the ids after it."""
    scores = {each.piece: each.score for each in proto.pieces if each.type == each.NORMAL}
    ordered = [*sorted(ids, key=ids.__getitem__), *(each for each in scores if each not in ids)]
    if proto.trainer_spec.model_type == proto.trainer_spec.BPE:
        merges = generate_merges({piece: at for at, piece in enumerate(scores)}, scores)
        vocabulary = {piece: at for at, piece in enumerate(ordered)}
        return tokenizers.models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True)
    # The pieces of the other language are only decoded, so they lose to any other way.
    never = 100 * min(scores.values()) - 1
    return tokenizers.models.Unigram([(x, scores.get(x, never)) for x in ordered], ids[unknown])
