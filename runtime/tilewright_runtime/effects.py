"""What a call does besides returning results: it updates its arguments and the program's state."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from tilewright_runtime import tensors
from tilewright_runtime.errors import ArgumentError
from tilewright_runtime.gpus.tensor import DeviceTensor
from tilewright_runtime.signature import Signature


class Effects:
    """A failed call leaves everything whole: it has written nothing, and nothing is taken over."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._changed = [at for at in signature.updates if at < len(signature.inputs)]

    def call(
        self,
        run: Callable[[Sequence[Any]], list[Any]],
        arguments: Sequence[Any],
        lock: threading.Lock,
    ) -> list[Any]:
        signature = self._signature
        if self._changed:
            signature.check(arguments)
        for position in self._changed:
            self._check_writable(arguments, position)
        with lock:
            values = run(arguments)
            results, updates = values[: len(signature.outputs)], values[len(signature.outputs) :]
            for position, value in zip(self._changed, updates, strict=True):
                if isinstance(value, DeviceTensor):
                    arguments[position].view = value.view
                else:
                    tensors.overwrite(arguments[position], value)
        for position, source in signature.repeats:
            same = [*arguments, *results][source]
            if isinstance(same, DeviceTensor) == isinstance(results[position], DeviceTensor):
                results[position] = same
        return results

    def _check_writable(self, arguments: Sequence[Any], position: int) -> None:
        target = arguments[position]
        what = f"the program changes argument {position} ({self._signature.inputs[position].name})"
        if not isinstance(target, DeviceTensor) and not tensors.is_writable(target):
            raise ArgumentError(f"{what}, which is read-only or broadcast; pass a copy")
        for other, argument in enumerate(arguments):
            if other != position and _overlap(target, argument):
                raise ArgumentError(f"{what}, which shares memory with argument {other}")


def _overlap(a: Any, b: Any) -> bool:
    return a is b if isinstance(a, DeviceTensor) else tensors.overlap(a, b)
