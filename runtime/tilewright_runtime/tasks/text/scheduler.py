"""Advances the requests to a language model, several in each call of its program."""

import time
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright_runtime.errors import Error, UsageError
from tilewright_runtime.language.conventions import ENCODE, Convention
from tilewright_runtime.language.paging import Paging
from tilewright_runtime.program import Program
from tilewright_runtime.system.locks import exclusive, fork_safe_lock
from tilewright_runtime.tasks.common import call, owning_cache
from tilewright_runtime.tasks.text.planner import Planner
from tilewright_runtime.tasks.text.requests import Request

_TAKEN_OVER = (
    "a later generation has taken over the program's cache; finish one before starting the next, "
    "load the file once for each, or compile the model with streams"
)
_UNKNOWN = -1


class Scheduler:
    """Queues requests from any thread, and takes steps: plan, run and record.

    Its methods take the program as an argument, since a stored reference would be a cycle.
    """

    def __init__(self, paging: Paging, convention: Convention) -> None:
        self._paging, self._convention = paging, convention
        self._planner, self._changes = Planner(paging, convention), _UNKNOWN
        """The program's `changes` after the last step. With any other, the cache is unknown."""
        self._queue, self._queue_lock = weakref.WeakKeyDictionary[Request, None](), fork_safe_lock()
        self._round = fork_safe_lock()
        """The lock of the thread that is taking steps. That thread replaces it afterwards, so the
        threads that have waited get to read their tokens, however soon it comes back."""

    def advance(self, program: Program, requests: Sequence[Request]) -> None:
        """Queues these requests, and takes steps until some request has chosen a token.

        If another thread is taking steps, it waits for that instead. The cache is owned all the
        while, or a thread that keeps calling the program could make a long prefill start over.
        """
        exclusive(self._round)  # refuses a signal handler that has interrupted a step
        with exclusive(self._queue_lock):
            for request in (each for each in requests if each not in self._queue):
                for earlier in self._queue if self._convention.is_exclusive else ():
                    if not earlier.is_done:
                        earlier.fail(UsageError(_TAKEN_OVER))
                self._queue[request] = None
        with exclusive(own := self._round):
            if own is self._round:
                with owning_cache(program):
                    self._run(program, None)
                self._round = fork_safe_lock()

    def call(self, program: Program, entry: str, *tensors: Any) -> Any:
        """Calls an entry point that leaves the cache alone, so that the next step still uses it."""
        with owning_cache(program):
            changes = self._take_cache(program)
            result, self._changes = call(program, entry, *tensors), changes + 1
        return result

    def _run(self, program: Program, only: Request | None) -> None:
        """Advances the requests, or only one. Those of a failed step are tried again one by one."""
        while requests := [each for each in self._wanted() if only in (None, each)]:
            try:
                if self._step(program, requests):
                    return
            except Error as error:
                if len(requests) == 1:
                    requests[0].fail(error)
                for request in requests:
                    self._run(program, request)
                return

    def _wanted(self) -> list[Request]:
        """Drops the requests that have ended, and returns those that need a step."""
        with exclusive(self._queue_lock):
            for request in [each for each in self._queue if each.is_done]:
                del self._queue[request]
            return [each for each in self._queue if not each.is_paused()]

    def _step(self, program: Program, requests: Sequence[Request]) -> bool:
        """Takes one step. Returns whether some request has chosen a token or has ended."""
        start, changes = time.perf_counter(), self._take_cache(program)
        plan, convention, logits = self._planner.plan(requests), self._convention, np.empty(0)
        for source in plan.sources:
            assert convention.source_arguments is not None
            call(program, ENCODE, *convention.source_arguments(*source))
        if pieces := [each.piece for each in plan.work]:
            logits = call(program, convention.entry, *convention.arguments(self._paging, pieces))
        changes += len(plan.sources) + bool(pieces)
        if program.changes != changes:  # a signal handler has used the program
            return False
        rounds = {each.request: each.request.rounds for each in plan.work}
        self._planner.record(plan, logits)
        for request, before in rounds.items():
            request.count_step(time.perf_counter() - start, is_decoding=before > 0)
        if not any(each.error for each in rounds):  # its NaNs would reach the others
            self._changes = changes
        return bool(plan.overflowing) or any(x.rounds > before for x, before in rounds.items())

    def _take_cache(self, program: Program) -> int:
        """Empties the cache if something else has changed it, and returns the program's `changes`.

        The cache counts as unknown from here on, until the caller has finished and says otherwise.
        """
        changes, self._changes = self._changes, _UNKNOWN
        if program.changes != changes:
            changes = program.changes + 1
            program.reset()
            self._planner = Planner(self._paging, self._convention)
        return changes
