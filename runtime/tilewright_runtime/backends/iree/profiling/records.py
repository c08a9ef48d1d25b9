"""Reads the records of a capture. The layouts are those of IREE's `profile_schema.h`."""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple, TypeVar

from tilewright_runtime.backends.iree.profiling.sessions import Capture


class Operation(IntEnum):
    """The kinds of work that are submitted to a queue."""

    BARRIER, DISPATCH, EXECUTE, COPY, FILL, UPDATE, READ, WRITE, ALLOCA, DEALLOCA = range(1, 11)


class CommandType(IntEnum):
    BARRIER, DISPATCH, FILL, COPY, UPDATE = range(1, 6)


class MemoryChange(IntEnum):
    RESERVE, RELEASE, ALLOCA, DEALLOCA = 3, 5, 7, 8


class Submission(NamedTuple):
    operation: int
    time: int
    number: int
    command_buffer: int
    bytes: int


class Command(NamedTuple):
    type: int
    position: int
    command_buffer: int
    executable: int
    function: int
    bytes: int


class HostSpan(NamedTuple):
    operation: int
    submission: int
    executable: int
    position: int
    function: int
    start: int
    end: int


class DispatchSpan(NamedTuple):
    submission: int
    executable: int
    position: int
    function: int
    start: int
    end: int


class QueueSpan(NamedTuple):
    submission: int
    start: int
    end: int


class Memory(NamedTuple):
    change: int
    time: int
    allocation: int
    pool: int
    bytes: int
    reserved: int
    """The bytes that the pool has reserved after the change."""


class Clock(NamedTuple):
    tick: int
    before: int
    after: int


_Record = TypeVar("_Record", Submission, Command, HostSpan, DispatchSpan, QueueSpan, Memory, Clock)

_LAYOUTS: dict[type, tuple[str, str]] = {
    Submission: ("queue-events", "<4xI16xqQQ40xQ"),
    Command: ("command-operations", "<4xI4xIQ8xQI44xQ"),
    HostSpan: ("host-execution-events", "<4xI16xQ8xQ24xII24xqq"),
    DispatchSpan: ("dispatch-events", "<16xQ8xQII24xQQ"),
    QueueSpan: ("queue-device-events", "<24xQ48xQQ"),
    Memory: ("memory-events", "<4xI16xqQQ56xQ8xQ"),
    Clock: ("clock-correlations", "<24xQ24xqq"),
}
_FUNCTION = struct.Struct("<8xQI24xI16x")


def read(capture: Capture, kind: type[_Record]) -> list[_Record]:
    name, layout = _LAYOUTS[kind]
    return [kind(*struct.unpack_from(layout, each)) for each in _split(capture.contents[name])]


def kernel_names(capture: Capture) -> dict[tuple[int, int], str]:
    """Returns each kernel's name, keyed by the numbers of its executable and its function."""
    names = {}
    for record in _split(capture.contents["executable-functions"]):
        executable, function, length = _FUNCTION.unpack_from(record)
        names[executable, function] = record[_FUNCTION.size :][:length].decode()
    return names


def _split(contents: bytearray) -> Iterator[bytearray]:
    """Yields the records, each of which starts with its length."""
    start = 0
    while start < len(contents):
        end = start + struct.unpack_from("<I", contents, start)[0]
        yield contents[start:end]
        start = end
