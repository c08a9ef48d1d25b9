"""Turns what a checkpoint's generation_config.json says into the defaults of `generate`."""

import re
from dataclasses import replace
from typing import Any

import msgspec

from tilewright_runtime import UsageError
from tilewright_runtime.language.settings import Settings

# Ours, by the names of transformers.
_FOLLOWED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
    "suppress_tokens": "suppressed",
    "begin_suppress_tokens": "suppressed_at_first",
    "forced_bos_token_id": "forced_first",
    "forced_eos_token_id": "forced_last",
    "no_repeat_ngram_size": "no_repeat_ngram",
    **{x: x for x in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")},
    **{x: x for x in ("max_length", "min_length")},
}
_FOLLOWED_WITH_BEAMS = _FOLLOWED | {
    "num_beams": "beams",
    "renormalize_logits": "renormalizes",
    **{x: x for x in ("length_penalty", "early_stopping")},
}
# These change no token, or only together with a setting that gets a notice.
_WITHOUT_EFFECT = re.compile(
    r"_.*|transformers_version|(bos|eos|pad|decoder_start)_token_id|.*cache.*|.*compile.*|output_.*"
    r"|return_dict_in_generate|renormalize_logits|early_stopping|length_penalty|.*assistant.*"
    r"|prefill_chunk_size|prompt_lookup_num_tokens"
)


def read_settings(
    config: Any, has_tokenizer: bool, has_encoder: bool = False
) -> tuple[Settings, dict[str, Any]]:
    """With those that we do not follow. Where the checkpoint is silent, our defaults stay.

    An encoder-decoder has a right answer, and samples only if its checkpoint asks for that.
    """
    neutral, stated = config._get_default_generation_params(), config.to_diff_dict()
    match stated.pop("do_sample", False if has_encoder else None):
        case True:
            stated = {name: neutral[name] for name in ("temperature", "top_k")} | stated
        case False:
            stated["temperature"] = 0
    for name in ("stop_strings", "forced_eos_token_id"):
        if isinstance(stated.get(name), str | int):
            stated[name] = [stated[name]]
    if (words := stated.get("bad_words_ids")) and all(len(each) == 1 for each in words):
        banned = [each[0] for each in stated.pop("bad_words_ids")]
        stated["suppress_tokens"] = [*(stated.get("suppress_tokens") or ()), *banned]
    followed = _FOLLOWED_WITH_BEAMS if has_encoder and not stated["temperature"] else _FOLLOWED
    settings, ignored = Settings(), {}
    for name, value in stated.items():
        if value is None or (name not in followed and _WITHOUT_EFFECT.fullmatch(name)):
            continue
        changed = None
        if name in followed and (has_tokenizer or name != "stop_strings"):
            changed = _with(settings, followed[name], value)
        if changed is None and value != neutral.get(name):
            ignored[name] = msgspec.to_builtins(value, enc_hook=repr)
        settings = changed or settings
    return settings, ignored


def _with(settings: Settings, name: str, value: Any) -> Settings | None:
    """None for a value that is wrong."""
    try:
        return replace(settings, **{name: getattr(msgspec.convert({name: value}, Settings), name)})
    except (UsageError, msgspec.ValidationError):
        return None
