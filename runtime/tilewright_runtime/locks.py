"""Takes a lock that a signal handler may find in the hands of its own thread.

Python runs a handler on the main thread, in the middle of whatever that thread was doing. A plain
lock would then wait for ever, and a reentrant one would let the handler see half-finished work.
"""

from typing import Any

from tilewright_runtime.errors import UsageError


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
