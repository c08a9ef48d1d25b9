"""Language models behind one interface, and how far their logits are from eager PyTorch's."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import transformers as hf

import tilewright as tw
from contests import Metric
from tilewright_runtime.tasks.text.description import Description

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER = "llama.cpp"
# Rounding the weights to 4 bits stays well below this many nats, and a wrong kernel does not.
DIVERGENCE = Metric(1.0, "KL divergence", ".2g")
# `generate` feeds a long prompt in prefill chunks of this many tokens.
_PREFILL_CHUNK = 512

Decoder = Callable[[Sequence[int], int], np.ndarray]
"""Takes tokens and the position of the first, and returns the logits of the last."""


def decoder_of(program: tw.Program) -> Decoder:
    """Calls the program directly, so that no time goes to sampling and no token is drafted."""
    description = Description.from_attachments(program.attachments)

    def decoder(tokens: Sequence[int], start: int) -> np.ndarray:
        for at in range(0, len(tokens), _PREFILL_CHUNK):
            chunk = tokens[at : at + _PREFILL_CHUNK]
            logits = program(*description.prompt_arguments(chunk, start + at))
        return logits[0]

    return decoder


def decode(decoder: Decoder, tokens: Sequence[int], start: int, count: int) -> None:
    """Feeds `count` tokens one at a time. The cache must hold the tokens before `start`."""
    for position in range(start, start + count):
        decoder([tokens[position]], position)


@cache
def tokenized(text: str) -> tuple[int, ...]:
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    return tuple(tokenizer(" ".join(text.split()), verbose=False).input_ids)


@cache
def eager_logits(tokens: tuple[int, ...], prompt: int) -> torch.Tensor:
    """Returns the f32 logits after the first `prompt` tokens, and after each of the others."""
    return _eager()(torch.tensor([tokens]), logits_to_keep=len(tokens) - prompt + 1).logits[0]


def divergence(decoder: Decoder, tokens: tuple[int, ...], prompt: int) -> float:
    """Returns the mean Kullback-Leibler divergence from eager PyTorch's probabilities, in nats.

    The first `prompt` tokens are fed together, and the others one at a time.
    """
    rows = [decoder(tokens[:prompt], 0).copy()]
    rows += [decoder([tokens[at]], at).copy() for at in range(prompt, len(tokens))]
    found = torch.from_numpy(np.stack(rows)).double().log_softmax(-1)
    expected = eager_logits(tokens, prompt).double().log_softmax(-1)
    return float((expected.exp() * (expected - found)).sum(-1).mean())


@cache
def _eager() -> Any:
    return hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
