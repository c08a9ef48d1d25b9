"""Has each device's driver record one invocation, and notes what it cannot."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from tilewright_runtime.backends.iree.devices import Binding
from tilewright_runtime.backends.iree.memory import as_view
from tilewright_runtime.backends.iree.profiling import naming, sessions
from tilewright_runtime.backends.iree.profiling.commands import DeviceCommands
from tilewright_runtime.backends.iree.profiling.sessions import Capture, Family
from tilewright_runtime.errors import Error
from tilewright_runtime.format.gpu_info import TITLES, VULKAN, GpuInfo
from tilewright_runtime.format.manifest import CPU, GPU, Manifest
from tilewright_runtime.tracing.events import Command, Event
from tilewright_runtime.tracing.log import EventLog

_UNTIMED = Family.QUEUE | Family.EXECUTABLES | Family.MEMORY
_TIMED = {CPU: Family.HOST_EXECUTION, GPU: Family.DEVICE_QUEUE | Family.DISPATCH}


def traced_call(
    log: EventLog, binding: Binding, operands: Sequence[Any], call: Callable[[], list[Any]]
) -> list[Any]:
    """Runs an invocation with the drivers recording, and logs its commands even if it fails."""
    manifest, state, results = log.manifest, Counter[str](), []
    with log.paused():
        for at in range(len(manifest.signature.inputs), len(operands)):
            state[manifest.device_of_operand(at)] += as_view(operands[at]).byte_length
        log.residents(state)
        drivers = _Drivers(binding, manifest.gpu, log.note)
    try:
        results = call()
    finally:
        with log.paused():
            events = naming.name_launches(drivers.stop(*log.last_step), manifest, log.amounts)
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


class _Drivers:
    """The profiling sessions of a module's devices, which record from construction until `stop`."""

    def __init__(self, binding: Binding, gpu: GpuInfo | None, note: Callable[[str], None]) -> None:
        self._note, self._captures, self._is_gpu_silent = note, dict[str, Capture](), False
        with ExitStack() as started:
            for position, name in enumerate(binding.devices):
                if name == GPU and gpu and gpu.api != VULKAN:
                    note(f"IREE's {TITLES[gpu.api]} driver records no commands: one LAUNCH is all")
                    self._is_gpu_silent = True
                else:
                    self._captures[name] = started.enter_context(self._session(binding, position))
            self._sessions = started.pop_all()
        if len(binding.devices) > 1:
            note("drivers do not record the memory that transfers between devices allocate")

    def stop(self, start: float, seconds: float) -> list[Event]:
        """Returns the events of an invocation that ran at this time, with launches as submitted."""
        self._sessions.close()
        events = [x for name, each in self._captures.items() for x in self._read(name, each)]
        if self._is_gpu_silent:
            events.append(Event(Command.LAUNCH, GPU, "main", None, start, seconds))
        return events

    @contextmanager
    def _session(self, binding: Binding, position: int) -> Iterator[Capture]:
        name, device = list(binding.devices.items())[position]
        address = sessions.address_of(binding.module, position)
        with ExitStack() as stack:
            try:
                families = _UNTIMED | _TIMED[name]
                capture = stack.enter_context(sessions.profiled(device, address, families))
            except Error:
                self._note(f"the {name} has no timestamps, so its commands have no times")
                capture = stack.enter_context(sessions.profiled(device, address, _UNTIMED))
            yield capture

    def _read(self, device: str, capture: Capture) -> list[Event]:
        commands = DeviceCommands(capture, device)
        events = list(commands.events())
        if capture.dropped:
            self._note(f"the driver of the {device} ran out of room, and dropped events")
        if commands.is_partial:
            self._note("on the caller's thread, IREE records no barriers, copies, fills or frees")
        if any(x.command in (Command.COPY, Command.FILL) and x.seconds is None for x in events):
            self._note("drivers do not time the copies and fills among launches")
        return events
