"""Turns a user's calibration examples into the tensors of a program's calls."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tilewright.calibration.files import read_tensors, read_texts
from tilewright_runtime import Error, UsageError
from tilewright_runtime.format.signature import Signature
from tilewright_runtime.tasks.text.model import Model
from tilewright_runtime.tensors import dense_array

# A longer text is cut into chunks, since all the activations of one call are in memory at once.
_CHUNK_TOKENS = 512

Examples = Iterable[Any] | Path
Call = tuple[int, list[np.ndarray]]
"""The index of an example, and the tensors for `signature.inputs`."""
_Made = TypeVar("_Made")


def as_examples(given: Any) -> Examples:
    if isinstance(given, str | os.PathLike):
        if not os.path.exists(given):
            hint = "; pass texts in a list" if " " in str(given) else ""
            raise UsageError(f"calibration names no file or folder: {given!s:.80}{hint}")
        return Path(given)
    is_iterable = hasattr(given, "__iter__") or hasattr(given, "__getitem__")
    if not is_iterable or isinstance(given, bytes | Mapping) or hasattr(given, "dtype"):
        raise UsageError(
            "calibration takes a list or another iterable of examples, as in [(x,), (y,)], "
            f"got {type(given).__name__}"
        )
    return given


def tensor_calls(examples: Examples, signature: Signature) -> Iterator[Call]:
    """Yields each example's call. An example that does not fit, or none, is a UsageError."""
    if isinstance(examples, Path):
        return converted(read_tensors(examples, signature), lambda x: [_checked(x, signature)])
    return converted(examples, lambda x: [arguments_of(x, signature)])


def text_calls(examples: Examples, model: Model) -> Iterator[Call]:
    """Yields the prompts for examples that are texts, lists of messages, or token ids."""

    def chunks(text: Any) -> list[list[np.ndarray]]:
        tokens, _ = model.tokenize(text, None, isinstance(text, str), {})
        length = min(_CHUNK_TOKENS, model.description.context)
        parts = [tokens[start : start + length] for start in range(0, len(tokens), length)]
        return list(map(model.description.prompt_arguments, parts))

    return converted(read_texts(examples) if isinstance(examples, Path) else examples, chunks)


def converted(
    examples: Iterable[Any], convert: Callable[[Any], list[_Made]]
) -> Iterator[tuple[int, _Made]]:
    """Converts examples one by one. No name holds one, so it is freed before the next is made."""
    pending = iter(examples)
    for index in count():
        try:
            found = next(map(convert, pending), None)
        except Error as error:
            raise UsageError(f"calibration example {index}: {error}") from error
        if found is None and not index:
            raise UsageError("the calibration set is empty; give at least one example")
        if found is None:
            return
        while found:
            yield index, found.pop(0)


def arguments_of(example: Any, signature: Signature) -> list[np.ndarray]:
    return _checked(_flattened(example, signature), signature)


def _flattened(example: Any, signature: Signature) -> list[Any]:
    args, kwargs = example if isinstance(example, tuple | list) else (example,), {}
    if isinstance(example, Mapping) and not _takes_one_dict(signature):
        args, kwargs = (), dict(example)
    elif [*map(type, args)] == [tuple, dict] and (signature.keywords or not args[1]):
        args, kwargs = args
    return signature.flatten(args, kwargs)


def _takes_one_dict(signature: Signature) -> bool:
    first, *others = signature.positional or [None]
    return isinstance(first, dict) and "dict" in first and not others and not signature.keywords


def _checked(tensors: list[Any], signature: Signature) -> list[np.ndarray]:
    """Checks the arguments and copies them, since a model may change them."""
    signature.check(tensors)
    arrays = []
    for position, (spec, tensor) in enumerate(zip(signature.inputs, tensors, strict=True)):
        arrays.append(array := np.array(dense_array(tensor, spec.dtype)))
        if (array != array).any():
            raise UsageError(f"argument {position} ({spec.name}) has a NaN")
    return arrays
