"""Times the phases of a task, such as tokenizing and each entry point, while someone watches."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Times = dict[str, list[float]]
"""The seconds of each turn of each phase."""

_times: ContextVar[Times | None] = ContextVar("phases", default=None)
_UNWATCHED = nullcontext()


@contextmanager
def timed_phases() -> Iterator[Times]:
    token = _times.set(times := defaultdict[str, list[float]](list))
    try:
        yield times
    finally:
        _times.reset(token)


def phase(name: str) -> AbstractContextManager[None]:
    """Adds the time of the block to the named phase. Phases must not nest."""
    return _UNWATCHED if (times := _times.get()) is None else _timed(times, name)


@contextmanager
def _timed(times: Times, name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    times[name].append(time.perf_counter() - start)
