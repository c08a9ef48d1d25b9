"""From what a user gives as calibration examples to the tensors of a program's calls."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tilewright_runtime import Error, UsageError
from tilewright_runtime.artifact import LANGUAGE
from tilewright_runtime.language.model import Model
from tilewright_runtime.signature import Signature
from tilewright_runtime.tensors import dense_array

# A longer text is cut into pieces, since all the activations of one call are in memory at once.
_PIECE_TOKENS = 512

Call = tuple[int, list[np.ndarray]]
"""The index of an example, and the tensors for `signature.inputs`."""


def calls(
    examples: Iterable[Any], signature: Signature, attachments: Mapping[str, bytes]
) -> Iterator[Call]:
    """Raises UsageError at the first example that does not fit, or if there is none."""
    model, index = Model(signature, attachments) if LANGUAGE in attachments else None, -1
    for index, example in enumerate(examples):
        try:
            found = _pieces(example, model) if model else [_tensors(example, signature)]
        except Error as error:
            raise UsageError(f"calibration example {index}: {error}") from error
        del example
        while found:
            yield index, found.pop(0)
    if index < 0:
        raise UsageError("the calibration set is empty; give at least one example")


def _tensors(example: Any, signature: Signature) -> list[np.ndarray]:
    """Copies, since a model may change its arguments."""
    args, kwargs = example if isinstance(example, tuple | list) else (example,), {}
    if isinstance(example, Mapping) and not _is_one_dict(signature):
        args, kwargs = (), dict(example)
    elif len(args) == 2 and isinstance(args[0], tuple) and signature.keywords:
        args, kwargs = args
    tensors = signature.flatten(args, kwargs)
    signature.check(tensors)
    arrays = [dense_array(x, spec.dtype).copy() for x, spec in zip(tensors, signature.inputs, strict=True)]
    for position, (spec, array) in enumerate(zip(signature.inputs, arrays, strict=True)):
        if (array != array).any():
            raise UsageError(f"argument {position} ({spec.name}) has a NaN")
    return arrays


def _is_one_dict(signature: Signature) -> bool:
    first, *others = signature.positional or [None]
    return isinstance(first, dict) and "dict" in first and not others and not signature.keywords


def _pieces(text: Any, model: Model) -> list[list[np.ndarray]]:
    tokens, _ = model.tokenize(text, None, isinstance(text, str), {})
    length = min(_PIECE_TOKENS, model.description.context)
    pieces = [tokens[start : start + length] for start in range(0, len(tokens), length)]
    return [[np.array([each], np.int64), np.arange(len(each))] for each in pieces]
