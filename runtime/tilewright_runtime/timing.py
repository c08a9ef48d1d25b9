"""Times whole calls, as a caller makes them."""

import time
from collections.abc import Sequence
from typing import Any

from tilewright_runtime.program import Program

_MOST_CALLS, _WARMING_CALLS = 1_000_000, 24


def warm_up(program: Program, tensors: Sequence[Any], seconds: float) -> None:
    """Starts the workers or a GPU's compiler, and fills the caches."""
    program.call_flat(tensors)
    time_calls(program, tensors, seconds / 4, 0, _WARMING_CALLS)


def time_calls(
    program: Program,
    tensors: Sequence[Any],
    seconds: float,
    least: int = 3,
    most: int = _MOST_CALLS,
) -> list[float]:
    """Calls for about `seconds`, within the limits on the count, and returns each call's time."""
    times, deadline = list[float](), time.perf_counter() + seconds
    while len(times) < least or (len(times) < most and time.perf_counter() < deadline):
        start = time.perf_counter()
        program.call_flat(tensors)
        times.append(time.perf_counter() - start)
    return times
