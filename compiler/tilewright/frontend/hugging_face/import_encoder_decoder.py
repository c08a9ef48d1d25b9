"""Imports an encoder-decoder as a unit with all that `generate` or `transcribe` needs."""

from dataclasses import replace
from typing import Any

import msgspec
import torch

from tilewright.core.unit import Unit
from tilewright.frontend.entries import Entry
from tilewright.frontend.hugging_face import speech
from tilewright.frontend.hugging_face.checkpoints import Checkpoint
from tilewright.frontend.hugging_face.describing import describe
from tilewright.frontend.hugging_face.encoder_decoder import EncoderDecoder, observe
from tilewright.frontend.hugging_face.import_language_model import checked_context
from tilewright.frontend.hugging_face.wrappers import import_wrapped
from tilewright_runtime import CompileError
from tilewright_runtime.format.artifact import SPEECH
from tilewright_runtime.tasks.speech.description import SPECTROGRAM
from tilewright_runtime.tasks.text.description import DECODE, ENCODE
from tilewright_runtime.tasks.text.settings import MAX_BEAMS

# Beams share most of their tokens, so this serves many more of them.
_SLOTS_PER_POSITION = 4
# Where relative positions set no limit. T5 and its kin were trained on so many.
_USUAL_CONTEXT = 512
_NAMES = {
    ENCODE: {(0, 1): "length"},
    DECODE: {(0, 0): "beams", (1, 0): "beams", (2, 0): "used", (3, 0): "beams", (3, 1): "used"},
}


def import_encoder_decoder(checkpoint: Checkpoint, context: int | None) -> Unit:
    name, config, extractor = checkpoint.name, checkpoint.config, speech.extractor_of(checkpoint)
    limits = (getattr(config, x, None) for x in ("max_position_embeddings", "max_target_positions"))
    context = checked_context(
        name, config, context, next(filter(None, limits), None), _USUAL_CONTEXT
    )
    model, slots, dim = checkpoint.load(), context * _SLOTS_PER_POSITION, torch.export.Dim
    description = replace(
        describe(name, model, context, extractor),
        start_tokens=_start_tokens(name, model),
        slots=slots,
        source_limit=context if extractor is None else 0,
    )
    if extractor is None:
        source, shapes = torch.arange(3, 5)[None], ({1: dim("length", min=1, max=context)},)
    elif description.tokenizer is None:
        raise CompileError(f"{name} has no tokenizer: {description.why_no_tokenizer}")
    else:
        source, shapes = speech.example(extractor), None
    observed = observe(name, model, source)
    sources = context if extractor is None else observed.encoder_last_hidden_state.shape[1]
    wrapper = EncoderDecoder(model, observed, context, slots, sources)
    beams, used = dim("beams", min=1, max=MAX_BEAMS), dim("used", min=1, max=slots)
    step = torch.ones(2).long(), torch.arange(2), torch.zeros(3).long(), torch.ones(2, 3).bool()
    entries = {
        ENCODE: Entry(wrapper.encode, (source,), None, shapes),
        DECODE: Entry(
            wrapper.decode, step, None, ({0: beams}, {0: beams}, {0: used}, {0: beams, 1: used})
        ),
    }
    if extractor is not None:
        entries[SPECTROGRAM] = speech.spectrogram_entry(extractor)
    unit = import_wrapped(name, entries, _NAMES if extractor is None else {DECODE: _NAMES[DECODE]})
    files = {}
    if extractor is not None:
        files[SPEECH] = msgspec.json.encode(speech.describe(name, model, extractor, sources))
    for file, contents in (description.to_attachments() | files).items():
        unit.weights.attach(file, contents)
    return unit


def _start_tokens(name: str, model: Any) -> list[int]:
    settings = model.generation_config
    stated = settings.decoder_start_token_id, settings.bos_token_id
    if not isinstance(start := next((x for x in stated if x is not None), None), int):
        raise CompileError(f"{name} has no decoder_start_token_id; set it in its configuration")
    return [start]
