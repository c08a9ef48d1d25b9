"""The tuning log: JSON Lines, which are only ever appended to."""

import json
import math
import os
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from tilewright_runtime import Error, UsageError

VERSION = 1
"""The version of a record's fields."""

GENERATOR = 1
"""The kernel generator's version. It rises when a schedule's code changes, outdating its times."""

Fields = dict[str, Any]
"""A schedule in the form that a record stores."""

_START = '{"version"'


class Outcome(StrEnum):
    OK = "ok"
    CRASH = "crash"
    HANG = "hang"
    WRONG = "wrong"
    ERROR = "error"
    """The compiler or the runtime refused the schedule."""
    ACCEPTED = "accepted"
    """The schedule was also faster in the whole model. Only such a schedule is applied."""
    REJECTED = "rejected"


@dataclass(frozen=True)
class TuningRecord:
    target: str
    workload: str
    schedule: Fields
    outcome: Outcome
    speedup: float | None = None
    """The default schedule's time divided by this one's."""
    times: list[float] = field(default_factory=list)
    """The measured times in seconds, each paired with one of `rival_times`."""
    rival_times: list[float] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    """The sizes that the workload had in the run, including the dynamic ones."""
    threads: int = 0
    note: str = ""
    time: float = field(default_factory=time.time)
    generator: int = GENERATOR

    @property
    def is_verdict(self) -> bool:
        return self.outcome in (Outcome.ACCEPTED, Outcome.REJECTED)

    @property
    def key(self) -> tuple[str, str, str]:
        return self.target, self.workload, json.dumps(self.schedule, sort_keys=True)

    def to_json(self) -> str:
        rounded = {
            x: [float(f"{t:.4g}") for t in getattr(self, x)] for x in ("times", "rival_times")
        }
        return json.dumps({"version": VERSION} | asdict(self) | rounded)

    @staticmethod
    def from_json(data: Fields) -> "TuningRecord":
        """Reads a record. Raises KeyError, TypeError or ValueError for anything else."""
        known = {each.name: data[each.name] for each in fields(TuningRecord)}
        record = replace(TuningRecord(**known), outcome=Outcome(data["outcome"]))
        kinds = {"target": str, "workload": str, "schedule": dict, "sizes": list}
        if not all(isinstance(known[name], kind) for name, kind in kinds.items()):
            raise TypeError(data)
        if not math.isfinite(record.time) or not 0 < (record.speedup or 1) < math.inf:
            raise ValueError(data)
        return record


@dataclass
class TuningLog:
    path: Path
    records: list[TuningRecord] = field(default_factory=list)
    """The records that this version of the kernel generator can use."""
    notices: list[str] = field(default_factory=list)
    """Messages for the user about the records that were ignored."""

    @staticmethod
    def read(path: Path) -> "TuningLog":
        try:
            contents = path.read_bytes()
        except OSError as error:
            raise UsageError(f"cannot read the tuning log {path}: {error.strerror}") from error
        text = contents.decode(json.detect_encoding(contents), errors="replace")
        log, newer, outdated, torn = TuningLog(path), 0, 0, []
        for number, data in _objects(text):
            try:
                if data["version"] > VERSION:
                    newer += 1
                elif (record := TuningRecord.from_json(data)).generator == GENERATOR:
                    log.records.append(record)
                else:
                    outdated += 1
            except (KeyError, TypeError, ValueError):
                torn.append(number)
        is_log = log.records or newer or outdated or _START.startswith(text.strip()[: len(_START)])
        if not is_log:
            raise UsageError(f"{path} is not a tuning log: no line of it is a record")
        if newer:
            log.notices.append(f"ignoring {counted(newer)} in a newer format; upgrade Tilewright")
        if outdated:
            log.notices.append(
                f"ignoring {counted(outdated)} for another version of the kernel generator; "
                "tune again to replace them"
            )
        if torn:
            more = f" and {len(torn) - 1} more" if len(torn) > 1 else ""
            log.notices.append(f"ignoring what is no whole record, in line {torn[0]}{more}")
        return log

    @staticmethod
    def for_appending(path: Path) -> "TuningLog":
        """Opens a log to add records to, and creates the file if there is none."""
        log = TuningLog.read(path) if path.exists() else TuningLog(path)
        log._write(b"")
        if json.detect_encoding(path.read_bytes()[:4]).startswith(("utf-16", "utf-32")):
            raise UsageError(f"cannot add to {path}, which is not in UTF-8; save it as that")
        return log

    def append(self, record: TuningRecord) -> None:
        self._write(f"{record.to_json()}\n".encode())
        self.records.append(record)

    def _write(self, line: bytes) -> None:
        """Appends in one write, so that a kill tears one line at most and writers do not mix."""
        try:
            with self.path.open("ab+", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                is_torn = line and size and os.pread(file.fileno(), 1, size - 1) != b"\n"
                file.write(b"\n" + line if is_torn else line)
        except OSError as error:
            kind = Error if line else UsageError
            raise kind(f"cannot write the tuning log {self.path}: {error.strerror}") from error


def counted(number: int, noun: str = "record") -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _objects(text: str) -> Iterator[tuple[int, Any]]:
    """Yields each JSON object with its line number, and None in place of a torn one.

    Concatenating a log that lacks its last newline puts two records on one line.
    """
    for number, line in enumerate(text.splitlines(), 1):
        first, *others = line.replace("\ufeff", "").split(_START)
        for part in filter(str.strip, [first, *(_START + each for each in others)]):
            try:
                yield number, json.loads(part)
            except (ValueError, RecursionError):
                yield number, None
