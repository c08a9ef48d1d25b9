"""Reads the steps that a call of native code has recorded."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright_runtime.backends.native.abi import Step
from tilewright_runtime.format.costs import Amounts
from tilewright_runtime.format.manifest import Manifest
from tilewright_runtime.tracing.events import FREED, Command, Event
from tilewright_runtime.tracing.naming import RESULTS, TRANSIENTS

_COMMANDS = {Step.COPY: Command.COPY, Step.FILL: Command.FILL}
_BLOCKS = {Step.TRANSIENT: TRANSIENTS, Step.RESULT: RESULTS}


def events_of(
    steps: Sequence[Sequence[int]], manifest: Manifest, amounts: Amounts
) -> tuple[list[Event], list[Event]]:
    """The events, on the clock of `time.monotonic`, and the allocations that are still held.

    The copies of arguments are left out, since the log has them already.
    """
    events, held, arguments = [], dict[int, Event](), set[int]()
    (device,) = manifest.devices
    for number, subject, size, start, end in steps:
        step = Step(number)
        event = Event(Command.LAUNCH, device, "", size, start * 1e-9, (end - start) * 1e-9)
        if step is Step.LAUNCH:
            events.append(_launch(event, subject, manifest, amounts))
            if size > 1:
                barrier = Event(
                    Command.BARRIER, device, "", None, event.end, note=f"{size} threads"
                )
                events.append(barrier)
        elif step is Step.ARGUMENT:
            arguments.add(subject)
        elif step in _COMMANDS:
            events += [] if subject in arguments else [replace(event, command=_COMMANDS[step])]
        else:
            # A buffer that a loop drops is not released. Its block simply serves again.
            if earlier := held.pop(subject, None):
                what = Command.DEALLOC, device, earlier.name, earlier.bytes
                events.append(Event(*what, event.start, note=FREED))
            if step in _BLOCKS:
                held[subject] = replace(event, command=Command.ALLOC, name=_BLOCKS[step])
                events.append(held[subject])
    return events, list(held.values())


def _launch(event: Event, number: int, manifest: Manifest, amounts: Amounts) -> Event:
    """IREE adds a few dispatches of its own, such as copies of odd sizes, which have no number."""
    if number < 0:
        return replace(event, name="builtin", bytes=None)
    dispatch = manifest.dispatches[number]
    size = amounts(dispatch.work.bytes) if dispatch.work else None
    return replace(event, name=dispatch.name, bytes=size, note=dispatch.module, dispatch=number)
