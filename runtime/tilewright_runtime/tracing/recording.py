"""Turns tracing on, for the calls of one thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tilewright_runtime.tracing.events import Trace
from tilewright_runtime.tracing.log import Recorder

RECORDER = ContextVar[Recorder | None]("recorder", default=None)


@contextmanager
def trace() -> Iterator[Trace]:
    """Records the loads and the calls that this thread makes inside the block."""
    recorder = Recorder()
    token = RECORDER.set(recorder)
    try:
        yield recorder.trace
    finally:
        RECORDER.reset(token)
