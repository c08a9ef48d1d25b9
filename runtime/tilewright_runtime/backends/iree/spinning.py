"""Keeps IREE's threads from taking two cores for as long as lavapipe is open.

They wait for either of two semaphores, which lavapipe can only do by spinning.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from tilewright_runtime.system.threads import read_or_empty

_THREADS = Path("/proc/self/task")
_LOWEST_PRIORITY = 19
# Any other new thread has gone to sleep in one of these samples.
_SAMPLES, _SECONDS_BETWEEN = 5, 0.005


@contextlib.contextmanager
def spinners_demoted() -> Iterator[None]:
    """Gives the lowest priority to the threads that start inside the block and never sleep."""
    before = set(_THREADS.glob("*"))
    yield
    spinning = set(_THREADS.glob("*")) - before
    for _ in range(_SAMPLES):
        time.sleep(_SECONDS_BETWEEN)
        spinning = {each for each in spinning if "State:\tR" in read_or_empty(each / "status")}
    for thread in spinning:
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, int(thread.name), _LOWEST_PRIORITY)
