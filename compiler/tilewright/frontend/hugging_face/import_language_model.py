"""Imports a causal language model's checkpoint as a unit that carries all that `generate` needs."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.export import Dim

from tilewright.core.unit import ENTRY, Unit
from tilewright.frontend.caching import Caching
from tilewright.frontend.entries import Entry
from tilewright.frontend.hugging_face.checkpoints import Checkpoint
from tilewright.frontend.hugging_face.decoder import Decoder
from tilewright.frontend.hugging_face.decoder_checks import (
    check_guards,
    check_paging,
    observe_causal,
)
from tilewright.frontend.hugging_face.describing import describe
from tilewright.frontend.hugging_face.wrappers import import_wrapped
from tilewright.frontend.signature import DimensionNames
from tilewright.mlir import attributes, tags
from tilewright_runtime import UsageError
from tilewright_runtime.language.paging import Paging, Piece, Pool
from tilewright_runtime.tasks.text.description import Description

DEFAULT_CONTEXT = 2048
# Export takes a size of 1 for static, and a range that ends at 2 too.
_EXAMPLE_TOKENS, _MIN_CONTEXT = 2, 3
_COUNT = "count"


class Wrapped(NamedTuple):
    entry: Entry
    names: DimensionNames
    description: Description


def import_language_model(checkpoint: Checkpoint, caching: Caching) -> Unit:
    entry, names, description = wrap(checkpoint, caching)
    files = description.to_attachments()
    unit = import_wrapped(checkpoint.name, {ENTRY: entry}, {ENTRY: names}, files)
    if caching.streams is not None:
        check_guards(checkpoint.name, unit.signatures[ENTRY], description.paging)
    attributes.put(unit.op, tags.STATE_IS_CACHE, True)
    names_of_inputs = unit.signatures[ENTRY].input_names
    attributes.put(unit.op, tags.QUERY_POSITIONS, [x for x in names_of_inputs if "positions" in x])
    return unit


def wrap(checkpoint: Checkpoint, caching: Caching) -> Wrapped:
    name, config = checkpoint.name, checkpoint.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    context, model = checked_context(name, config, caching.context, limit), checkpoint.load()
    description, observed = describe(name, model, context), observe_causal(name, model)
    if caching.streams is None:
        paging, convention, step = Paging([Pool(1)], page=context), "contiguous", _contiguous_step
    else:
        windows = check_paging(name, model, observed, context)
        paging, convention, step = (
            Paging.of(caching.streams, context, windows),
            "paged",
            _paged_step,
        )
    entry, names = step(Decoder(model, observed, paging, caching.cache))
    return Wrapped(entry, names, replace(description, convention_name=convention, paging=paging))


def _contiguous_step(decoder: Decoder) -> tuple[Entry, DimensionNames]:
    examples = torch.zeros(1, _EXAMPLE_TOKENS, dtype=torch.int64), torch.arange(_EXAMPLE_TOKENS)
    count = Dim(_COUNT, max=decoder.paging.page)
    entry = Entry(decoder.contiguous, examples, None, ({1: count}, {0: count}))
    return entry, {(0, 1): _COUNT, (1, 0): _COUNT}


def _paged_step(decoder: Decoder) -> tuple[Entry, DimensionNames]:
    paging = decoder.paging
    tables = [[0] * _EXAMPLE_TOKENS * paging.table_step] * len(paging.pools)
    pieces = [Piece([0] * 3, 0, tables, 3), Piece([0] * 5, 0, tables, 1)]
    single, piece, wanted = Dim("singles", min=0), Dim("piece", min=0), Dim("wanted", min=1)
    width = paging.table_step * Dim("blocks", min=1)
    shapes = (
        *({0: single}, {0: single}, {1: single, 2: width}),
        *({0: piece}, {0: piece}, {1: width}),
        {0: wanted},
    )
    examples = list(map(torch.from_numpy, paging.arguments(pieces)))
    names = {(0, 0): "singles", (3, 0): "piece", (6, 0): "wanted"}
    return Entry(decoder.paged, examples, None, shapes), names


def checked_context(
    name: str, config: Any, context: int | None, limit: int | None, usual: int = DEFAULT_CONTEXT
) -> int:
    """Returns the context to compile for. The default is `usual` if the model has no limit."""
    switch = _long_rope_switch(config)
    if context is None:
        return min(filter(None, (DEFAULT_CONTEXT, limit or usual, switch)))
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
    """Returns the least length above which LongRoPE takes other frequencies in some layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    kinds = [each for each in (parameters, *parameters.values()) if isinstance(each, dict)]
    long = [each for each in kinds if each.get("rope_type") == "longrope"]
    return min((each["original_max_position_embeddings"] for each in long), default=None)
