"""What each calibration example does with a program: one call, several, or a whole task."""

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
from tilewright.core.unit import Unit
from tilewright_runtime import Program, UsageError
from tilewright_runtime.format.signature import Signature, require_entry
from tilewright_runtime.tasks.table import find_task
from tilewright_runtime.tasks.text.model import Model

Session = tuple[int, Callable[[Program], object]]
"""The index of an example, and what it does after a reset."""

_Calls = Sequence[tuple[str, Sequence[np.ndarray]]]

_READERS = {"texts": read_lines, "sounds": sound_files}


def sessions(examples: Examples, unit: Unit) -> Iterator[Session]:
    task, signatures = find_task(unit.task), unit.signatures
    if task and task.examples in _READERS:
        read = _READERS[task.examples](examples) if isinstance(examples, Path) else examples
        run = task.module.run_example
        return converted(read, lambda each: [lambda program: run(program, each)])
    (name, signature), *others = signatures.items()
    if others:
        return _entry_sessions(examples, signatures)
    if task:
        calls = text_calls(examples, Model.of(signatures, unit.weights.attachments))
    else:
        calls = tensor_calls(examples, signature)
    # A generator would hold each example until the next one has been made.
    return map(lambda call: (call[0], partial(_call, [(name, call[1])])), calls)  # noqa: C417


def _entry_sessions(examples: Examples, signatures: Mapping[str, Signature]) -> Iterator[Session]:
    """Makes sessions of examples that are dicts or pairs: entry points, each with its call."""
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
