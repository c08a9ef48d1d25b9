"""Imports an encoder-decoder as a unit with all that `generate` or `transcribe` needs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec
import torch
from torch.export import Dim

from tilewright.core.unit import Unit
from tilewright.frontend.caching import Caching
from tilewright.frontend.entries import Entry
from tilewright.frontend.hugging_face import speech
from tilewright.frontend.hugging_face.checkpoints import Checkpoint
from tilewright.frontend.hugging_face.decoder import Decoder, cache_layers
from tilewright.frontend.hugging_face.decoder_checks import observe_encoder_decoder
from tilewright.frontend.hugging_face.describing import describe
from tilewright.frontend.hugging_face.import_language_model import checked_context
from tilewright.frontend.hugging_face.wrappers import import_wrapped
from tilewright_runtime import CompileError
from tilewright_runtime.language.conventions import DECODE, ENCODE
from tilewright_runtime.language.paging import Paging
from tilewright_runtime.tasks.speech.description import SPECTROGRAM, SPEECH
from tilewright_runtime.tasks.text.description import Description
from tilewright_runtime.tasks.text.settings import MAX_BEAMS

# Beams share most of their tokens, so this serves many more of them.
_SLOTS_PER_POSITION = 4
# Where relative positions set no limit. T5 and its kin were trained on so many.
_USUAL_CONTEXT = 512
# By default there are so many streams, or fewer if their caches would take more bytes than this.
_USUAL_STREAMS, _CACHE_BYTES = 8, 2 << 30
_DECODE_NAMES = {(0, 0): "sources", (0, 1): "beams", (1, 2): "length"}


def import_text_to_text(checkpoint: Checkpoint, caching: Caching) -> Unit:
    name, context, model = checkpoint.name, _context(checkpoint, caching), checkpoint.load()
    description = replace(describe(name, model, context), source_limit=context)
    source, shape = torch.arange(3, 5)[None], {1: Dim("length", min=1, max=context)}
    decoder, description = _decoder(name, model, description, caching, source)
    entries = _entries(decoder, description.context, source, shape)
    names = {ENCODE: {(0, 1): "length"}, DECODE: _DECODE_NAMES}
    return import_wrapped(name, entries, names, description.to_attachments())


def import_recognizer(checkpoint: Checkpoint, caching: Caching) -> Unit:
    name, extractor = checkpoint.name, speech.extractor_of(checkpoint)
    context, model = _context(checkpoint, caching), checkpoint.load()
    description = describe(name, model, context, extractor)
    if description.tokenizer is None:
        raise CompileError(f"{name} has no tokenizer: {description.why_no_tokenizer}")
    decoder, description = _decoder(name, model, description, caching, speech.example(extractor))
    settings = speech.describe(name, model, extractor, decoder.memory[0].page)
    entries = _entries(decoder, context, speech.example(extractor))
    entries[SPECTROGRAM] = speech.spectrogram_entry(extractor)
    files = description.to_attachments() | {SPEECH: msgspec.json.encode(settings)}
    return import_wrapped(name, entries, {DECODE: _DECODE_NAMES}, files)


def _context(checkpoint: Checkpoint, caching: Caching) -> int:
    config = checkpoint.config
    limits = (getattr(config, x, None) for x in ("max_position_embeddings", "max_target_positions"))
    limit = next(filter(None, limits), None)
    return checked_context(checkpoint.name, config, caching.context, limit, _USUAL_CONTEXT)


def _decoder(
    name: str, model: Any, description: Description, caching: Caching, source: torch.Tensor
) -> tuple[Decoder, Description]:
    """Returns the wrapper for sources like this one, and the description with its cache."""
    start, observed = _start_tokens(name, model), observe_encoder_decoder(name, model, source)
    rows = description.source_limit or observed.encoder_last_hidden_state.shape[1]
    slots = description.context * _SLOTS_PER_POSITION
    own, cross = (sum(x.keys[:, :, 0].numel() for x in each) for each in cache_layers(observed))
    stream_bytes = 2 * torch.float32.itemsize * (own * slots + cross * rows)
    streams = caching.streams or max(1, min(_USUAL_STREAMS, _CACHE_BYTES // stream_bytes))
    paging = Paging.with_sources(streams, slots)
    decoder = Decoder(model, observed, paging, caching.cache, rows)
    return decoder, replace(
        description, start_tokens=start, convention_name="batched", paging=paging
    )


def _entries(
    decoder: Decoder,
    context: int,
    source: torch.Tensor,
    source_shape: Mapping[int, Any] | None = None,
) -> dict[str, Entry]:
    # Export takes a range that ends below 3 for a fixed size.
    sources, beams = (
        Dim("sources", min=1, max=max(decoder.paging.streams, 3)),
        Dim("beams", min=1, max=MAX_BEAMS),
    )
    length = Dim("length", min=1, max=context)
    step = torch.ones(2, 3).long(), torch.zeros(2, 3, 2).long(), torch.zeros(2).long()
    shapes = {0: sources, 1: beams}, {0: sources, 1: beams, 2: length}, {0: sources}
    return {
        ENCODE: Entry(decoder.encode, (source, torch.zeros(1).long()), None, (source_shape, None)),
        DECODE: Entry(decoder.decode, step, None, shapes),
    }


def _start_tokens(name: str, model: Any) -> list[int]:
    settings = model.generation_config
    stated = settings.decoder_start_token_id, settings.bos_token_id
    if not isinstance(start := next((x for x in stated if x is not None), None), int):
        raise CompileError(f"{name} has no decoder_start_token_id; set it in its configuration")
    return [start]
