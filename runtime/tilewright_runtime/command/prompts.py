"""`generate --prompts`: answers the prompts of a JSON Lines file."""

import json
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TextIO

from tilewright_runtime import Error, Generation, Program, UsageError
from tilewright_runtime.command import batches
from tilewright_runtime.language.many import finished


def answer_file(
    program: Program, source: Path, output: Path | None, options: Mapping[str, Any]
) -> None:
    """Writes a line for each prompt, in their order and as they are answered."""
    lines = batches.read_lines(source)
    if not lines:
        raise UsageError(f'{source} has no prompts; write one on each line, as in "Hello"')
    labels, requests = zip(*(_request(*each) for each in lines.items()), strict=True)
    generations, failures = finished(program, requests, options), 0
    with (
        _create(output) if output else nullcontext(sys.stdout) as file,
        batches.progress(len(lines), "prompt", "generate") as bar,
    ):
        for label, generation in zip(labels, generations, strict=True):
            if generation.error:
                failures += 1
                place = f"{source}:{label['line']}"
                batches.report("generate", "error", f"{place}: {generation.error}", bar)
            bar.write(json.dumps(label | _result(generation), ensure_ascii=not output), file)
            file.flush()
            bar.update()
    if failures:
        raise Error(f"{failures} of {len(lines)} prompts could not be answered")


def _create(path: Path) -> TextIO:
    """An id may hold half of a surrogate pair, which is then written as JSON's escape for it."""
    return path.open("w", encoding="utf-8", errors="backslashreplace")


def _request(number: int, line: str) -> tuple[dict[str, Any], Any]:
    """What tells its result from the others, and the request."""
    label: dict[str, Any] = {"line": number}
    try:
        request = json.loads(line)
    except (ValueError, RecursionError) as error:
        return label, UsageError(f"expected a line of JSON, such as a text in quotes: {error}")
    if isinstance(request, dict):
        label |= {"id": request.pop("id")} if "id" in request else {}
        if "prompt" not in request and "messages" in request:
            request["prompt"] = request.pop("messages")
    return label, request


def _result(generation: Generation) -> dict[str, Any]:
    if generation.error:
        return {"error": str(generation.error)}
    return {
        "text": "".join(generation),
        "stop_reason": generation.stop_reason,
        "prompt_tokens": len(generation.prompt_tokens),
        "tokens": len(generation.tokens),
    }
