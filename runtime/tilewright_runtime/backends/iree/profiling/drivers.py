"""Has each device's driver record one invocation, and notes what it cannot."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from tilewright_runtime.backends.iree.devices import Binding
from tilewright_runtime.backends.iree.memory import as_view
from tilewright_runtime.backends.iree.profiling import naming, sessions
from tilewright_runtime.backends.iree.profiling.commands import DeviceCommands
from tilewright_runtime.backends.iree.profiling.sessions import Capture, Family
from tilewright_runtime.errors import Error
from tilewright_runtime.format.gpu_info import TITLES, VULKAN
from tilewright_runtime.format.manifest import CPU, GPU, Manifest
from tilewright_runtime.tracing.events import Command, Event
from tilewright_runtime.tracing.log import EventLog

_UNTIMED = Family.QUEUE | Family.EXECUTABLES | Family.MEMORY
_TIMED = {CPU: Family.HOST_EXECUTION, GPU: Family.DEVICE_QUEUE | Family.DISPATCH}


def traced_call(log: EventLog, binding: Binding, call: Callable[[], list[Any]]) -> list[Any]:
    """Runs an invocation with the drivers recording, and logs its commands even if it fails."""
    manifest, results = log.manifest, []
    with log.paused(), ExitStack() as starting:
        log.residents()
        captures, started = _start_sessions(log, binding, starting), starting.pop_all()
    try:
        results = call()
    finally:
        with log.paused():
            started.close()
            events = [x for device, each in captures.items() for x in _read(log, device, each)]
            if manifest.gpu and GPU not in captures:
                events.append(Event(Command.LAUNCH, GPU, "main", None, *log.last_step))
            events = naming.name_launches(events, manifest, log.amounts)
            events = naming.name_transfers(sorted(events, key=lambda event: event.start))
            log.commands(*naming.name_allocations(events, _fresh_bytes(manifest, results)))
    return results


def _fresh_bytes(manifest: Manifest, results: Sequence[Any]) -> Counter[str]:
    """Counts, for each device, the bytes that the invocation has allocated for its results."""
    fresh, state = Counter[str](), len(results) - len(manifest.signature.state)
    for at, view in enumerate(results):
        device = manifest.device_of_result(at)
        is_copied_later = device == CPU and at in manifest.borrowed
        if not is_copied_later and at - state not in manifest.signature.in_place:
            fresh[device] += as_view(view).byte_length
    return fresh


def _start_sessions(log: EventLog, binding: Binding, stack: ExitStack) -> dict[str, Capture]:
    """Profiles each device whose driver can record, until the stack is closed."""
    captures, gpu = {}, log.manifest.gpu
    for position, (name, device) in enumerate(binding.devices.items()):
        if name == GPU and gpu and gpu.api != VULKAN:
            log.note(f"IREE's {TITLES[gpu.api]} driver records no commands: one LAUNCH is all")
            continue
        session = partial(sessions.profiled, device, sessions.address_of(binding.module, position))
        try:
            captures[name] = stack.enter_context(session(_UNTIMED | _TIMED[name]))
        except Error:
            log.note(f"the {name} has no timestamps, so its commands have no times")
            captures[name] = stack.enter_context(session(_UNTIMED))
    if len(binding.devices) > 1:
        log.note("drivers do not record the memory that transfers between devices allocate")
    return captures


def _read(log: EventLog, device: str, capture: Capture) -> list[Event]:
    """Returns a device's events, with its launches in the order of their submission."""
    commands = DeviceCommands(capture, device)
    events = list(commands.events())
    if capture.dropped:
        log.note(f"the driver of the {device} ran out of room, and dropped events")
    if commands.is_partial:
        log.note("on the caller's thread, IREE records no barriers, copies, fills or frees")
    if any(x.command in (Command.COPY, Command.FILL) and x.seconds is None for x in events):
        log.note("drivers do not time the copies and fills among launches")
    return events
