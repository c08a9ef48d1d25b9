"""Reads how a sentence-transformers checkpoint turns a text into tokens, and refuses the rest."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tokenizers

from tilewright.frontend.hugging_face import known_keys
from tilewright.frontend.hugging_face.checkpoints import read_json
from tilewright.frontend.hugging_face.known_keys import require_known
from tilewright.frontend.hugging_face.tokenizer import NoTokenizer, load_tokenizer, unknown_settings
from tilewright_runtime import CompileError
from tilewright_runtime.tasks.embed import Chat

_MODEL_FILE = "config_sentence_transformers.json"
# The first that exists counts. Early versions named the file after the architecture.
_TRANSFORMER_FILES = [
    f"sentence_{each}_config.json"
    for each in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_HIDDEN_STATES = {"method": "forward", "method_output_name": "last_hidden_state"}
# What a checkpoint may pass on to the loading of its model, its configuration and its tokenizer.
_LOADING = ("trust_remote_code", "dtype", "torch_dtype", "attn_implementation")
_TOKENIZER_OVERRIDES = ("model_max_length", "truncation_side", "padding_side", "trust_remote_code")


@dataclass(frozen=True)
class SentenceSettings:
    tokenizer: Any
    """The tokenizer, as a `tokenizers.Tokenizer`."""
    limit: int
    keeps_end: bool
    splits_special_tokens: bool
    prompt: str
    chat: Chat | None
    dimensions: int | None
    """The number of a vector's first elements that are kept, if not all."""


@contextmanager
def refusing(name: str) -> Iterator[None]:
    """Turns a fault in the checkpoint's sentence-transformers files into a `CompileError`."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise CompileError(
            f"embed cannot follow the sentence-transformers files of {name}: {error}. Change that "
            "in a copy of the folder, or give --input, or args, to compile the model's forward pass"
        ) from error


def read_sentence_settings(name: str) -> SentenceSettings:
    try:
        loaded, backend = load_tokenizer(name)
    except NoTokenizer as reason:
        raise CompileError(f"embed needs a tokenizer, and {name} has none: {reason}") from None
    with refusing(name):
        require_known(unknown_settings(name, loaded), (), "tokenizer_config.json")
        model, stated = read_json(name, _MODEL_FILE) or {}, _transformer_settings(name)
        require_known(model, known_keys.SENTENCE_MODEL, _MODEL_FILE)
        if stated.get("do_lower_case"):
            steps = filter(None, (tokenizers.normalizers.Lowercase(), backend.normalizer))
            backend.normalizer = tokenizers.normalizers.Sequence(list(steps))
        overrides = stated.get("tokenizer_args") or stated.get("processor_kwargs") or {}
        require_known(overrides, _TOKENIZER_OVERRIDES, "processor_kwargs")
        processing = stated.get("processing_kwargs") or {}
        limit = _call_limit(processing) or overrides.get("model_max_length")
        if (dimensions := model.get("truncate_dim")) is not None and int(dimensions) < 1:
            raise ValueError(f"truncate_dim is {dimensions}")
        return SentenceSettings(
            backend,
            int(limit or stated.get("max_seq_length") or loaded.model_max_length),
            overrides.get("truncation_side", loaded.truncation_side) == "left",
            bool(loaded.split_special_tokens),
            (model.get("prompts") or {}).get(model.get("default_prompt_name")) or "",
            _chat(stated.get("modality_config") or {}, processing, loaded),
            dimensions and int(dimensions),
        )


def _transformer_settings(name: str) -> Mapping[str, Any]:
    """Returns the settings of the first module, if it gives the model's hidden states."""
    file = next((each for each in _TRANSFORMER_FILES if read_json(name, each)), None)
    stated: dict[str, Any] = read_json(name, file) if file else {}
    require_known(stated, known_keys.SENTENCE_TRANSFORMER, str(file))
    for key in ("model_kwargs", "model_args", "config_kwargs", "config_args"):
        require_known(stated.get(key) or {}, _LOADING, key)
    usual = {"transformer_task": "feature-extraction", "module_output_name": "token_embeddings"}
    for key in (each for each in usual if stated.get(each, usual[each]) != usual[each]):
        raise ValueError(f"the {key} {stated[key]} is not supported")
    return stated


def _call_limit(processing: Mapping[str, Any]) -> int | None:
    """Returns the `max_length` that each call of the tokenizer gets. Padding changes no vector."""
    kinds = ("common", "text", "chat_template", "audio", "image", "video")
    require_known(processing, kinds, "processing_kwargs")
    call = {**processing.get("common", {}), **processing.get("text", {})}
    neutral = {"truncation": (True, "longest_first"), "add_special_tokens": (True,)}
    known = [key for key in neutral if call.get(key) in neutral[key]]
    padding = ("padding", "padding_side", "pad_to_multiple_of")
    require_known(call, ("max_length", *padding, *known), "processing_kwargs")
    return call.get("max_length")


def _chat(modalities: Mapping[str, Any], processing: Mapping[str, Any], loaded: Any) -> Chat | None:
    """Returns how a text becomes a conversation, for a model that takes its texts as messages."""
    used = dict(modalities.get("message") or modalities.get("text") or _HIDDEN_STATES)
    form = used.pop("format", None)
    if used != _HIDDEN_STATES or ("message" in modalities and form not in ("flat", "structured")):
        raise ValueError(f"the modality_config {modalities} is not supported")
    if "message" not in modalities:
        return None
    variables = processing.get("chat_template") or {}
    require_known(variables, ("add_generation_prompt", "enable_thinking"), "processing_kwargs")
    variables = {**loaded.special_tokens_map, "add_generation_prompt": False, **variables}
    return Chat(loaded.get_chat_template(), variables, form == "structured")
