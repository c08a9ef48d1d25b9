"""The runner, the lock and the facts about the state that a program's entry points share."""

import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright_runtime.backends.choice import start_runner
from tilewright_runtime.backends.limits import CallTooLarge
from tilewright_runtime.backends.runner import Runner
from tilewright_runtime.calls.gradients import StateHistory
from tilewright_runtime.errors import ArgumentError, LoadError, RunError, UsageError
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.system.locks import exclusive, fork_safe_lock, reentry_error
from tilewright_runtime.system.threads import usable_cpus, usable_threads
from tilewright_runtime.tracing.log import EventLog
from tilewright_runtime.tracing.recording import RECORDER

_HALF_WRITTEN = (
    "an earlier call was interrupted or failed, and may have written part of the program's state; "
    "call reset() first"
)

_all: "weakref.WeakSet[Running]" = weakref.WeakSet()


def check_threads(threads: int | None) -> None:
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise UsageError(f"threads must be a positive integer or None, got {threads!r}")


class Running:
    """One running copy of a program. Whoever uses its runner or its state must hold its `turn`."""

    def __init__(self, artifact: Artifact, threads: int | None) -> None:
        check_threads(threads)
        self.artifact, self.threads = artifact, threads
        self.manifests = artifact.manifest.by_entry()
        self.runner: Runner | None = None
        """The back end. It starts on first use, since a new program may be for another machine."""
        self._starting = fork_safe_lock()
        self.changes = 0
        self.is_half_written = False
        """True while the state is being written, and so for ever if the writer never finishes."""
        self.history: StateHistory | None = None
        """The tensors that require a gradient and may have reached the state, if there were any."""
        signature = artifact.manifest.signature
        self._generator = signature.generator
        # The generator's count of calls is as good before its write as after it.
        self.has_buffers = len(signature.state) > (self._generator is not None)
        self._seed: int | None = None
        """The seed that the user has chosen. Without one, each stream gets one from the system."""
        self._must_seed = True
        self._lock = threading.RLock()
        self.state_lock = fork_safe_lock()
        """The lock that whatever may change the state takes before the turn.

        A task holds it across several calls, so that no other thread changes its cache between
        them.
        """
        self.task: Any = None
        """The object that a task, such as `generate`, keeps for all the handles of the program."""
        _all.add(self)

    def turn(self) -> Any:
        """Returns the lock to hold. Raises UsageError if this thread is inside a call already."""
        if self.runner and (is_inside := self.runner.is_inside_direct_call) and is_inside():
            raise reentry_error()
        return exclusive(self._lock)

    def started(self, log: EventLog | None = None) -> Runner:
        """Returns the runner, and starts it if need be. A trace records that as a load."""
        if self.runner is None:
            with exclusive(self._starting):
                if log is None and (recorder := RECORDER.get()):
                    log = EventLog(recorder, self.artifact.manifest)
                self.runner = self.runner or start_runner(self.artifact, _usable(self.threads), log)
        return self.runner

    def begin_call(self) -> None:
        """Starts a call with effects, which must end with `end_call` or `fail_call`."""
        if self.is_half_written:
            raise RunError(_HALF_WRITTEN)
        if self._generator is not None and self._must_seed:
            seed = int.from_bytes(os.urandom(8)) if self._seed is None else self._seed
            stream = np.array([seed % 2**64, 0], np.uint64).view(np.int64)
            self.started().write(self._generator, stream)
            self._must_seed = False
        self.changes += 1
        self.is_half_written = self.has_buffers

    def end_call(self) -> None:
        self.is_half_written = False

    def fail_call(self, error: Exception) -> None:
        """Lets calls go on if the error shows that this one has written nothing."""
        if isinstance(error, ArgumentError | LoadError | CallTooLarge) or (
            isinstance(error, RunError) and (not self.runner or self.runner.wrote_nothing(error))
        ):
            self.is_half_written = False

    def with_history(self, sources: Sequence[Any]) -> Sequence[Any]:
        """Adds to the sources of a call's gradient those that reach it through the state."""
        if not self.has_buffers:
            return sources
        self.history = self.history or StateHistory()
        return self.history.add(sources)

    def set_threads(self, threads: int | None) -> None:
        check_threads(threads)
        with exclusive(self._starting):
            self.threads = threads
            if self.runner:
                self.runner.set_threads(_usable(threads))

    def reset(self) -> None:
        turn = self.turn()
        with self.state_lock, turn:
            self.changes += 1
            self.is_half_written, self._must_seed = self.has_buffers, True
            if self.runner:
                self.runner.reset()
            self.is_half_written, self.history = False, None

    def seed(self, seed: int) -> None:
        with self.turn():
            self._seed, self._must_seed = seed, True

    def snapshot(self) -> dict[str, Any]:
        """Returns what a copy needs: the file's contents and the present state, but no path."""
        with self.turn():
            if self.is_half_written:
                raise RunError(f"the program cannot be copied: {_HALF_WRITTEN}")
            shared = {"artifact": self.artifact, "threads": self.threads, "seed": self._seed}
            state = self.runner.save() if self.runner else []
            return shared | {"state": state, "must_seed": self._must_seed}

    @staticmethod
    def from_snapshot(snapshot: dict[str, Any]) -> "Running":
        """Makes a copy, which continues the random numbers only if the user has seeded them."""
        copy = Running(snapshot["artifact"], snapshot["threads"])
        for position, values in enumerate(snapshot["state"]):
            copy.started().write(position, values)
        if snapshot["seed"] is not None:
            copy._seed, copy._must_seed = snapshot["seed"], snapshot["must_seed"]
        return copy

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        if self._seed is None:
            self._must_seed = True
        if self.runner:
            self.runner.after_fork()


def _usable(threads: int | None) -> int:
    """Resolves the option. An explicit number may exceed a container's quota, but not the CPUs."""
    return usable_threads() if threads is None else min(threads, len(usable_cpus()))


def _restart_after_fork() -> None:
    for each in _all:
        each.after_fork()


os.register_at_fork(after_in_child=_restart_after_fork)
