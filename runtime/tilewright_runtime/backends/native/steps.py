"""Reads the steps that a call of native code has recorded."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright_runtime.backends.native.abi import Step
from tilewright_runtime.tracing.events import FREED, RESULTS, TRANSIENTS, Command, Event, as_launch
from tilewright_runtime.tracing.log import EventLog

_COMMANDS = {Step.COPY: Command.COPY, Step.FILL: Command.FILL}
_BLOCKS = {Step.TRANSIENT: TRANSIENTS, Step.RESULT: RESULTS}


def log_steps(log: EventLog, steps: Sequence[Sequence[int]]) -> None:
    """Turns the words of each `Step` into events.

    The copies of arguments are left out, since the log has them already.
    """
    events, held, arguments = [], dict[int, Event](), set[int]()
    (device,) = log.manifest.devices
    for number, subject, size, start, end in steps:
        step = Step(number)
        event = Event(Command.LAUNCH, device, "", size, start * 1e-9, (end - start) * 1e-9)
        if step is Step.LAUNCH:
            if subject < 0:  # IREE adds a few dispatches of its own, such as copies of odd sizes
                events.append(replace(event, name="builtin", bytes=None))
            else:
                events.append(as_launch(event, subject, log.manifest, log.amounts))
            if size > 1:
                note = f"{size} threads"
                events.append(Event(Command.BARRIER, device, "", None, event.end, note=note))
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
    log.commands(events, held.values())
