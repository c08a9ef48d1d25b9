"""Imports a checkpoint for the task that its configuration names, or else as its forward pass."""

import gc
from collections.abc import Callable
from typing import Any

import torch

from tilewright.core.unit import Unit
from tilewright.frontend.caching import Caching
from tilewright.frontend.hugging_face import checkpoints
from tilewright.frontend.hugging_face.checkpoints import Checkpoint, Kind
from tilewright.frontend.hugging_face.import_embedder import import_embedder
from tilewright.frontend.hugging_face.import_encoder_decoder import import_encoder_decoder
from tilewright.frontend.hugging_face.import_language_model import import_language_model
from tilewright.mlir import attributes, tags
from tilewright_runtime import UsageError

_IMPORTERS: dict[Kind, Callable[[Checkpoint, int | None], Unit]] = {
    Kind.TEXT_TO_TEXT: import_encoder_decoder,
    Kind.SPEECH: import_encoder_decoder,
    Kind.EMBEDDING: import_embedder,
}


def import_task(name: str, caching: Caching) -> Unit:
    with checkpoints.quiet():
        checkpoint = checkpoints.open_checkpoint(name)
        if checkpoint.kind is Kind.OTHER:
            raise checkpoint.without_task()
        if checkpoint.kind is Kind.CAUSAL:
            unit = import_language_model(checkpoint, caching)
        else:
            unit = _IMPORTERS[checkpoint.kind](checkpoint, caching.context_alone(name))
    attributes.put(unit.op, tags.TASK, checkpoint.kind.name.lower().replace("_", "-"))
    gc.collect()  # a trace is full of cycles, which would hold the model through the link stage
    return unit


def load_forward_pass(name: str, caching: Caching) -> Any:
    """The model in f32, to be compiled as any module is."""
    with checkpoints.quiet():
        checkpoint = checkpoints.open_checkpoint(name)
        if checkpoint.kind is Kind.CAUSAL:
            raise UsageError(f"{name} has its own inputs; leave out --input, or the examples")
        if caching.context_alone(name) is not None:
            raise UsageError("a forward pass has no context; its inputs give the sizes")
        model = checkpoint.load(torch.float32, is_as_saved=True)
    model.config.use_cache = False
    return model
