"""`generate`: a prompt in, and a stream of text out."""

import time
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np

from tilewright_runtime.artifact import LANGUAGE
from tilewright_runtime.errors import Error, RunError, UsageError
from tilewright_runtime.language.beams import search
from tilewright_runtime.language.decoders import TreeDecoder
from tilewright_runtime.language.model import Model, Prompt, model_of
from tilewright_runtime.language.rules import Rules
from tilewright_runtime.language.sampling import Sampler
from tilewright_runtime.language.settings import Settings
from tilewright_runtime.language.stream import StopReason, Stream
from tilewright_runtime.phases import phase
from tilewright_runtime.program import Program
from tilewright_runtime.tasks import require_task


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
    beams: int | None = None,
    length_penalty: float | None = None,
    seed: int | None = None,
    system: str | None = None,
    raw: bool = False,
    template_variables: Mapping[str, Any] | None = None,
) -> "Generation":
    """Checks the request at once. The model runs as the result is iterated.

    A setting that is None is the checkpoint's, or else the one in brackets below.

    Args:
        program: A causal language model or an encoder-decoder, compiled from an `hf:` source.
        prompt: A text, a list of chat messages, or token ids.
        max_tokens: The most tokens to generate (256).
        min_tokens: Before so many, there is no end token, and no stop text counts (0).
        temperature: Divides the logits. 0 always takes the likeliest token (0.7).
        top_k: Samples among so many likeliest tokens, or among all for 0 (0).
        top_p: Samples among the fewest likeliest tokens whose probabilities add up to this (1).
        min_p: Leaves out tokens that are less likely than this share of the likeliest (0).
        repetition_penalty: Above 1, lowers the logits of the prompt's and the answer's tokens (1).
        stop: Texts that end the answer, and are left out of it.
        beams: For an encoder-decoder, searches with so many beams in place of sampling (1).
        length_penalty: A beam's score is divided by its length to this power (1).
        seed: Makes the samples repeatable.
        system: A system message to put first.
        raw: Continues the text as it is, without the chat template.
        template_variables: For the chat template, such as `tools` or `enable_thinking`.

    Raises:
        UsageError: The program is no language model, or the prompt or an option is wrong.
    """
    require_task(program, LANGUAGE)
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
        "beams": beams,
        "length_penalty": length_penalty,
    }
    model, chosen = model_of(program), {name: x for name, x in given.items() if x is not None}
    settings = _settled(replace(model.description.defaults, **chosen), chosen, model)
    with phase("tokenizing"):
        tokens, is_chat = model.encode(prompt, system, raw, variables)
    return Generation(program, tokens, is_chat, Sampler(settings, seed), settings)


def _settled(settings: Settings, chosen: Container[str], model: Model) -> Settings:
    """Beams do not sample or stop at a text. A keyword for that overrides a checkpoint's."""
    asks = {"temperature": settings.temperature > 0, "stop": bool(settings.stop)}
    conflict = next((name for name, is_on in asks.items() if is_on and name in chosen), None)
    if settings.beams > 1 and not model.description.start_tokens:
        raise UsageError("beams need an encoder-decoder, and this is a causal language model")
    if settings.beams > 1 and conflict and "beams" in chosen:
        raise UsageError(f"a search with beams takes no {conflict}; leave out one of the two")
    return replace(settings, beams=1) if conflict else settings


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
        self._program, self._model = program, model_of(program)
        description = self._model.description
        start = description.start_tokens or prompt
        self._continued = () if is_chat or description.start_tokens else prompt
        fewest, asked = settings.token_range(len(start))
        most = min(asked, description.context + 1 - len(start))
        rules = Rules(settings, description.end_tokens, len(start), fewest, most)
        self._stream = Stream(start, rules, sampler, asked)
        if settings.stop:
            self._start_text()
        self._ids, self._own_steps = self._yield_tokens(), self._encode_and_decode()

    @staticmethod
    def refused(program: Program, error: Error) -> "Generation":
        """Stands for a wrong request among others."""
        generation = Generation(program, [], False, Sampler(Settings(), None), Settings())
        generation._stream.fail(error)
        return generation

    @property
    def tokens(self) -> list[int]:
        """Those generated so far, without an end token."""
        return self._stream.tokens

    @property
    def stop_reason(self) -> StopReason | None:
        return self._stream.stop_reason

    @property
    def error(self) -> Error | None:
        """What iterating raises, if the reason is "error"."""
        return self._stream.error

    @property
    def reused_tokens(self) -> int:
        """Those of the prompt that the cache already held."""
        return self._stream.reused

    @property
    def guessed_tokens(self) -> int:
        """Those that were guessed right, and so took no step of their own."""
        return self._stream.guessed

    @property
    def prompt_seconds(self) -> float:
        return self._stream.prompt_seconds

    @property
    def steps(self) -> int:
        """The calls after the prompt's, which `decoding_seconds` covers along with sampling."""
        return self._stream.steps

    @property
    def decoding_seconds(self) -> float:
        return self._stream.decoding_seconds

    def __iter__(self) -> "Generation":
        return self

    def __next__(self) -> str:
        stream = self._stream
        if stream.text is None and stream.error is None:
            self._start_text()
        while not (piece := self._text_so_far(is_over := stream.stop_reason is not None)):
            if stream.error:
                raise stream.error
            if is_over:
                raise StopIteration
            advance([self])
        return piece

    def token_ids(self) -> Iterator[int]:
        """Yields the tokens in place of their text. Without stop texts, it needs no tokenizer."""
        return self._ids

    def _text_so_far(self, is_over: bool) -> str:
        return self._stream.take_text(is_over) if self._stream.text else ""

    def _start_text(self) -> None:
        stop = self._stream.rules.settings.stop
        self._stream.text = self._model.codec.stream(self._continued, stop)

    def _yield_tokens(self) -> Iterator[int]:
        stream, given = self._stream, 0
        while stream.stop_reason is None or given < len(stream.tokens):
            if given == len(stream.tokens):
                advance([self])
            else:
                stream.read = given = given + 1
                yield stream.tokens[given - 1]
        if stream.error:
            raise stream.error

    def _encode_and_decode(self) -> Iterator[None]:
        """An encoder-decoder's steps. A search with beams is one step."""
        stream, start = self._stream, time.perf_counter()
        decoder = TreeDecoder(self._program, self._model, np.array([self.prompt_tokens], np.int64))
        logits = decoder.feed(stream.sequence)
        if stream.rules.settings.beams > 1:
            stream.prompt_seconds = (middle := time.perf_counter()) - start
            found = search(decoder, logits, stream.sequence, stream.rules)
            stream.decoding_seconds = time.perf_counter() - middle
            stream.steps = decoder.length - len(stream.sequence)
            for token in takewhile(lambda _: stream.stop_reason is None, found):
                stream.add(token)
            yield
        while stream.stop_reason is None:
            is_decoding = bool(stream.tokens)
            stream.add(stream.choose(logits[0]))
            stream.count_step(time.perf_counter() - start, is_decoding)
            yield
            start, logits = time.perf_counter(), decoder.feed(stream.sequence[-1:])


def advance(generations: Sequence[Generation], is_paced: bool = True) -> None:
    """Takes a step for unfinished generations of one program. Unpaced, they need no reader."""
    first = generations[0]
    if (scheduler := first._model.scheduler) is None:
        try:
            next(first._own_steps)
        except StopIteration:
            first._stream.fail(RunError("the generation was interrupted; start it again"))
        except Error as error:
            first._stream.fail(error)
        return
    for each in generations:
        each._stream.is_paced = is_paced
        scheduler.enqueue(each._stream)
    scheduler.step(first._program)
