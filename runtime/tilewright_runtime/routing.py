"""Chooses between the calling thread and the worker pool, by timing the first calls of a shape.

Waking the pool costs 20 to 100 microseconds, and what it gains depends on the kernels and the
machine. Both routes compute the same bits, so the choice is left to measurement.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

Runner = Callable[[Sequence[Any]], list[Any]]

# A call that touches more than this starts on the pool, so that its first run is not slow.
_SMALL_BYTES = 1 << 20
# An inline call shorter than this cannot repay waking the pool, which is then never started.
_SURELY_INLINE_SECONDS = 60e-6
# A threaded call longer than this spends too little on waking the pool to gain from inlining.
_SURELY_THREADED_SECONDS = 1e-3
# The routes take turns, since the first calls run on cold caches and any may be disturbed.
_CALLS_PER_TURN, _TURNS = 4, 3

TRIAL_CALLS = 2 * _CALLS_PER_TURN * _TURNS
"""After so many, the choice is made."""


class Route:
    """How calls with one set of argument shapes run. `run` settles on one of the two runners."""

    def __init__(self, inline: Runner, threaded: Runner, touched_bytes: int) -> None:
        self._inline, self._threaded = inline, threaded
        self._times: dict[Runner, list[float]] = {inline: [], threaded: []}
        self._on_trial = inline if touched_bytes <= _SMALL_BYTES else threaded
        self.run: Runner = inline if inline == threaded else self._run_trial

    @property
    def is_inline(self) -> bool:
        return self._inline == (self._on_trial if self.run == self._run_trial else self.run)

    def _run_trial(self, arguments: Sequence[Any]) -> list[Any]:
        runner = self._on_trial
        start = time.perf_counter()
        results = runner(arguments)
        self._times[runner].append(time.perf_counter() - start)
        if len(self._times[runner]) % _CALLS_PER_TURN == 0:
            self._judge(runner)
        return results

    def _judge(self, runner: Runner) -> None:
        best = min(self._times[runner])
        if runner == self._inline:
            rival, certain = self._threaded, best < _SURELY_INLINE_SECONDS
        else:
            rival, certain = self._inline, best > _SURELY_THREADED_SECONDS
        if certain:
            self.run = runner
        elif min(map(len, self._times.values())) >= _CALLS_PER_TURN * _TURNS:
            self.run = runner if best < min(self._times[rival]) else rival
        else:
            self._on_trial = rival
