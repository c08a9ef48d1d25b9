"""Locks that neither a signal handler nor a forked child waits on for ever.

Python runs a handler on the main thread, in the middle of whatever that thread was doing. A plain
lock would then wait for ever, and a reentrant one would let the handler see half-finished work.
A forked child has only the thread that forked, so no other is left to release what it held.
"""

import os
import threading
import weakref
from typing import Any

from tilewright_runtime.errors import UsageError

_freed_by_fork: "weakref.WeakSet[Any]" = weakref.WeakSet()


def fork_safe_lock() -> Any:
    """Returns an `RLock` that a forked child finds free, unless the thread that forked holds it."""
    _freed_by_fork.add(lock := threading.RLock())
    return lock


def exclusive(lock: Any) -> Any:
    """Returns an `RLock` for a `with` statement, unless this thread holds it already.

    A context manager in Python would not do, since Ctrl-C could come before it releases the lock.
    """
    if lock._is_owned():
        raise reentry_error()
    return lock


def reentry_error() -> UsageError:
    return UsageError(
        "this thread is already using the program, as when a signal handler interrupts a call; "
        "let the handler set a flag and use the program after the call, or load a second copy"
    )


def _free_after_fork() -> None:
    for lock in _freed_by_fork:
        if not lock._is_owned():
            lock._at_fork_reinit()


os.register_at_fork(after_in_child=_free_after_fork)
