"""The effects of a call on its arguments, which are written back after it."""

from collections.abc import Sequence
from typing import Any

from tilewright_runtime import tensors
from tilewright_runtime.errors import ArgumentError
from tilewright_runtime.format.signature import Signature
from tilewright_runtime.gpus.tensor import DeviceTensor


class CannotWriteBack(ArgumentError):
    """An argument that the program changes is read-only, or shares its memory."""


def check(signature: Signature, arguments: Sequence[Any]) -> None:
    """Raises ArgumentError unless the changed arguments can be written."""
    try:
        for position in signature.changed:
            _check_writable(signature, arguments, position)
    except Exception:
        signature.check(arguments)  # a wrong count or type is the better explanation
        raise


def apply(signature: Signature, arguments: Sequence[Any], results: list[Any]) -> list[Any]:
    """Writes changed arguments back, and returns the outputs, with repeated tensors as such."""
    if signature.changed:
        count = len(signature.outputs)
        results, updates = results[:count], results[count:]
        try:
            _write(signature, arguments, updates)
        except BaseException:
            # Ctrl-C must not leave some arguments new and others old.
            _write(signature, arguments, updates)
            raise
    for position, source in signature.repeats:
        same = [*arguments, *results][source]
        if isinstance(same, DeviceTensor) == isinstance(results[position], DeviceTensor):
            results[position] = same
    return results


def _write(signature: Signature, arguments: Sequence[Any], updates: Sequence[Any]) -> None:
    for position, value in zip(signature.changed, updates, strict=True):
        if isinstance(value, DeviceTensor):
            arguments[position].view = value.view
        else:
            tensors.overwrite(arguments[position], value)


def _check_writable(signature: Signature, arguments: Sequence[Any], position: int) -> None:
    is_ours = isinstance(target := arguments[position], DeviceTensor)
    what = f"the program changes {signature.describe_argument(position)}"
    if not is_ours and not tensors.is_writable(target):
        raise CannotWriteBack(f"{what}, which is read-only or broadcast; pass a copy")
    for other, each in enumerate(arguments):
        if other != position and (target is each if is_ours else tensors.overlap(target, each)):
            raise CannotWriteBack(f"{what}, which shares memory with argument {other}")
