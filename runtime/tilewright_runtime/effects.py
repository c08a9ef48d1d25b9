"""What a call does besides returning results: it updates its arguments and the program's state."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright_runtime import tensors
from tilewright_runtime.errors import ArgumentError
from tilewright_runtime.routing import Runner
from tilewright_runtime.signature import Signature


class Effects:
    """Nothing is written until a call has succeeded, so a failure leaves everything whole."""

    def __init__(self, signature: Signature, initial_state: Callable[[], list[np.ndarray]]) -> None:
        self._signature, self._initial_state = signature, initial_state
        self._lock = threading.Lock()
        self.state: list[np.ndarray] | None = None
        """None until a call has changed it."""

    def reset(self) -> None:
        with self._lock:
            self.state = None

    def call(self, run: Runner, arguments: Sequence[Any]) -> list[Any]:
        signature, count = self._signature, len(arguments)
        for position in signature.updates:
            if position < count:
                self._check_writable(arguments, position)
        with self._lock:
            state = list(self.state or (self._initial_state() if signature.state else []))
            values = run([*arguments, *state])
            results = values[: len(signature.outputs)]
            for position, value in zip(signature.updates, values[len(results) :], strict=True):
                if position < count:
                    tensors.overwrite(arguments[position], value)
                else:
                    state[position - count] = value
            self.state = state
        for position, source in signature.repeats:
            results[position] = [*arguments, *results][source]
        return results

    def _check_writable(self, arguments: Sequence[Any], position: int) -> None:
        target = arguments[position]
        what = f"the program changes argument {position} ({self._signature.inputs[position].name})"
        if not tensors.is_writable(target):
            raise ArgumentError(f"{what}, which is read-only or broadcast; pass a copy")
        for other, argument in enumerate(arguments):
            if other != position and tensors.overlap(target, argument):
                raise ArgumentError(f"{what}, which shares memory with argument {other}")
