"""One line on a terminal that says how far a compilation has come."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from tilewright.core.options import Options

# A wait that is shorter than this needs no explanation.
_DELAY_SECONDS = 1.0
_REFRESH_SECONDS = 0.25

_current: ContextVar["_Line | None"] = ContextVar("progress", default=None)
# Of compilations that run at once, the first has the line.
_terminal = threading.Lock()


@contextlib.contextmanager
def shown(stages: Sequence[str], options: Options) -> Iterator[None]:
    """Unless standard error is no terminal, or IR is printed to it."""
    descriptor = _terminal_descriptor()
    is_printing = options.print_after_all or options.print_after
    if descriptor is None or is_printing or not _terminal.acquire(blocking=False):
        yield
        return
    line = _Line(descriptor, stages)
    token = _current.set(line)
    try:
        with line:
            yield
    finally:
        _current.reset(token)
        _terminal.release()


def enter(stage: str) -> None:
    if line := _current.get():
        line.stage = stage


def _terminal_descriptor() -> int | None:
    """The descriptor and not the stream, since tracing redirects `sys.stderr`."""
    try:
        return sys.stderr.fileno() if sys.stderr.isatty() else None
    except (AttributeError, OSError, ValueError):  # it is None, a stand-in or closed
        return None


class _Line:
    """A thread draws it, so that the seconds go on while one pass or IREE runs."""

    def __init__(self, descriptor: int, stages: Sequence[str]) -> None:
        self._descriptor, self._stages, self.stage = descriptor, stages, stages[0]
        self._start, self._width = time.monotonic(), 0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tilewright-progress", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_error: object) -> None:
        self._done.set()
        self._thread.join()

    def _run(self) -> None:
        self._done.wait(_DELAY_SECONDS)
        with contextlib.suppress(OSError):  # the terminal has hung up
            while not self._done.is_set():
                stage, seconds = self.stage, time.monotonic() - self._start
                place = f"{self._stages.index(stage) + 1} of {len(self._stages)}"
                self._draw(f"tilewright: {stage} ({place}), {seconds:.0f} s")
                self._done.wait(_REFRESH_SECONDS)
            if self._width:
                self._draw("")

    def _draw(self, text: str) -> None:
        """Leaves the cursor at the start, so that other output overwrites the line."""
        if self._is_in_background():
            return
        # A line that wraps cannot be rewritten. A terminal of unknown size reports 0.
        columns = os.get_terminal_size(self._descriptor).columns or 80
        os.write(self._descriptor, f"\r{text.ljust(self._width)[: columns - 1]}\r".encode())
        self._width = len(text)

    def _is_in_background(self) -> bool:
        try:
            return os.tcgetpgrp(self._descriptor) != os.getpgrp()
        except OSError:  # it is not the controlling terminal
            return False
