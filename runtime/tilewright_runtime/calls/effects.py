"""The effects of a call on its arguments, which are written back after it."""

from collections.abc import Sequence
from typing import Any

from tilewright_runtime import tensors
from tilewright_runtime.errors import ArgumentError
from tilewright_runtime.format.signature import Signature
from tilewright_runtime.gpus.tensor import DeviceTensor


class CannotWriteBack(ArgumentError):
    """An argument that the program changes is read-only, or shares its memory."""


class Effects:
    """Writes the new values of changed arguments back, and returns repeated tensors as such."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self.changed = signature.changed

    def check(self, arguments: Sequence[Any]) -> None:
        """Raises ArgumentError unless the changed arguments can be written."""
        try:
            for position in self.changed:
                self._check_writable(arguments, position)
        except Exception:
            self._signature.check(arguments)  # a wrong count or type is the better explanation
            raise

    def apply(self, arguments: Sequence[Any], results: list[Any]) -> list[Any]:
        """Takes a call's outputs and new values of arguments, and returns the outputs alone."""
        if self.changed:
            count = len(self._signature.outputs)
            results, updates = results[:count], results[count:]
            try:
                self._write(arguments, updates)
            except BaseException:
                # Ctrl-C must not leave some arguments new and others old.
                self._write(arguments, updates)
                raise
        for position, source in self._signature.repeats:
            same = [*arguments, *results][source]
            if isinstance(same, DeviceTensor) == isinstance(results[position], DeviceTensor):
                results[position] = same
        return results

    def _write(self, arguments: Sequence[Any], updates: Sequence[Any]) -> None:
        for position, value in zip(self.changed, updates, strict=True):
            if isinstance(value, DeviceTensor):
                arguments[position].view = value.view
            else:
                tensors.overwrite(arguments[position], value)

    def _check_writable(self, arguments: Sequence[Any], position: int) -> None:
        target = arguments[position]
        what = f"the program changes {self._signature.describe_argument(position)}"
        if not isinstance(target, DeviceTensor) and not tensors.is_writable(target):
            raise CannotWriteBack(f"{what}, which is read-only or broadcast; pass a copy")
        for other, argument in enumerate(arguments):
            if other != position and _overlap(target, argument):
                raise CannotWriteBack(f"{what}, which shares memory with argument {other}")


def _overlap(a: Any, b: Any) -> bool:
    return a is b if isinstance(a, DeviceTensor) else tensors.overlap(a, b)
