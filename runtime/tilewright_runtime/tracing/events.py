"""A trace, and its two forms: text, and the JSON that Perfetto and Chrome open."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from tilewright_runtime.format.costs import Amounts
from tilewright_runtime.format.manifest import Manifest
from tilewright_runtime.system.files import replacing
from tilewright_runtime.text import duration, table


class Command(StrEnum):
    ALLOC = "ALLOC"
    TRANSFER_HOST_TO_DEVICE_ONCE = "TRANSFER_HOST_TO_DEVICE_ONCE"
    TRANSFER_HOST_TO_DEVICE_ALWAYS = "TRANSFER_HOST_TO_DEVICE_ALWAYS"
    TRANSFER_DEVICE_TO_HOST = "TRANSFER_DEVICE_TO_HOST"
    ON_DEVICE = "ON_DEVICE"
    LAUNCH = "LAUNCH"
    COPY = "COPY"
    FILL = "FILL"
    BARRIER = "BARRIER"
    DEALLOC = "DEALLOC"
    END = "END"


@dataclass(frozen=True)
class Event:
    command: Command
    device: str
    name: str
    bytes: int | None
    start: float
    """The seconds since the trace began, less those that the recording itself took."""
    seconds: float | None = None
    """The duration, or None if the driver does not time it.

    `start` is then the previous event's.
    """
    note: str = ""
    call: int = 0
    """The number of the call, counted from 1. The events of an explicit `load` have 0."""
    dispatch: int | None = None
    """The position in the manifest of the dispatch that a launch ran."""

    @property
    def end(self) -> float:
        return self.start + (self.seconds or 0)


@dataclass
class Trace:
    events: list[Event] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Sentences that tell the user what could not be recorded."""

    def __str__(self) -> str:
        rows = []
        for x in self.events:
            size, start = "-" if x.bytes is None else f"{x.bytes:,}", f"{x.start * 1e3:.3f} ms"
            rows.append([x.command, x.device, x.name, size, start, duration(x.seconds), x.note])
        lines = table(["command", "device", "name", ">bytes", ">at", ">took", ""], rows)
        return "\n".join([*lines, *(f"note: {each}" for each in self.notes)])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the trace in Chrome's format, for ui.perfetto.dev or chrome://tracing."""
        document = {"traceEvents": list(self._chrome_events()), "otherData": {"notes": self.notes}}
        with replacing(path) as draft:
            draft.write_text(json.dumps(document), encoding="utf-8")

    def _chrome_events(self) -> Iterator[dict[str, Any]]:
        """Shows each device as a process, and puts spans that overlap on separate threads."""
        lanes: dict[str, list[float]] = {}
        held: dict[str, int] = {}
        for event in self.events:
            track = "calls" if event.command is Command.END else event.device
            if track not in lanes:
                lanes[track] = []
                pid = len(lanes)
                yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": track}}
            ends = lanes[track]
            where = {"pid": list(lanes).index(track) + 1, "ts": event.start * 1e6}
            details = {"bytes": event.bytes, "note": event.note, "call": event.call}
            is_launch = event.command is Command.LAUNCH
            name = event.name if is_launch else f"{event.command} {event.name}".strip()
            common = where | {"name": name, "cat": event.command, "args": details}
            if event.seconds is None:
                yield common | {"ph": "i", "s": "p", "tid": 0}
            else:
                free = (at for at, end in enumerate(ends) if end <= event.start + 1e-9)
                lane = next(free, len(ends))
                ends[lane : lane + 1] = [event.end]
                yield common | {"ph": "X", "tid": lane, "dur": event.seconds * 1e6}
            if change := memory_change(event):
                held[track] = held.get(track, 0) + change
                yield where | {"ph": "C", "name": "allocated", "args": {"bytes": held[track]}}


RESULTS, TRANSIENTS = "results", "transients"
"""The names of a call's allocations."""
FREED, PERSISTED = "freed", "persisted"
"""The notes of a DEALLOC. A persisted buffer has gone to the caller, or to the state."""


def as_launch(event: Event, number: int, manifest: Manifest, amounts: Amounts) -> Event:
    """Describes an event as a launch of the dispatch at this position in the manifest."""
    dispatch = manifest.dispatches[number]
    size = amounts(dispatch.work.bytes)
    return replace(event, name=dispatch.name, bytes=size, note=dispatch.module, dispatch=number)


def memory_change(event: Event) -> int:
    """Returns the bytes by which an event changes the memory that the runtime holds."""
    return {Command.ALLOC: 1, Command.DEALLOC: -1}.get(event.command, 0) * (event.bytes or 0)
