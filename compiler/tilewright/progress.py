"""One line on a terminal that says how far a compilation or a search has come."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

from tqdm import tqdm

from tilewright.core.options import Options

# A wait that is shorter than this needs no explanation.
_DELAY_SECONDS = 1.0
_REFRESH_SECONDS = 0.25

_entered: ContextVar[list[tuple[str, str]] | None] = ContextVar("progress", default=None)
# Of compilations that run at once, the first has the line.
_terminal = threading.Lock()


class Line(tqdm):
    """It is rewritten in place, and cleared when it is closed."""

    monitor_interval = 0

    def __init__(self, descriptor: int, delay: float = 0) -> None:
        # A file of its own, since tracing redirects `sys.stderr`.
        terminal = open(descriptor, "w", closefd=False)  # noqa: SIM115
        layout = {"bar_format": "{desc}", "leave": False, "dynamic_ncols": True}
        super().__init__(file=terminal, delay=delay, mininterval=0, miniters=0, **layout)

    def show(self, text: str) -> None:
        self.set_description_str(text, refresh=False)
        if not self._is_in_background():
            self.update(0)

    def _is_in_background(self) -> bool:
        try:
            return os.tcgetpgrp(self.fp.fileno()) != os.getpgrp()
        except OSError:  # it is not the controlling terminal
            return False


Line.set_lock(threading.RLock())  # tqdm's own would start a process to watch its semaphore


def terminal_descriptor() -> int | None:
    """That of standard error, if it is a terminal."""
    try:
        return sys.stderr.fileno() if sys.stderr.isatty() else None
    except (AttributeError, OSError, ValueError):  # it is None, a stand-in or closed
        return None


@contextlib.contextmanager
def shown(stages: Sequence[str], options: Options) -> Iterator[None]:
    """Unless standard error is no terminal, or IR is printed to it."""
    descriptor = terminal_descriptor()
    is_printing = options.print_after_all or options.print_after
    if descriptor is None or is_printing or not _terminal.acquire(blocking=False):
        yield
        return
    entered, done, start = [(stages[0], "")], threading.Event(), time.monotonic()

    def draw() -> None:
        """On a thread, so that the seconds go on while one pass or IREE runs."""
        with Line(descriptor, _DELAY_SECONDS) as line:
            while not done.wait(_REFRESH_SECONDS):
                (stage, detail), seconds = entered[-1], time.monotonic() - start
                place = f"{stages.index(stage) + 1} of {len(stages)}"
                line.show(f"tilewright: {stage} ({place}), {detail}{seconds:.0f} s")

    token = _entered.set(entered)
    (thread := threading.Thread(target=draw, name="tilewright-progress", daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        _entered.reset(token)
        _terminal.release()


def enter(stage: str) -> None:
    if entered := _entered.get():
        entered.append((stage, ""))


@contextlib.contextmanager
def within_stage() -> Iterator[Callable[[str], None]]:
    """For a long step. The line shows what it passes to the function, and no stage that it runs."""
    entered = _entered.get() or [("", "")]
    stage, token = entered[-1][0], _entered.set(None)

    def show(text: str) -> None:
        entered[-1] = stage, text and f"{text}, "

    try:
        yield show
    finally:
        show("")
        _entered.reset(token)
