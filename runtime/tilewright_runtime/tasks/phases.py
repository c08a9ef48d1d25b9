"""Times the phases of a task, such as tokenizing and each entry point, while someone watches."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Times = dict[str, list[float]]
"""The seconds of each turn of each phase."""

_times: ContextVar[Times | None] = ContextVar("phases", default=None)


@contextmanager
def timed_phases() -> Iterator[Times]:
    token = _times.set(times := defaultdict[str, list[float]](list))
    try:
        yield times
    finally:
        _times.reset(token)


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Adds the time of the block to the named phase. Phases must not nest."""
    start = time.perf_counter()
    yield
    if (times := _times.get()) is not None:
        times[name].append(time.perf_counter() - start)
