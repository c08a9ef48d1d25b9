"""`generate --prompts`: answers the prompts of a file of JSON."""

import inspect
import json
import math
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec

from tilewright_runtime import Error, Generation, Program, TruncationWarning, UsageError, generate
from tilewright_runtime.command.batches import progress, report
from tilewright_runtime.command.journal import open_journal
from tilewright_runtime.command.lines import read_lines
from tilewright_runtime.command.outputs import Kind, Output
from tilewright_runtime.tasks.generate_many import finished

ANSWERS = Kind("a file of answers", (".jsonl", ".json", ".ndjson"), rb'\{"line": ')
# The options that are numbers or truth values. A table that is saved as JSON may have 6.0 for 6.
_SCALARS = {
    name: each.annotation
    for name, each in inspect.signature(generate).parameters.items()
    if each.annotation in (bool, int | None, float | None)
}
# A first line of this form starts an array that goes on in the next line.
_OPEN_ARRAY = re.compile(r"\[(.*[{,])?\n")

_Labelled = tuple[dict[str, Any], Any]
"""The fields that identify a result, and its request or the error that stands for one."""


@dataclass(frozen=True)
class _Answer:
    text: str
    stop_reason: str | None
    prompt_tokens: int
    tokens: int


def answer_file(
    program: Program, source: Path, path: Path | None, options: Mapping[str, Any]
) -> None:
    """Writes a line for each prompt, in their order and as they are answered."""
    if not (requests := [_labelled(*each) for each in _values(source).items()]):
        raise UsageError(f'{source} has no prompts; write one on each line, as in "Hello"')

    def answer(pending: Iterable[_Labelled]) -> Iterator[Iterable[tuple[_Answer, bool]]]:
        return map(_answer, finished(program, (request for _, request in pending), options))

    failures, cut = 0, 0
    with (
        open_journal(path, program, options) as journal,
        Output(path, journal, "generate") if path else nullcontext() as output,
        progress(len(requests), "prompt", "generate") as bar,
    ):
        items = zip(requests, requests, strict=True)
        for (label, _), pieces in journal.resumed(items, answer, tuple[_Answer, bool]):
            try:
                ((result, is_cut),) = pieces
                record, cut = label | asdict(result), cut + is_cut
            except Error as error:
                record, failures = label | {"error": str(error)}, failures + 1
                report("generate", "error", f"{source}:{label['line']}: {error}", bar)
            if output:
                # An id may hold half of a surrogate pair, which then becomes JSON's escape for it.
                output.write(json.dumps(record, ensure_ascii=False) + "\n", "backslashreplace")
                output.has_failures = failures > 0
            else:
                bar.write(json.dumps(record), sys.stdout)
                sys.stdout.flush()
            bar.update()
    if cut:
        notice = f"{cut} of {len(requests)} answers were cut at the default limit of tokens"
        report("generate", "notice", f"{notice}; give a larger --max-tokens")
    if failures:
        raise Error(f"{failures} of {len(requests)} prompts could not be answered")


def _values(source: Path) -> dict[int, Any]:
    """Returns the JSON of each line by its number, or each element if the file is one array."""
    lines = dict(read_lines(source))
    try:
        whole = json.loads(text := "\n".join(lines.values()))
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and _OPEN_ARRAY.match(text):
            where = f"{source}:{list(lines)[error.lineno - 1]}"
            raise UsageError(f"{where}: the array is not valid JSON: {error.msg}") from error
        return {number: _parsed(line) for number, line in lines.items()}
    if isinstance(whole, list) and not _is_one_prompt(whole):
        return dict(enumerate(whole, 1))
    return {min(lines): whole}


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        return UsageError(f"expected a line of JSON, such as a text in quotes: {error}")


def _is_one_prompt(values: list[Any]) -> bool:
    """Tells whether a list starts with a token id or with a message, and so holds no prompts."""
    return any(isinstance(x, int) or (isinstance(x, dict) and "role" in x) for x in values[:1])


def _labelled(number: int, request: Any) -> _Labelled:
    """Splits off a request's label, and cleans the values that a table's export leaves.

    An empty cell, which is saved as null or NaN, counts as left out.
    """
    if not isinstance(request, dict):
        return {"line": number}, request
    label = {"line": number} | ({"id": request.pop("id")} if "id" in request else {})
    request = {
        name: x
        for name, x in request.items()
        if x is not None and not (isinstance(x, float) and math.isnan(x))
    }
    for name in request.keys() & _SCALARS.keys():
        with suppress(msgspec.ValidationError):  # `generate` names what is wrong with it
            request[name] = msgspec.convert(request[name], _SCALARS[name], strict=False)
    if "prompt" not in request and "messages" in request:
        request["prompt"] = request.pop("messages")
    return label, request


def _answer(generation: Generation) -> Iterator[tuple[_Answer, bool]]:
    """Yields the answer, and whether a default limit has cut it. Raises if there is none."""
    with warnings.catch_warnings(action="ignore", category=TruncationWarning):
        text = "".join(generation)
    counts = len(generation.prompt_tokens), len(generation.tokens)
    yield _Answer(text, generation.stop_reason, *counts), generation.is_cut_by_default
