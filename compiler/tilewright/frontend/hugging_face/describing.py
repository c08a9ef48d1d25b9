"""Gathers the tokenizer and the settings that a program carries for `generate` and `transcribe`."""

from dataclasses import replace
from typing import Any

import transformers as hf

from tilewright.frontend.hugging_face import known_keys, tokenizer
from tilewright.frontend.hugging_face.checkpoints import find_file
from tilewright.frontend.hugging_face.generation_config import read_settings, token_ids
from tilewright_runtime.tasks.text.description import Description


def describe(name: str, model: Any, context: int, extractor: Any = None) -> Description:
    """Describes a checkpoint, or refuses it if it has a setting that we do not follow.

    `extractor` is a speech recognizer's feature extractor.
    """
    config, has_encoder = model.generation_config, model.config.is_encoder_decoder
    ends, is_speech = token_ids(config.eos_token_id), extractor is not None
    description, unknown = _with_tokenizer(name, context, ends)
    if ends and has_encoder:  # only a chat needs its tokenizer's end token too
        description = replace(description, end_tokens=sorted(ends))
    defaults, unfollowed = read_settings(
        config, bool(description.tokenizer), has_encoder, is_speech
    )
    # Older checkpoints keep the settings for generating in the model's own configuration.
    own_file = hf.utils.GENERATION_CONFIG_NAME
    files = {
        own_file if find_file(name, own_file) else hf.CONFIG_NAME: unfollowed,
        "tokenizer_config.json": unknown,
        "preprocessor_config.json": known_keys.unknown(
            extractor.to_dict() if is_speech else {}, known_keys.PREPROCESSOR
        ),
    }
    known_keys.refuse_unfollowed(name, files)
    return replace(description, defaults=defaults)


def _with_tokenizer(name: str, context: int, ends: set[int]) -> tuple[Description, dict[str, Any]]:
    """Returns a description without defaults, and the tokenizer's settings that we do not know."""
    try:
        loaded, backend = tokenizer.load_tokenizer(name)
    except tokenizer.NoTokenizer as reason:
        return Description(context, sorted(ends), why_no_tokenizer=str(reason)), {}
    templates = loaded.chat_template
    templates = templates if isinstance(templates, dict) else {"default": templates}
    description = Description(
        context,
        sorted(ends | token_ids(loaded.eos_token_id)),
        special_tokens=loaded.special_tokens_map,
        chat_template=templates.get("default"),
        tool_template=templates.get("tool_use"),
        tokenizer=backend.to_str().encode(),
        cleans_spaces=tokenizer.cleans_spaces(loaded),
        splits_special_tokens=bool(loaded.split_special_tokens),
        token_aliases=tokenizer.token_aliases(loaded, backend),
        languages=tokenizer.language_tokens(loaded),
    )
    return description, tokenizer.unknown_settings(name, loaded)
