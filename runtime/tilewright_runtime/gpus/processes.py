"""Shares the open GPUs within a process, and keeps them from a forked child.

No driver survives a fork.
"""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from tilewright_runtime.errors import LoadError

_Opened = TypeVar("_Opened")

_has_used_gpu = _has_lost_gpus = False
_opened: dict[Hashable, Any] = {}
_opening = threading.Lock()


def has_lost_gpus() -> bool:
    """Tells whether this process was forked from one that had used a GPU."""
    return _has_lost_gpus


def claim_gpus() -> None:
    """Notes a use of a GPU, or raises LoadError in a forked child. Every use starts with this."""
    global _has_used_gpu
    if _has_lost_gpus:
        raise LoadError(
            "a GPU's driver does not survive a fork, and the parent process has used one; "
            "start workers with multiprocessing's method 'spawn'"
        )
    _has_used_gpu = True


def open_once(kind: Callable[..., _Opened], *arguments: Hashable) -> _Opened:
    """Returns the process's one `kind(*arguments)`, such as a GPU's memory."""
    claim_gpus()
    with _opening:
        if (kind, arguments) not in _opened:
            _opened[kind, arguments] = kind(*arguments)
        return _opened[kind, arguments]


def _after_fork() -> None:
    global _has_lost_gpus
    _has_lost_gpus = _has_used_gpu


os.register_at_fork(after_in_child=_after_fork)
