"""A paged language model in int8 beside llama.cpp's Q8_0: several prompts, and a long context."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import llama_peer
import tilewright as tw
from built_files import Files
from contests import Contest, Metric
from decoders import (
    DIVERGENCE,
    MODEL,
    PEER,
    Decoder,
    decode,
    decoder_of,
    divergence,
    eager_logits,
    tokenized,
)
from harness import Engine
from results import OURS

_CONTEXT, _STREAMS, _NEW_TOKENS = 4096, 8, 64
_LONG, _JUDGED_STEPS, _TIMED_STEPS = 3000, 128, 16
_SHORT_CONTEXT, _ANSWER_TOKENS = 256, 120
# Weights in int8 change a few percent of the greedy choices, and a wrong cache most of them.
_OTHER_TOKENS = Metric(0.2, "tokens that eager would not choose")

CASES = {"f16 cache": "f16", "int8 cache": "int8"}

Prompts = Sequence[Sequence[int]]


def contests(case: str, files: Files) -> Iterator[Contest]:
    options: Any = {"context": _CONTEXT, "streams": _STREAMS, "cache": CASES[case]}
    compile = partial(tw.compile, f"hf:{MODEL}", weights="int8", **options)
    program = files.program(f"smollm2 streams {case}", compile)
    gguf, prose = llama_peer.gguf_file(MODEL, "Q8_0", files), tokenized(topics["specialnames"])
    yield _batch(f"{case}, {_STREAMS} prompts at once", program, gguf, prose)
    yield from _long_context(case, program, gguf, prose)
    passage = " ".join(topics["specialnames"].split()[:90])
    yield _answer(f"{case}, an answer that explains", program, "Why is the sky blue?")
    request = f"Repeat this text exactly:\n\n{passage}"
    yield _answer(f"{case}, an answer that repeats its prompt", program, request)


def _batch(title: str, program: tw.Program, gguf: Path, prose: Sequence[int]) -> Contest:
    lengths = np.linspace(20, 80, _STREAMS).astype(int)
    first, *_ = batches = [
        [list(prose[start + 100 * at :][:length]) for at, length in enumerate(lengths)]
        for start in (0, 1000, 2000)
    ]
    answerers: dict[str, Callable[[Prompts], Prompts]] = {
        OURS: lambda prompts: [x.tokens for x in _greedy(program, prompts, _NEW_TOKENS)],
        PEER: partial(llama_peer.Llama(gguf, _SHORT_CONTEXT, _STREAMS).answer, count=_NEW_TOKENS),
    }

    def in_turn(answer: Callable[[Prompts], Prompts]) -> Engine:
        """Never repeats the previous batch, whose prompts would be found in our cache."""
        prompts = itertools.cycle(batches[::-1])
        return lambda: answer(next(prompts))

    return Contest(
        title,
        {name: in_turn(each) for name, each in answerers.items()},
        lambda name: _other_tokens(first, answerers[name](first)),
        _OTHER_TOKENS,
        tokens=_STREAMS * _NEW_TOKENS,
    )


def _long_context(
    case: str, program: tw.Program, gguf: Path, prose: tuple[int, ...]
) -> Iterator[Contest]:
    peer = llama_peer.Llama(gguf, _CONTEXT)
    decoders: dict[str, Decoder] = {OURS: decoder_of(program), PEER: peer}
    error = cache(lambda name: divergence(decoders[name], prose[: _LONG + _JUDGED_STEPS], _LONG))
    prompts = {name: partial(each, prose[:_LONG], 0) for name, each in decoders.items()}
    yield Contest(f"{case}, a prompt of {_LONG:,}", prompts, error, DIVERGENCE, _LONG)
    steps = {name: partial(decode, x, prose, _LONG, _TIMED_STEPS) for name, x in decoders.items()}
    yield Contest(f"{case}, decoding after {_LONG:,}", steps, error, DIVERGENCE, _TIMED_STEPS)


def _answer(title: str, program: tw.Program, prompt: str) -> Contest:
    """Times `generate` with its speculative decoding, which the peer's interface does not offer."""
    answer = partial(_greedy, program, [prompt], _ANSWER_TOKENS)

    def error(_: str) -> float:
        (generation,) = answer()
        return _other_tokens([generation.prompt_tokens], [generation.tokens])

    return Contest(title, {OURS: answer}, error, _OTHER_TOKENS, _ANSWER_TOKENS)


def _greedy(program: tw.Program, prompts: Sequence[Any], count: int) -> list[tw.Generation]:
    return tw.generate_many(program, prompts, temperature=0, min_tokens=count, max_tokens=count)


def _other_tokens(prompts: Prompts, answers: Prompts) -> float:
    """Returns the share of the answers' tokens that are not eager's likeliest at their position."""
    differs = [
        eager_logits((*prompt, *answer[:-1]), len(prompt)).argmax(-1).numpy() != answer
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    return float(np.concatenate(differs).mean())
