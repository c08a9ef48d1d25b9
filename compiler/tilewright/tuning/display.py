"""Says on standard error how the search is going."""

import shutil
import sys
import time

from tilewright_runtime.text import figure

# Without a terminal, lines pile up.
_LINE_SECONDS = 2.0


class Display:
    def __init__(self, deadline: float, is_on: bool) -> None:
        self._deadline, self._is_on, self._shown_at, self._width = (
            deadline,
            is_on,
            -_LINE_SECONDS,
            0,
        )

    def trial(self, task: str, workload: str, current: float | str, best: float) -> None:
        """`current` is a speed in GFLOP/s, or why there is none."""
        now = figure(current) if isinstance(current, float) else current
        self._show(f"task {task}: {now}, best {figure(best)} GFLOP/s", workload, is_passing=True)

    def step(self, text: str) -> None:
        self._show(text)
        self._shown_at = -_LINE_SECONDS

    def clear(self) -> None:
        if self._width:
            print(f"\r{' ' * self._width}\r", end="", file=sys.stderr, flush=True)
            self._width = 0

    def _show(self, text: str, last: str = "", is_passing: bool = False) -> None:
        if not self._is_on or sys.stderr is None:
            return
        now = time.monotonic()
        line = f"{text}; {max(0, self._deadline - now):.0f} s left{last and f'; {last}'}"
        if sys.stderr.isatty():  # a line that wraps cannot be rewritten
            line = line.ljust(self._width)[: shutil.get_terminal_size().columns - 1]
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
            self._width = len(line)
        elif not is_passing or now >= self._shown_at + _LINE_SECONDS:
            print(line, file=sys.stderr, flush=True)
            self._shown_at = now
