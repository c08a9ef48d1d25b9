"""Imports a checkpoint for the task that its configuration names, or else as its forward pass."""

import gc
from collections.abc import Callable
from typing import Any

import torch

from tilewright.core.unit import Unit
from tilewright.frontend.caching import Caching
from tilewright.frontend.hugging_face import checkpoints
from tilewright.frontend.hugging_face.checkpoints import Checkpoint
from tilewright.frontend.hugging_face.import_embedder import import_embedder
from tilewright.frontend.hugging_face.import_encoder_decoder import (
    import_recognizer,
    import_text_to_text,
)
from tilewright.frontend.hugging_face.import_language_model import import_language_model
from tilewright.mlir import attributes, tags
from tilewright_runtime import UsageError
from tilewright_runtime.tasks.table import CAUSAL, EMBEDDING, SPEECH, TEXT_TO_TEXT, Task

_IMPORTERS: dict[Task, Callable[[Checkpoint, Caching], Unit]] = {
    CAUSAL: import_language_model,
    TEXT_TO_TEXT: import_text_to_text,
    SPEECH: import_recognizer,
    EMBEDDING: import_embedder,
}


def import_task(name: str, caching: Caching) -> Unit:
    with checkpoints.quiet():
        checkpoint = checkpoints.open_checkpoint(name)
        if checkpoint.task is None:
            raise checkpoint.without_task()
        unit = _IMPORTERS[checkpoint.task](checkpoint, caching)
    attributes.put(unit.op, tags.TASK, checkpoint.task.name)
    gc.collect()  # a trace is full of cycles, which would hold the model through the link stage
    return unit


def load_forward_pass(name: str, caching: Caching) -> Any:
    """Returns the model in f32, to be compiled as any module is."""
    with checkpoints.quiet():
        checkpoint = checkpoints.open_checkpoint(name)
        if checkpoint.task == CAUSAL:
            raise UsageError(f"{name} has its own inputs; leave out --input, or the examples")
        if caching.context_alone(name) is not None:
            raise UsageError("a forward pass has no context; its inputs give the sizes")
        model = checkpoint.load(torch.float32, is_as_saved=True)
    model.config.use_cache = False
    return model
