"""From a name on the hub or a folder to a unit that carries all that `generate` needs."""

import gc
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch.export import ExportedProgram

from tilewright.core.unit import Unit
from tilewright.frontend import export, frames, import_torch
from tilewright.frontend.hugging_face import checkpoints
from tilewright.frontend.hugging_face.cached_model import CachedModel
from tilewright.frontend.hugging_face.generation_config import read_settings
from tilewright_runtime import UsageError
from tilewright_runtime.language.description import Description

DEFAULT_CONTEXT = 2048
# Export takes a size of 1 for static, and a range that ends at 2 too.
_EXAMPLE_TOKENS, _MIN_CONTEXT = 2, 3
_COUNT = "count"
_TOKENIZER_FILES = ("token*", "vocab*", "*.model", "tekken.json")


def import_language_model(name: str, context: int | None) -> Unit:
    with checkpoints.quiet():
        unit, description = _import(checkpoints.locate(name), context)
    description.warn_of_ignored()
    gc.collect()  # a trace is full of cycles, which would hold the model through the link stage
    return unit


def export_language_model(name: str, context: int | None) -> tuple[CachedModel, ExportedProgram]:
    """`name` is one that `checkpoints.locate` gave."""
    config = checkpoints.load_config(name)
    context = _checked_context(name, config.get_text_config(), context)
    model = checkpoints.load_model(name, config)
    examples = torch.zeros(1, _EXAMPLE_TOKENS, dtype=torch.int64), torch.arange(_EXAMPLE_TOKENS)
    count = torch.export.Dim(_COUNT, max=context)
    shapes = {1: count}, {0: count}
    cached = CachedModel(name, model, context)
    exported = export.export(cached, examples, {}, shapes)
    frames.unwrap_paths(exported, "model")
    return cached, exported


def _import(name: str, context: int | None) -> tuple[Unit, Description]:
    cached, exported = export_language_model(name, context)
    names = {(0, 1): _COUNT, (1, 0): _COUNT}
    unit = import_torch.import_torch(exported, Path(name).resolve().name, names)
    description = describe(name, cached.model, cached.context)
    defaults, ignored = read_settings(cached.model.generation_config, bool(description.tokenizer))
    description = replace(description, defaults=defaults, ignored=ignored)
    for file, contents in description.to_attachments().items():
        unit.weights.attach(file, contents)
    return unit, description


def _checked_context(name: str, config: Any, context: int | None) -> int:
    limit = getattr(config, "max_position_embeddings", None)
    switch = _long_rope_switch(config)
    if context is None:
        return min(filter(None, (DEFAULT_CONTEXT, limit, switch)))
    if not isinstance(context, int) or context < _MIN_CONTEXT:
        raise UsageError(f"context must be an integer of at least {_MIN_CONTEXT}, got {context!r}")
    if switch and context > switch:
        raise UsageError(
            f"a context of {context} is past the {switch} positions after which {name} rotates "
            f"all its keys anew (LongRoPE), which a compiled cache cannot; choose at most {switch}"
        )
    # Rotary positions are computed, and so have no end.
    if limit and context > limit and not getattr(config, "rope_parameters", None):
        raise UsageError(
            f"a context of {context} is past the {limit} positions that {name} has; "
            f"choose at most {limit}"
        )
    return context


def _long_rope_switch(config: Any) -> int | None:
    """The length above which LongRoPE takes other frequencies. Each kind of layer may have one."""
    parameters = getattr(config, "rope_parameters", None) or {}
    kinds = [each for each in (parameters, *parameters.values()) if isinstance(each, dict)]
    long = [each for each in kinds if each.get("rope_type") == "longrope"]
    return min((each["original_max_position_embeddings"] for each in long), default=None)


def describe(name: str, model: Any, context: int) -> Description:
    ends = _token_ids(model.generation_config.eos_token_id)
    bare = Description(context, sorted(ends), why_no_tokenizer="the checkpoint had none")
    folder = Path(name)
    if folder.is_dir() and not any(any(folder.glob(each)) for each in _TOKENIZER_FILES):
        return bare
    try:
        tokenizer = hf.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        reason = f"transformers could not load one ({export.summary(error).splitlines()[0]})"
        return replace(bare, why_no_tokenizer=reason)
    # Without its files, a tokenizer is made of its class's special tokens alone.
    if set(tokenizer.get_vocab()) <= set(tokenizer.get_added_vocab()):
        return bare
    if not hasattr(tokenizer, "backend_tokenizer"):
        reason = f"the tokenizers library cannot run a {type(tokenizer).__name__}"
        return replace(bare, why_no_tokenizer=reason)
    templates = tokenizer.chat_template
    templates = templates if isinstance(templates, dict) else {"default": templates}
    return Description(
        context,
        sorted(ends | _token_ids(tokenizer.eos_token_id)),
        special_tokens=tokenizer.special_tokens_map,
        chat_template=templates.get("default"),
        tool_template=templates.get("tool_use"),
        tokenizer=tokenizer.backend_tokenizer.to_str().encode(),
    )


def _token_ids(setting: int | list[int] | None) -> set[int]:
    return {setting} if isinstance(setting, int) else set(setting or ())
