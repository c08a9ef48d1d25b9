"""Child processes that run the tuner's jobs, so that a crash or a hang loses only one job.

A child is started as `python -m tilewright.tuning.workers DESCRIPTOR`.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, TypeVar

from tilewright.schedule.tuning_log import Outcome
from tilewright.toolchain.iree_tools import python_child
from tilewright_runtime import Error

Result = TypeVar("Result")

_START_SECONDS = 30
# A child ends itself this long after a job's time limit, in case its parent has been killed.
_GRACE_SECONDS = 5


class Failure(Error):
    def __init__(self, outcome: Outcome, note: str) -> None:
        super().__init__(outcome, note)
        self.outcome, self.note = outcome, note

    def __str__(self) -> str:
        return self.note


class Workers:
    def __init__(self, count: int, folder: Path) -> None:
        """Starts the children. Their temporary files go to `folder`, for the parent to remove."""
        self._children = [_Child(folder) for _ in range(count)]
        for child in self._children:  # they start up while the parent imports the model
            child.start()

    def __len__(self) -> int:
        return len(self._children)

    def close(self) -> None:
        for child in self._children:
            child.kill()

    def run_or_raise(self, jobs: Sequence[Callable[[], Result]], seconds: float) -> list[Result]:
        """Runs jobs that should succeed, and raises the first Failure. A job that crashes or hangs
        gets a second try."""
        results = []
        for job, result in zip(jobs, list(self.run(jobs, seconds)), strict=True):
            if isinstance(result, Failure) and result.outcome in (Outcome.CRASH, Outcome.HANG):
                (result,) = self.run([job], seconds)
            if isinstance(result, Failure):
                raise result
            results.append(result)
        return results

    def run(
        self, jobs: Sequence[Callable[[], Result]], seconds: float
    ) -> Iterator[Result | Failure]:
        """Runs the jobs, one per child at a time, and yields each one's result or Failure. Each job
        has a time limit of `seconds`."""
        for first in range(0, len(jobs), len(self)):
            busy = list(zip(self._children, jobs[first:], strict=False))
            for child, _ in busy:
                child.start()
            for child, job in busy:
                child.send(job, seconds)
            yield from [child.receive() for child, _ in busy]


class _Child:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self._process is not None and self._process.poll() is None:
            return
        self.kill()
        self._connection, theirs = Pipe()
        command, environment = python_child("-m", __name__, str(theirs.fileno()))
        with theirs:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment | {"TMPDIR": str(self._folder)},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that its own children die with it
            )
        self._is_ready = False

    def send(self, job: Callable[[], Any], seconds: float) -> None:
        with contextlib.suppress(OSError, EOFError):  # `receive` reports a dead child
            if not self._is_ready and self._connection.poll(_START_SECONDS):
                self._is_ready = self._connection.recv()
            self._connection.send((job, seconds))
        self._seconds, self._deadline = seconds, time.monotonic() + seconds

    def receive(self) -> Any:
        """Returns the job's result or Failure. A failure kills the child, to be restarted for the
        next job, since a bad kernel may have corrupted its memory."""
        try:
            if self._connection.poll(max(0, self._deadline - time.monotonic())):
                result = self._connection.recv()
            else:
                result = Failure(Outcome.HANG, f"it did not finish in {self._seconds:.3g} s")
        except (OSError, EOFError):
            assert self._process is not None
            status = self._process.wait()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            result = Failure(Outcome.CRASH, f"its process died: {cause}")
        if isinstance(result, Failure):
            self.kill()
        return result

    def kill(self) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._connection.close()
            self._process = None


def _serve(connection: Connection) -> None:
    connection.send(True)
    while True:
        job, seconds = connection.recv()
        signal.setitimer(signal.ITIMER_REAL, seconds + _GRACE_SECONDS)
        try:
            result = job()
        except Failure as failure:
            result = failure
        except Exception as error:
            note = str(error) if isinstance(error, Error) else repr(error)
            result = Failure(Outcome.CRASH if " crashed with " in note else Outcome.ERROR, note)
        signal.setitimer(signal.ITIMER_REAL, 0)
        connection.send(result)


if __name__ == "__main__":
    # Import this module by its name, so that `Failure` pickles as the class that the parent knows.
    from tilewright.tuning import workers

    workers._serve(Connection(int(sys.argv[1])))
