"""`generate`: a prompt in, and a stream of text out."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tilewright_runtime.errors import UsageError
from tilewright_runtime.language.model import Prompt, model_of
from tilewright_runtime.language.sampling import Sampler
from tilewright_runtime.language.settings import Settings
from tilewright_runtime.program import Program

if TYPE_CHECKING:
    from tilewright_runtime.language.text import TextStream

# Bounds the memory of a call's intermediate results, and is enough rows to run at full speed.
_CHUNK = 512


def generate(
    program: Program,
    prompt: Prompt,
    *,
    max_tokens: int | None = None,
    min_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    stop: str | Sequence[str] | None = None,
    seed: int | None = None,
    system: str | None = None,
    raw: bool = False,
    template_variables: Mapping[str, Any] | None = None,
) -> "Generation":
    """Checks the request at once. The model runs as the result is iterated.

    A setting that is None is the checkpoint's, or else the one in brackets below.

    Args:
        program: A language model, compiled from an `hf:` source.
        prompt: A text, a list of chat messages, or token ids.
        max_tokens: The most tokens to generate (256).
        min_tokens: Before so many, there is no end token, and no stop text counts (0).
        temperature: Divides the logits. 0 always takes the likeliest token (0.7).
        top_k: Samples among so many likeliest tokens, or among all for 0 (0).
        top_p: Samples among the fewest likeliest tokens whose probabilities add up to this (1).
        min_p: Leaves out tokens that are less likely than this share of the likeliest (0).
        repetition_penalty: Above 1, lowers the logits of the prompt's and the answer's tokens (1).
        stop: Texts that end the answer, and are left out of it.
        seed: Makes the samples repeatable.
        system: A system message to put first.
        raw: Continues the text as it is, without the chat template.
        template_variables: For the chat template, such as `tools` or `enable_thinking`.

    Raises:
        UsageError: The program is no language model, or the prompt or an option is wrong.
    """
    if not isinstance(program, Program):
        raise UsageError(f"expected a program, as load(path) gives, got {type(program).__name__}")
    variables = {} if template_variables is None else template_variables
    if not isinstance(variables, Mapping) or "messages" in variables:
        raise UsageError("template_variables must be a dict, and the messages are the prompt")
    given: dict[str, Any] = {
        "max_tokens": max_tokens,
        "min_tokens": min_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "stop": stop,
    }
    model, chosen = model_of(program), {name: x for name, x in given.items() if x is not None}
    settings = replace(model.description.defaults, **chosen)
    tokens, is_chat = model.encode(prompt, system, raw, variables)
    return Generation(program, tokens, is_chat, Sampler(settings, seed, tokens), settings)


class Generation:
    """An iterator over the pieces of the generated text."""

    def __init__(
        self,
        program: Program,
        prompt: list[int],
        is_chat: bool,
        sampler: Sampler,
        settings: Settings,
    ) -> None:
        self.prompt_tokens = prompt
        self.tokens: list[int] = []
        """Those generated so far, without an end token."""
        self.stop_reason: Literal["end", "stop", "max_tokens", "context"] | None = None
        self.prompt_seconds = self.decoding_seconds = 0.0
        self.steps = 0
        """The calls after the prompt's, which `decoding_seconds` covers along with sampling."""
        self._program, self._model, self._is_chat = program, model_of(program), is_chat
        self._sampler, self._settings = sampler, settings
        self._fewest, self._most = settings.token_range(len(prompt))
        self._text = self._start_text() if settings.stop else None
        self._ids = self._run()

    def __iter__(self) -> "Generation":
        return self

    def __next__(self) -> str:
        self._text = text = self._text or self._start_text()
        for _ in self._ids:
            if piece := text.take():
                return piece
        if piece := text.take(is_last=True):
            return piece
        raise StopIteration

    def token_ids(self) -> Iterator[int]:
        """Yields the tokens in place of their text. Without stop texts, it needs no tokenizer."""
        return self._ids

    def _start_text(self) -> "TextStream":
        continued = () if self._is_chat else self.prompt_tokens
        return self._model.codec.stream(continued, self._settings.stop)

    def _run(self) -> Iterator[int]:
        description, prompt, turn = self._model.description, self.prompt_tokens, object()
        with self._model.lock:
            self._model.owner = turn
            self._program.reset()
        start = time.perf_counter()
        for position in range(0, len(prompt), _CHUNK):
            logits = self._feed(prompt[position : position + _CHUNK], position, turn)
        token = self._sample(logits)
        self.prompt_seconds = time.perf_counter() - start
        while token not in description.end_tokens:
            position = len(prompt) + len(self.tokens)
            self.tokens.append(token)
            if self._text:
                self._text.add(token, may_stop=len(self.tokens) > self._fewest)
            yield token
            if self._text and self._text.has_stopped:
                self.stop_reason = "stop"
                return
            if len(self.tokens) == self._most or position == description.context:
                self.stop_reason = "max_tokens" if len(self.tokens) == self._most else "context"
                return
            start = time.perf_counter()
            token = self._sample(self._feed([token], position, turn))
            self.decoding_seconds += time.perf_counter() - start
            self.steps += 1
        self.stop_reason = "end"

    def _sample(self, logits: np.ndarray) -> int:
        forbidden = [*self._settings.suppressed]
        if not self.tokens:
            forbidden += self._settings.suppressed_at_first
        if len(self.tokens) < self._fewest:
            forbidden += self._model.description.end_tokens
        return self._sampler(logits, forbidden)

    def _feed(self, tokens: Sequence[int], position: int, turn: object) -> np.ndarray:
        positions = np.arange(position, position + len(tokens), dtype=np.int64)
        with self._model.lock:
            if self._model.owner is not turn:
                raise UsageError(
                    "a later generation has taken over the program's cache; finish one before "
                    "starting the next, or load the file once for each"
                )
            return self._program(np.array([tokens], np.int64), positions)[0]
