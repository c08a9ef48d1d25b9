"""Keeps a caller from preempting the worker that wakes it.

IREE's waiter spins until the worker has returned from waking it. When Linux hands the waiter that
worker's core, it spins for its whole time slice, which adds up to 4 ms to the call. A thread under
the batch policy preempts nobody when it wakes, and is otherwise scheduled like any other.
"""

import os
from collections.abc import Callable
from typing import Any


def wait_politely(call: Callable[..., None]) -> Callable[..., None]:
    """Wraps a call that waits for the worker pool. A policy that the user chose is left alone."""
    if not hasattr(os, "SCHED_BATCH"):
        return call
    no_priority = os.sched_param(0)

    def polite(*args: Any) -> None:
        try:
            if is_default := os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, no_priority)
        except OSError:  # a sandbox may refuse
            is_default = False
        try:
            call(*args)
        finally:
            if is_default:
                os.sched_setscheduler(0, os.SCHED_OTHER, no_priority)

    return polite
