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

# The line appears only after this long, so that a short compilation prints nothing.
_DELAY_SECONDS = 1.0
_REFRESH_SECONDS = 0.25

_entered: ContextVar[list[tuple[str, str]] | None] = ContextVar("progress", default=None)
# If several compilations run at once, the first to take this lock shows its progress.
_terminal = threading.Lock()


class Line(tqdm):
    """A line of a terminal that is rewritten in place, and cleared when it is closed."""

    monitor_interval = 0

    def __init__(self, descriptor: int, delay: float = 0) -> None:
        # Write to the descriptor directly, since `sys.stderr` is redirected while a model is
        # traced.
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


# tqdm's default lock would start a process to watch its semaphore.
Line.set_lock(threading.RLock())


def terminal_descriptor() -> int | None:
    """Returns the file descriptor of standard error if that is a terminal, and otherwise None."""
    try:
        return sys.stderr.fileno() if sys.stderr.isatty() else None
    except (AttributeError, OSError, ValueError):  # stderr is None, replaced or closed
        return None


@contextlib.contextmanager
def shown(stages: Sequence[str], options: Options) -> Iterator[None]:
    """Shows the current stage and the elapsed time while the block runs. Shows nothing if standard
    error is not a terminal, or if IR is printed to it."""
    descriptor = terminal_descriptor()
    is_printing = options.print_after_all or options.print_after
    if descriptor is None or is_printing or not _terminal.acquire(blocking=False):
        yield
        return
    entered, done, start = [(stages[0], "")], threading.Event(), time.monotonic()

    def draw() -> None:
        """Redraws the line. It runs on a thread, so that the clock advances during a long pass."""
        with Line(descriptor, _DELAY_SECONDS) as line:
            while not done.wait(_REFRESH_SECONDS):
                (stage, detail), seconds = entered[-1], time.monotonic() - start
                position = f"{stages.index(stage) + 1} of {len(stages)}"
                line.show(f"tilewright: {stage} ({position}), {detail}{seconds:.0f} s")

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
    """Yields a function with which a long pass adds its own text to the line. Stages that the pass
    runs inside the block, as in a nested compilation, are not shown."""
    entered = _entered.get() or [("", "")]
    stage, token = entered[-1][0], _entered.set(None)

    def show(text: str) -> None:
        entered[-1] = stage, text and f"{text}, "

    try:
        yield show
    finally:
        show("")
        _entered.reset(token)
