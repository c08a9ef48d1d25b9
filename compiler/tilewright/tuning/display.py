"""Reports the search's progress on standard error."""

import sys
import time

from tilewright.progress import Line, terminal_descriptor
from tilewright_runtime.text import figure

# The least time between two reports of trials if there is no terminal, where each takes a new line.
_LINE_SECONDS = 2.0


class Display:
    def __init__(self, deadline: float, is_on: bool) -> None:
        self._deadline, self._is_on, self._shown_at = deadline, is_on, -_LINE_SECONDS
        descriptor = terminal_descriptor() if is_on else None
        self._line = None if descriptor is None else Line(descriptor)

    def trial(self, task: str, workload: str, current: float | str, best: float) -> None:
        """Reports a trial. `current` is its speed in GFLOP/s, or the way in which it failed."""
        now = figure(current) if isinstance(current, float) else current
        self._show(f"task {task}: {now}, best {figure(best)} GFLOP/s", workload, is_passing=True)

    def step(self, text: str) -> None:
        self._show(text)
        self._shown_at = -_LINE_SECONDS

    def clear(self) -> None:
        if self._line is not None:
            self._line.close()

    def _show(self, text: str, last: str = "", is_passing: bool = False) -> None:
        if not self._is_on or sys.stderr is None:
            return
        now = time.monotonic()
        line = f"{text}; {max(0, self._deadline - now):.0f} s left{last and f'; {last}'}"
        if self._line is not None:
            self._line.show(line)
        elif not is_passing or now >= self._shown_at + _LINE_SECONDS:
            print(line, file=sys.stderr, flush=True)
            self._shown_at = now
