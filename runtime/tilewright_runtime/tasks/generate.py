"""`generate`: a prompt in, and a stream of text out."""

import warnings
from collections import deque
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright_runtime.errors import Error, UsageError
from tilewright_runtime.program import Program
from tilewright_runtime.tasks.common import TruncationWarning
from tilewright_runtime.tasks.phases import phase
from tilewright_runtime.tasks.table import require_task
from tilewright_runtime.tasks.text.answer import Answer, StopReason
from tilewright_runtime.tasks.text.beams import search
from tilewright_runtime.tasks.text.model import Prompt, model_of
from tilewright_runtime.tasks.text.requests import Request, Strategy
from tilewright_runtime.tasks.text.rules import Rules
from tilewright_runtime.tasks.text.sampling import Sampler, sample
from tilewright_runtime.tasks.text.settings import Settings, listed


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
    source_language: str | None = None,
    target_language: str | None = None,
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
        beams: Searches with so many beams in place of sampling (1).
        length_penalty: A beam's score is divided by its length to this power (1).
        seed: Makes the samples repeatable.
        system: A system message to put first.
        raw: Continues the text as it is, without the chat template.
        template_variables: For the chat template, such as `tools` or `enable_thinking`.
        source_language: The code of the prompt's language, for a translator such as NLLB.
        target_language: The code of the language that such a model is to write.

    Raises:
        UsageError: The program is no language model, or the prompt or an option is wrong.
    """
    require_task(program, "generate")
    variables = {} if template_variables is None else template_variables
    if not isinstance(variables, Mapping) or "messages" in variables:
        raise UsageError("template_variables must be a dict, and the messages are the prompt")
    if raw not in (True, False, None):
        raise UsageError(f"raw must be true or false, got {raw!r:.40}")
    if not isinstance(system, str | None):
        raise UsageError(f"system must be a text, got {system!r:.40}")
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
    settings = _settled(replace(model.description.defaults, **chosen), chosen)
    with phase("tokenizing"):
        tokens, is_chat = model.encode(prompt, system, raw, variables)
    start, languages = model.description.start_tokens, model.description.languages.values()
    if source_language is not None:
        source = model.language_token(source_language, "source language")
        if not isinstance(prompt, str):
            raise UsageError("a source language needs a text; token ids carry their own")
        tokens[-1 if tokens[-1] in languages else 0] = source
    if target_language is not None:
        target = model.language_token(target_language, "target language")
        # The first mBART starts from its language. The others get theirs as the first new token.
        if start[0] in languages:
            start = [target]
        else:
            settings = replace(settings, forced_first=target)
    continued = () if is_chat or start else tokens
    has_own_limit = max_tokens is not None
    return Generation(program, tokens, settings, start, seed, continued, has_own_limit)


def run_example(program: Program, prompt: Prompt) -> None:
    with warnings.catch_warnings(action="ignore", category=TruncationWarning):
        deque(generate(program, prompt, temperature=0).token_ids(), maxlen=0)


def _settled(settings: Settings, chosen: Container[str]) -> Settings:
    """Checks that a call's settings go together, and that we can follow them all.

    Beams do not sample or stop at a text. A keyword for that overrides a checkpoint's beams.
    """
    unfollowed = {k: x for k, x in settings.unfollowed_in_sampling.items() if k not in chosen}
    if settings.temperature and unfollowed:
        raise UsageError(
            f"the checkpoint samples with {listed(unfollowed)}, which Tilewright cannot follow; "
            "keep the temperature at 0, or remove that in a copy of its folder and compile again"
        )
    asks = {"temperature": settings.temperature > 0, "stop": bool(settings.stop)}
    conflict = next((name for name, is_on in asks.items() if is_on and name in chosen), None)
    if settings.beams > 1 and conflict and "beams" in chosen:
        raise UsageError(f"a search with beams takes no {conflict}; leave out one of the two")
    return replace(settings, beams=1) if conflict else settings


def _answering(answer: Answer, start: list[int], sampler: Sampler) -> Strategy[None]:
    """Fills the answer: token by token, or all at once when a beam search has ended."""
    if answer.rules.settings.beams > 1:
        tokens, _ = yield from search(start, answer.rules)
        any(map(answer.add, tokens))
    else:
        yield from sample(start, answer.rules, sampler, answer.add)


class Generation:
    """An iterator over the pieces of the generated text."""

    def __init__(
        self,
        program: Program,
        prompt: list[int],
        settings: Settings,
        start: Sequence[int] = (),
        seed: int | None = None,
        continued: Sequence[int] = (),
        has_own_limit: bool = True,
    ) -> None:
        """Prepares the request, but does not queue it yet.

        `start` has the first tokens of a decoder whose encoder reads the prompt. `continued` has
        the tokens whose text the answer continues, if it does.
        """
        self.prompt_tokens, self._program, self._model = prompt, program, model_of(program)
        self._continued, self._has_own_limit, self._given = continued, has_own_limit, 0
        description, source = self._model.description, None
        if description.convention.source_arguments:
            source = np.array([prompt], np.int64)
        first = list(start or prompt)
        fewest, asked = settings.token_range(len(first))
        most = min(asked, description.context + 1 - len(first))
        rules = Rules(settings, description.end_tokens, len(first), fewest, most)
        self._answer = answer = Answer(rules, asked)
        strategy = _answering(answer, first, Sampler(settings, seed))
        longest = len(first) + most - 1 if settings.beams == 1 else 0
        self._request = Request(strategy, settings.beams, source, longest, answer.is_ahead)
        if settings.stop:
            self._start_text()

    @staticmethod
    def refused(program: Program, error: Error) -> "Generation":
        """Returns a failed generation, which stands for a wrong request among others."""
        generation = Generation(program, [], Settings())
        generation._request.fail(error)
        return generation

    @property
    def tokens(self) -> list[int]:
        """The tokens generated so far, without an end token."""
        return self._answer.tokens

    @property
    def stop_reason(self) -> StopReason | None:
        return "error" if self.error else self._answer.stop_reason

    @property
    def is_cut_by_default(self) -> bool:
        """Whether the answer has ended at a limit of tokens that the caller did not choose."""
        return self.stop_reason == "max_tokens" and not self._has_own_limit

    @property
    def error(self) -> Error | None:
        """What iterating raises, if the reason is "error"."""
        return self._request.error

    @property
    def reused_tokens(self) -> int:
        """The number of the prompt's tokens that the cache already held."""
        return self._request.reused_tokens

    @property
    def guessed_tokens(self) -> int:
        """The number of draft tokens that were accepted, and so took no step of their own."""
        return self._request.accepted_drafts

    @property
    def prompt_seconds(self) -> float:
        return self._request.prompt_seconds

    @property
    def steps(self) -> int:
        """The calls after the prompt's, which `decoding_seconds` covers along with sampling."""
        return self._request.steps

    @property
    def decoding_seconds(self) -> float:
        return self._request.decoding_seconds

    def __iter__(self) -> "Generation":
        return self

    def __next__(self) -> str:
        answer = self._answer
        if answer.text is None and self.error is None:
            self._start_text()
        while True:
            is_over = self.stop_reason is not None
            try:
                if answer.text and (piece := answer.take_text(is_over)):
                    return piece
            except BaseException:
                self._request.interrupt()
                raise
            if is_over:
                self._finish()
                raise StopIteration
            advance([self])

    def token_ids(self) -> Iterator[int]:
        """Yields the tokens in place of their text. Without stop texts, it needs no tokenizer."""
        return iter(self._next_token, None)  # a generator would end at the first Ctrl-C

    def _start_text(self) -> None:
        stop = self._answer.rules.settings.stop
        self._answer.text = self._model.codec.stream(self._continued, stop)

    def _next_token(self) -> int | None:
        while self.stop_reason is None and self._given == len(self.tokens):
            advance([self])
        if self._given == len(self.tokens):
            self._finish()
            return None
        token = self.tokens[self._given]
        self._answer.read = self._given = self._given + 1
        return token

    def _finish(self) -> None:
        """Tells the reader who has reached the end if that is not the end of the answer."""
        if self.error:
            raise self.error
        if self.is_cut_by_default:
            notice = f"the answer was cut at the default of {len(self.tokens)} tokens"
            warnings.warn(f"{notice}; pass a larger max_tokens", TruncationWarning, stacklevel=3)


def advance(generations: Sequence[Generation], is_paced: bool = True) -> None:
    """Takes a step for unfinished generations of one program. Unpaced, they need no reader."""
    for each in generations:
        each._answer.is_paced = is_paced
    first = generations[0]
    first._model.scheduler.advance(first._program, [each._request for each in generations])
