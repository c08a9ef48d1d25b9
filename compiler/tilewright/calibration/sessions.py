"""What each calibration example does with a program: one call, several, or a whole task."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.calibration.examples import (
    Examples,
    arguments_of,
    converted,
    tensor_calls,
    text_calls,
)
from tilewright.calibration.files import read_lines, sound_files
from tilewright_runtime import Program, TruncationWarning, UsageError, generate, transcribe
from tilewright_runtime.format.artifact import EMBEDDING, LANGUAGE, SPEECH
from tilewright_runtime.format.signature import Signature, require_entry
from tilewright_runtime.tasks.common import task_of
from tilewright_runtime.tasks.embed import embedder_of
from tilewright_runtime.tasks.text.model import Model

Session = tuple[int, Callable[[Program], object]]
"""The index of an example, and what it does after a reset."""

_Calls = Sequence[tuple[str, Sequence[np.ndarray]]]


def sessions(
    examples: Examples, signatures: Mapping[str, Signature], attachments: Mapping[str, bytes]
) -> Iterator[Session]:
    task, ((name, signature), *others) = task_of(attachments), signatures.items()
    if task == SPEECH:
        sounds = sound_files(examples) if isinstance(examples, Path) else examples
        return converted(sounds, lambda each: [partial(_transcribe, each)])
    if task == EMBEDDING or (task == LANGUAGE and others):
        texts = read_lines(examples) if isinstance(examples, Path) else examples
        return converted(texts, lambda x: [partial(_embed if task == EMBEDDING else _generate, x)])
    if others:
        return _entry_sessions(examples, signatures)
    if task == LANGUAGE:
        calls = text_calls(examples, Model.of(signature, attachments))
    else:
        calls = tensor_calls(examples, signature)
    # A generator would hold each example until the next one has been made.
    return map(lambda call: (call[0], partial(_call, [(name, call[1])])), calls)  # noqa: C417


def _entry_sessions(examples: Examples, signatures: Mapping[str, Signature]) -> Iterator[Session]:
    """Each example is a dict or a list of pairs: entry points, each with the example of a call."""
    advice = f"as in {{{next(iter(signatures))!r}: (x,)}}"

    def is_pair(each: object) -> bool:
        return isinstance(each, tuple) and len(each) == 2 and isinstance(each[0], str)

    def session(example: Any) -> list[Callable[[Program], object]]:
        pairs = list(example.items()) if isinstance(example, Mapping) else example
        if not isinstance(pairs, list) or not pairs or not all(map(is_pair, pairs)):
            raise UsageError(f"expected the entry points to call, each with its example, {advice}")
        for name, _ in pairs:
            require_entry(name, list(signatures))
        return [partial(_call, [(name, arguments_of(x, signatures[name])) for name, x in pairs])]

    if isinstance(examples, Path):
        raise UsageError(f"a file names no entry points; give a list of examples, {advice}")
    return converted(examples, session)


def _call(calls: _Calls, program: Program) -> None:
    for name, arguments in calls:
        program[name].call_flat(arguments)


def _generate(text: Any, program: Program) -> None:
    with warnings.catch_warnings(action="ignore", category=TruncationWarning):
        deque(generate(program, text, temperature=0).token_ids(), maxlen=0)


def _transcribe(sound: Any, program: Program) -> None:
    deque(transcribe(program, sound), maxlen=0)


def _embed(text: Any, program: Program) -> None:
    embedder_of(program).vectors(program, [text])
