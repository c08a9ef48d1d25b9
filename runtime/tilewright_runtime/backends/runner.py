"""The interface that every back end implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tilewright_runtime.backends.limits import check_call
from tilewright_runtime.dtypes import DType
from tilewright_runtime.errors import RunError
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.gpus.tensor import DeviceTensor
from tilewright_runtime.tracing.log import EventLog

FAILED_CALL = "the call failed: "
"""The start of the message of every failure inside a program."""

DirectCall = Callable[[tuple[Any, ...]], list[Any] | None]
"""A built-in function that runs a call, or returns None if the call needs Python's help."""

# Bounds the memory of a server whose shapes never repeat.
_MAX_CHECKED = 1024


class Runner(ABC):
    """One loaded copy of a program, with its state. Its caller makes one call at a time."""

    is_inside_direct_call: Callable[[], int] | None = None
    """A function that tells whether its thread is inside a call that `direct_call` handed out."""

    def __init__(self, artifact: Artifact) -> None:
        self._manifest, self._views = artifact.manifest, artifact.manifest.by_entry()
        self._checked = set[Hashable]()

    @abstractmethod
    def run(
        self, entry: str, arguments: Sequence[Any], log: EventLog | None, keep: bool
    ) -> list[Any]:
        """Checks and runs a call. Returns the outputs, then the new values of changed arguments.

        With `keep`, the outputs stay on the GPU as `DeviceTensor`s. Without it, they are on
        PyTorch's `cuda` device if any argument is. A new value is where its argument is.
        """

    @abstractmethod
    def wrote_nothing(self, error: RunError) -> bool:
        """Tells whether the call that has just raised this error has surely not written state."""

    @abstractmethod
    def reset(self) -> None:
        """Restores the state's first values."""

    @abstractmethod
    def save(self) -> list[np.ndarray]:
        """Returns a copy of each part of the state."""

    @abstractmethod
    def write(self, position: int, values: np.ndarray) -> None:
        """Overwrites one part of the state."""

    def upload(self, tensor: Any, dtype: DType) -> DeviceTensor:
        """Copies a tensor to the program's GPU. Only a program that has a GPU is asked."""
        raise NotImplementedError

    def direct_call(self, entry: str) -> DirectCall | None:
        """Returns a function that runs an entry point with no Python around it, if there is one."""
        return None

    def set_threads(self, threads: int) -> None:  # noqa: B027
        """Changes the number of threads, in a back end that can do so once it has started."""

    def after_fork(self) -> None:  # noqa: B027
        """Makes the runner usable in a forked child, which has none of its parent's threads."""

    def _check_once(self, entry: str, arguments: Sequence[Any]) -> None:
        """Runs `check_call`, unless these shapes and dtypes have passed it before."""
        try:
            key = entry, tuple([(each.shape, each.dtype) for each in arguments])
        except (AttributeError, TypeError, RuntimeError):
            key = None
        if key is None or key not in self._checked:
            check_call(self._views[entry].signature, arguments)
            if len(self._checked) >= _MAX_CHECKED:
                self._checked.clear()
            self._checked.add(key)

    def _precedes_writes(self, is_failed_check: bool) -> bool:
        """Tells from the manifest whether a failure during a call has left the state alone.

        State that is not written in place is replaced last. A failed check turns off the writes in
        place, unless the state is only a cache, whose write may come before the check.
        """
        is_gated = is_failed_check and not self._manifest.state_is_cache
        return is_gated or not any(each.signature.in_place for each in self._views.values())
