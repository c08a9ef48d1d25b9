"""`generate_many`: several prompts in, and their answers out, in order."""

import inspect
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from tilewright_runtime.errors import UsageError
from tilewright_runtime.program import Program
from tilewright_runtime.tasks.common import TruncationWarning
from tilewright_runtime.tasks.generate import Generation, advance, generate
from tilewright_runtime.tasks.table import require_task
from tilewright_runtime.tasks.text.model import Prompt, model_of

Request = Prompt | Mapping[str, Any]

_OPTIONS = list(inspect.signature(generate).parameters)[2:]


def generate_many(program: Program, prompts: Iterable[Request], **options: Any) -> list[Generation]:
    """Answers as many prompts at a time as the program has streams.

    Args:
        program: A causal language model or an encoder-decoder, compiled from an `hf:` source.
        prompts: Each is a prompt as for `generate`, or a dict of the `prompt` and its own options.
        options: The keywords of `generate`, for all the prompts.

    Returns:
        A finished `Generation` for each prompt. One that could not be answered, such as a prompt
        that is too long, has an `error`, which iterating over it raises.

    Raises:
        UsageError: The program is no language model, or one of the `options` is wrong.
    """
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise UsageError(f"expected a list of prompts, got {type(prompts).__name__}; see generate")
    answers = list(finished(program, prompts, options))
    if cut := sum(each.is_cut_by_default for each in answers):
        notice = f"{cut} of {len(answers)} answers were cut at the default limit of tokens"
        warnings.warn(f"{notice}; pass a larger max_tokens", TruncationWarning, stacklevel=2)
    return answers


def finished(
    program: Program, requests: Iterable[Request | UsageError], options: Mapping[str, Any]
) -> Iterator[Generation]:
    """Checks the options at once, and generates as it is iterated. An error is a wrong request."""
    require_task(program, "generate")
    _check_names(options)
    need_text = ("system", "template_variables", "source_language")
    generate(program, [0], **{name: x for name, x in options.items() if name not in need_text})
    if (language := options.get("source_language")) is not None:
        model_of(program).language_token(language, "source language")
    waiting = (_start(program, each, options) for each in requests)
    return _in_order(waiting, model_of(program).description.paging.streams)


def _in_order(waiting: Iterator[Generation], capacity: int) -> Iterator[Generation]:
    """Runs `capacity` generations at a time, and yields each once all before it are done too."""
    started, running = deque[Generation](), list[Generation]()
    while (new := list(islice(waiting, capacity - len(running)))) or running:
        started += new
        if running := [each for each in (*running, *new) if each.stop_reason is None]:
            advance(running, is_paced=False)
        running = [each for each in running if each.stop_reason is None]
        while started and started[0].stop_reason is not None:
            yield started.popleft()


def _start(program: Program, request: Any, options: Mapping[str, Any]) -> Generation:
    try:
        if isinstance(request, UsageError):
            raise request
        own = dict(request) if isinstance(request, Mapping) else {"prompt": request}
        if (prompt := own.pop("prompt", None)) is None:
            raise UsageError(f"expected a prompt, or a dict with one, got {request!r:.80}")
        _check_names(own)
        return generate(program, prompt, **{**options, **own})
    except UsageError as error:
        return Generation.refused(program, error)


def _check_names(options: Mapping[str, Any]) -> None:
    for name in (each for each in options if each not in _OPTIONS):
        raise UsageError(f"unknown option {name!r:.40}; the options are {', '.join(_OPTIONS)}")
