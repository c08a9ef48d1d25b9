"""`generate`: a prompt in, and a stream of text out."""

import time
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from tilewright_runtime.errors import UsageError
from tilewright_runtime.language.model import Prompt, model_of
from tilewright_runtime.language.sampling import Sampler
from tilewright_runtime.program import Program

MAX_TOKENS, TEMPERATURE = 256, 0.7
# Bounds the memory of a call's intermediate results, and is enough rows to run at full speed.
_CHUNK = 512


def generate(
    program: Program,
    prompt: Prompt,
    *,
    max_tokens: int = MAX_TOKENS,
    temperature: float = TEMPERATURE,
    top_p: float = 1.0,
    seed: int | None = None,
    system: str | None = None,
    raw: bool = False,
) -> "Generation":
    """Checks the request at once. The model runs as the result is iterated.

    Args:
        program: A language model, compiled from an `hf:` source.
        prompt: A text, a list of chat messages, or token ids.
        max_tokens: The most tokens to generate.
        temperature: Divides the logits. 0 always takes the likeliest token.
        top_p: Samples among the fewest likeliest tokens whose probabilities add up to this.
        seed: Makes the samples repeatable.
        system: A system message to put first.
        raw: Continues the text as it is, without the chat template.

    Raises:
        UsageError: The program is no language model, or the prompt or an option is wrong.
    """
    if not isinstance(program, Program):
        raise UsageError(f"expected a program, as load(path) gives, got {type(program).__name__}")
    if not (isinstance(max_tokens, int | np.integer) and max_tokens > 0):
        raise UsageError(f"max_tokens must be a positive integer, got {max_tokens!r}")
    sampler = Sampler(temperature, top_p, seed)
    tokens, is_chat = model_of(program).encode(prompt, system, raw)
    return Generation(program, tokens, is_chat, sampler, max_tokens)


class Generation:
    """An iterator over the pieces of the generated text."""

    def __init__(
        self, program: Program, prompt: list[int], is_chat: bool, sampler: Sampler, max_tokens: int
    ) -> None:
        self.prompt_tokens = prompt
        self.tokens: list[int] = []
        """Those generated so far, without an end token."""
        self.stop_reason: Literal["end", "max_tokens", "context"] | None = None
        self.prompt_seconds = self.decoding_seconds = 0.0
        self.steps = 0
        """The calls after the prompt's, which `decoding_seconds` covers along with sampling."""
        self._program, self._model, self._is_chat = program, model_of(program), is_chat
        self._ids = self._run(sampler, max_tokens)
        self._pieces: Iterator[str] | None = None

    def __iter__(self) -> "Generation":
        return self

    def __next__(self) -> str:
        if self._pieces is None:
            continued = () if self._is_chat else self.prompt_tokens
            self._pieces = self._model.codec.stream(self._ids, continued)
        return next(self._pieces)

    def token_ids(self) -> Iterator[int]:
        """Yields the tokens in place of their text, which needs no tokenizer."""
        return self._ids

    def _run(self, sample: Sampler, max_tokens: int) -> Iterator[int]:
        description, prompt, turn = self._model.description, self.prompt_tokens, object()
        with self._model.lock:
            self._model.owner = turn
            self._program.reset()
        start = time.perf_counter()
        for position in range(0, len(prompt), _CHUNK):
            logits = self._feed(prompt[position : position + _CHUNK], position, turn)
        token = sample(logits)
        self.prompt_seconds = time.perf_counter() - start
        while token not in description.end_tokens:
            position = len(prompt) + len(self.tokens)
            self.tokens.append(token)
            yield token
            if len(self.tokens) == max_tokens or position == description.context:
                self.stop_reason = "max_tokens" if len(self.tokens) == max_tokens else "context"
                return
            start = time.perf_counter()
            token = sample(self._feed([token], position, turn))
            self.decoding_seconds += time.perf_counter() - start
            self.steps += 1
        self.stop_reason = "end"

    def _feed(self, tokens: Sequence[int], position: int, turn: object) -> np.ndarray:
        positions = np.arange(position, position + len(tokens), dtype=np.int64)
        with self._model.lock:
            if self._model.owner is not turn:
                raise UsageError(
                    "a later generation has taken over the program's cache; finish one before "
                    "starting the next, or load the file once for each"
                )
            return self._program(np.array([tokens], np.int64), positions)[0]
