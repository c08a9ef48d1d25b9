"""Language models behind one interface, and how far their logits are from eager PyTorch's."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
import torch

import tilewright as tw
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.language.paging import CHUNK
from tilewright_runtime.tasks.text.description import Description

Decoder = Callable[[Sequence[int], int], np.ndarray]
"""Takes tokens and the position of the first, and gives the logits of the last."""

PROMPT, STEPS = 128, 64
EXACT_TOLERANCE = 1e-3


class Compiled:
    """A `Decoder` that is a program of ours."""

    def __init__(self, path: Path, compile_seconds: float) -> None:
        self.path, self.compile_seconds = path, compile_seconds
        start = time.perf_counter()
        self.program = tw.load(path)
        self.load_seconds = time.perf_counter() - start
        files = self.program.attachments
        self._layout = Description.from_attachments(files) if files else Description(0, [])
        self([0], 0)
        self.first_call_seconds = time.perf_counter() - start - self.load_seconds
        manifest = Artifact(path, check_weights=False).manifest
        self.weight_bytes = sum(each.bytes for each in manifest.weights)
        self.cache_bytes = sum(
            math.prod(cast(Sequence[int], each.shape)) * each.dtype.numpy.itemsize
            for each in manifest.signature.state
        )

    def __call__(self, tokens: Sequence[int], start: int) -> np.ndarray:
        for at in range(0, len(tokens), CHUNK):
            arguments = self._layout.prompt_arguments(tokens[at : at + CHUNK], start + at)
            logits = self.program(*arguments)
        return logits[0]


@dataclass(frozen=True)
class Quality:
    agreement: float
    """The share of positions at which the likeliest token is eager's."""
    largest_error: float
    divergence: float
    """The mean Kullback-Leibler divergence from eager's probabilities, in nats."""


def quality(logits: np.ndarray, expected: np.ndarray) -> Quality:
    ours, eager = (torch.from_numpy(each).double().log_softmax(-1) for each in (logits, expected))
    return Quality(
        float(np.mean(logits.argmax(-1) == expected.argmax(-1))),
        float(np.abs(logits - expected).max()),
        float((eager.exp() * (eager - ours)).sum(-1).mean()),
    )


def teacher_forced(decoder: Decoder, tokens: Sequence[int], prompt: int) -> np.ndarray:
    """The logits after the first `prompt` tokens, and then after each of the others."""
    rows = [decoder(tokens[:prompt], 0).copy()]
    rows += [decoder([tokens[at]], at).copy() for at in range(prompt, len(tokens))]
    return np.stack(rows)


def decode(decoder: Decoder, tokens: Sequence[int]) -> None:
    """The steps that follow a prompt, which the cache must hold."""
    for position in range(PROMPT, PROMPT + STEPS):
        decoder([tokens[position]], position)
