"""Turns the records of one device into events. Their times are still the host clock's."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from tilewright_runtime.backends.iree.profiling import records
from tilewright_runtime.backends.iree.profiling.records import CommandType, MemoryChange, Operation
from tilewright_runtime.backends.iree.profiling.sessions import Capture
from tilewright_runtime.tracing.events import FREED, Command, Event

_Span = tuple[float, float]
_QUEUED = {
    **dict.fromkeys((Operation.COPY, Operation.UPDATE, Operation.READ), Command.COPY),
    Operation.FILL: Command.FILL,
}
_RECORDED = {
    **dict.fromkeys((CommandType.COPY, CommandType.UPDATE), Command.COPY),
    CommandType.FILL: Command.FILL,
}


class DeviceCommands:
    def __init__(self, capture: Capture, device: str) -> None:
        self._capture, self._device = capture, device
        self._names = records.kernel_names(capture)
        self._commands = defaultdict[int, dict[int, records.Command]](dict)
        for command in records.read(capture, records.Command):
            self._commands[command.command_buffer][command.position] = command
        self._launches = defaultdict[int, list[tuple[int, Event]]](list)
        self._spans: dict[int, _Span] = {}
        for span in records.read(capture, records.HostSpan):
            if span.operation == Operation.DISPATCH:
                self._add_launch(span, span.start * 1e-9, span.end * 1e-9)
            else:
                self._spans[span.submission] = span.start * 1e-9, span.end * 1e-9
        if seconds := _clock(capture):
            for launch in records.read(capture, records.DispatchSpan):
                self._add_launch(launch, seconds(launch.start), seconds(launch.end))
            for whole in records.read(capture, records.QueueSpan):
                self._spans[whole.submission] = seconds(whole.start), seconds(whole.end)

    @property
    def is_partial(self) -> bool:
        """True if the driver has kept only the launches of its command buffers."""
        return any(self._launches.values()) and not self._commands

    def events(self) -> Iterator[Event]:
        """Yields the events.

        For `naming`, a lone copy is called `queue` and allocations are numbered.
        """
        for each in records.read(self._capture, records.Submission):
            start, end = self._spans.get(each.number, (each.time * 1e-9, None))
            if each.operation in (Operation.EXECUTE, Operation.DISPATCH):
                yield from self._executed(each, start, end)
            elif command := _QUEUED.get(Operation(each.operation)):
                seconds = None if end is None else end - start
                yield Event(command, self._device, "queue", each.bytes, start, seconds)
        yield from self._allocations()

    def _add_launch(
        self, span: records.HostSpan | records.DispatchSpan, start: float, end: float
    ) -> None:
        name = self._names.get((span.executable, span.function), "")
        event = Event(Command.LAUNCH, self._device, name, None, start, end - start)
        self._launches[span.submission].append((span.position, event))

    def _executed(
        self, submission: records.Submission, start: float, end: float | None
    ) -> Iterator[Event]:
        """Yields a command buffer's events.

        A barrier lasts from the last end before it to the first start after it.
        """
        launches = self._launches[submission.number]
        commands = self._commands.get(submission.command_buffer)
        if not commands:
            yield from (event for _, event in launches)
            return
        timed, now = dict(launches), start
        for position, command in sorted(commands.items()):
            event = Event(Command.BARRIER, self._device, "", None, now)
            if position in timed:
                yield timed[position]
                now = max(now, timed[position].end)
            elif command.type == CommandType.DISPATCH:
                name = self._names.get((command.executable, command.function), "")
                yield replace(event, command=Command.LAUNCH, name=name)
            elif command.type == CommandType.BARRIER:
                is_last = position + 1 not in commands
                until = (
                    timed[position + 1].start if position + 1 in timed else end if is_last else None
                )
                yield replace(event, seconds=None if until is None else max(0, until - now))
            elif command.type in _RECORDED:
                yield replace(
                    event, command=_RECORDED[CommandType(command.type)], bytes=command.bytes
                )

    def _allocations(self) -> Iterator[Event]:
        changes = records.read(self._capture, records.Memory)
        for number, each in enumerate([*changes, *_unrecorded_frees(changes)]):
            name, start = str(each.allocation or -1 - number), each.time * 1e-9
            event = Event(Command.ALLOC, self._device, name, each.bytes, start)
            if each.change == MemoryChange.ALLOCA:
                yield event
            elif each.change == MemoryChange.DEALLOCA:
                yield replace(event, command=Command.DEALLOC, note=FREED)


def _unrecorded_frees(changes: list[records.Memory]) -> Iterator[records.Memory]:
    """Infers the frees of buffers that a loop drops.

    Such a free has no record, but the buffer's pool then holds less.
    """
    recorded = {each.allocation for each in changes if each.change == MemoryChange.DEALLOCA}
    reserved, held = dict[int, int](), list[records.Memory]()
    for each in changes:
        if sign := (each.change == MemoryChange.RESERVE) - (each.change == MemoryChange.RELEASE):
            missing = reserved.get(each.pool, 0) + sign * each.bytes - each.reserved
            for old in list(held):
                if old.pool == each.pool and old.bytes <= missing:
                    missing -= old.bytes
                    held.remove(old)
                    yield old._replace(change=MemoryChange.DEALLOCA, time=each.time - 1)
            reserved[each.pool] = each.reserved
            if sign > 0 and each.allocation not in recorded:
                held.append(each)


def _clock(capture: Capture) -> Callable[[int], float] | None:
    """Returns a function from the device's ticks to the host's seconds, if it has two readings."""
    readings = records.read(capture, records.Clock)
    if len({each.tick for each in readings}) < 2:
        return None
    (first, early), (last, late) = (
        (x.tick, (x.before + x.after) / 2e9) for x in (readings[0], readings[-1])
    )
    return lambda tick: early + (tick - first) * (late - early) / (last - first)
