"""The script of a GPU bundle: checks every answer, and then times the programs beside their peers.

A worker process does the steps in turn. If it crashes or hangs, a new one goes on with the next.
"""

import argparse
import json
import os
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

_STEP_SECONDS = 120
_TABLES = {
    "check": ["answers", "error", "allowed"],
    "time": [
        *("microseconds", "call", "PyTorch's", "stock IREE's"),
        *("kernels", "PyTorch's", "stock IREE's", "our kernels reach"),
    ],
    "rivals": ["schedules", "schedule", "microseconds"],
    "scale": ["ms on the CPU, and PyTorch's", "threads", "call", "PyTorch's", "our speedup"],
}
_NEEDS = {"check": "ours", "time": "ours", "rivals": "rival-0", "scale": "cpu"}

Step = tuple[str, str]
"""A table, and the seed of a case."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=_TABLES, default=list(_TABLES))
    parser.add_argument("--rounds", type=int, default=3, help="of timing, for each program")
    parser.add_argument("--minutes", type=float, default=7.9, help="after which the run ends")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes
    with tempfile.TemporaryDirectory() as unpacked:
        folder = _unpack(Path(__file__).parent, Path(unpacked))
        names = json.loads((folder / "bundle.json").read_text())["cases"]
        sound = dict(names)
        with closing(_Worker(folder, args.rounds, deadline)) as worker:
            for table in (each for each in _TABLES if each in (*args.tables, "check")):
                seeds = [x for x in sound if (folder / x / f"{_NEEDS[table]}.vmfb").exists()]
                if seeds:
                    print(f"\n{_row(_TABLES[table])}\n{_row(['---'] * len(_TABLES[table]))}")
                for seed in seeds:
                    rows, fault = worker.do((table, seed))
                    for cells in rows:
                        print(_row([names[seed], *cells]), flush=True)
                    if fault:
                        print(_row([sound.pop(seed), fault]), flush=True)
    if failed := [name for seed, name in names.items() if seed not in sound]:
        raise SystemExit(f"\nfailed: {'; '.join(failed)}")
    print(f"\nAll {len(names)} answers are right.")


def _unpack(bundle: Path, folder: Path) -> Path:
    if bundle.is_dir():
        shutil.copytree(bundle, folder, dirs_exist_ok=True)
    else:
        shutil.unpack_archive(bundle, folder, "zip")
    for wheel in folder.glob("wheels/*.whl"):
        shutil.unpack_archive(wheel, folder, "zip")
    return folder


def _row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


class _Worker:
    def __init__(self, folder: Path, rounds: int, deadline: float) -> None:
        self._deadline = deadline
        self._command = [sys.executable, str(folder / "gpu_worker.py"), str(rounds)]
        self._process: subprocess.Popen[str] | None = None
        self._replies: queue.Queue[str] = queue.Queue()

    def do(self, step: Step) -> tuple[list[list[str]], str | None]:
        """Returns the step's rows, and what went wrong if anything did."""
        if (seconds := min(_STEP_SECONDS, self._deadline - time.monotonic())) <= 0:
            return [], "the time was up"
        process = self._process or self._start()
        assert process.stdin is not None
        print(json.dumps(step), file=process.stdin, flush=True)
        try:
            reply = self._replies.get(timeout=seconds)
        except queue.Empty:
            cause = "the time was up" if seconds < _STEP_SECONDS else f"no answer in {seconds} s"
            reply = json.dumps([[], cause])
        rows, fault = json.loads(reply) if reply else ([], f"it ended with status {process.wait()}")
        if fault:  # a GPU's driver stays broken after a fault
            self.close()
        return rows, fault

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def _start(self) -> "subprocess.Popen[str]":
        """Starts the worker, which replies on a pipe of its own, since libraries print too."""
        reading, writing = os.pipe()
        command, replies = [*self._command, str(writing)], queue.Queue[str]()
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[writing], text=True
        )
        os.close(writing)
        threading.Thread(target=lambda: [*map(replies.put, _lines(reading))], daemon=True).start()
        self._replies = replies
        return self._process


def _lines(descriptor: int) -> Iterator[str]:
    """Yields the lines of a pipe, and an empty text once it is closed."""
    with open(descriptor) as pipe:
        yield from pipe
    yield ""


if __name__ == "__main__":
    main()
