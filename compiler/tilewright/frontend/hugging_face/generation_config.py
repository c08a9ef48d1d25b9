"""Turns what a checkpoint's generation_config.json says into the defaults of `generate`."""

from dataclasses import replace
from typing import Any

import msgspec

from tilewright.frontend.hugging_face import known_keys
from tilewright_runtime import UsageError
from tilewright_runtime.tasks.text.settings import Settings

# The names of our settings, by those of transformers.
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
# transformers applies these only when it samples.
_SAMPLING = ("top_k", "top_p", "min_p", "epsilon_cutoff", "eta_cutoff", "top_h", "typical_p")
# The values that turn a setting off, where the defaults of transformers have none.
_OFF = {
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "condition_on_prev_tokens": False,
    "force_unique_generate_call": False,
}


def read_settings(
    config: Any, has_tokenizer: bool, has_encoder: bool = False, is_speech: bool = False
) -> tuple[Settings, dict[str, Any]]:
    """Returns the defaults of `generate`, and the settings that we do not follow.

    An encoder-decoder has a right answer, and samples only if its checkpoint asks for that. If the
    defaults do not sample, a setting of sampling that we do not follow is left for `generate` to
    refuse in a call that does. A speech recognizer may always sample, to retry a doubtful window.
    """
    neutral, stated = config._get_default_generation_params() | _OFF, config.to_diff_dict()
    match samples := stated.pop("do_sample", False if has_encoder else None):
        case True:
            stated = {name: neutral[name] for name in ("temperature", "top_k")} | stated
        case False:
            stated["temperature"] = 0
    for name in ("stop_strings", "forced_eos_token_id"):
        if isinstance(stated.get(name), str | int):
            stated[name] = [stated[name]]
    if (words := stated.get("bad_words_ids")) and all(len(each) == 1 for each in words):
        ends = token_ids(config.eos_token_id)  # transformers never bans these
        banned = [each[0] for each in stated.pop("bad_words_ids") if each[0] not in ends]
        stated["suppress_tokens"] = [*(stated.get("suppress_tokens") or ()), *banned]
    followed = _FOLLOWED if samples and stated["temperature"] else _FOLLOWED_WITH_BEAMS
    known = known_keys.GENERATION | (known_keys.SPEECH_GENERATION if is_speech else set())
    can_stop, settings, unfollowed = has_tokenizer and not is_speech, Settings(), {}
    for name, value in known_keys.unknown(stated, known - followed.keys()).items():
        changed = None
        if name in followed and (can_stop or name != "stop_strings"):
            changed = _with(settings, followed[name], value)
        if changed is None and value != neutral.get(name):
            unfollowed[name] = value
        settings = changed or settings
    if not settings.temperature and not is_speech:
        dormant = {name: unfollowed.pop(name) for name in _SAMPLING if name in unfollowed}
        settings = replace(settings, unfollowed_in_sampling=dormant)
    return settings, unfollowed


def token_ids(setting: int | list[int] | None) -> set[int]:
    return {setting} if isinstance(setting, int) else set(setting or ())


def _with(settings: Settings, name: str, value: Any) -> Settings | None:
    """Returns the settings with this one changed, or None if its value is wrong."""
    try:
        return replace(settings, **{name: getattr(msgspec.convert({name: value}, Settings), name)})
    except (UsageError, msgspec.ValidationError):
        return None
