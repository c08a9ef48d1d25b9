"""Collects the events of one call, or of one load, as a back end reports them."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from tilewright_runtime.errors import Error
from tilewright_runtime.format.costs import Amounts, Scope
from tilewright_runtime.format.manifest import CPU, Manifest
from tilewright_runtime.tracing.events import FREED, PERSISTED, RESULTS, Command, Event, Trace

_WEIGHTS = "weights"


class Recorder:
    """A trace that is being recorded, with its clock and its count of calls."""

    def __init__(self) -> None:
        self.trace, self.calls = Trace(), 0
        self.origin = time.monotonic()
        """The trace's time zero on the clock of `time.monotonic`, which all back ends read."""

    def now(self) -> float:
        return time.monotonic() - self.origin

    def note(self, text: str) -> None:
        if text not in self.trace.notes:
            self.trace.notes.append(text)


class EventLog:
    """The events of one call or, without `amounts`, of one load.

    A back end reports each step once it is done, and the step is timed from the previous report.
    """

    def __init__(
        self, recorder: Recorder, manifest: Manifest, amounts: Amounts | None = None
    ) -> None:
        self._recorder, self.manifest, self.amounts = recorder, manifest, amounts or Amounts()
        self.note = recorder.note
        recorder.calls += amounts is not None
        self._call = 0 if amounts is None else recorder.calls
        self._start = self._mark = self._now = recorder.now()
        self._held: list[Event] = []
        self._has_loaded = self._is_paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the trace's clock, so that the work of recording does not count. Pauses nest."""
        if self._is_paused:
            yield
            return
        self._now, self._is_paused = self._recorder.now(), True
        try:
            yield
        finally:
            self._recorder.origin, self._mark = time.monotonic() - self._now, self._now
            self._is_paused = False

    @property
    def last_step(self) -> tuple[float, float]:
        """The start, by `time.monotonic`, and the seconds of the step before the current pause."""
        return self._recorder.origin + self._mark, self._now - self._mark

    def weights(self, uploaded_bytes: int | None = None) -> None:
        """Records the loading of the weights. The default for a GPU's bytes is the plan's."""
        with self.paused():
            self._has_loaded, once = True, Command.TRANSFER_HOST_TO_DEVICE_ONCE
            for device in self.manifest.devices:
                is_planned = device == CPU or uploaded_bytes is None
                size = self._weight_bytes(device) if is_planned else uploaded_bytes
                if size and device == CPU:
                    self._add(once, device, _WEIGHTS, size, "mapped from the file, not copied")
                elif size:
                    self._add(Command.ALLOC, device, _WEIGHTS, size, is_timed=False)
                    self._add(once, device, _WEIGHTS, size)

    def argument(
        self, position: int, size: int, *, is_there: bool = False, is_shared: bool = False
    ) -> None:
        """Records an argument that was on its GPU already, is read in place, or else was copied."""
        with self.paused():
            device = self.manifest.device_of_operand(position)
            name = self.manifest.signature.inputs[position].name
            if is_there:
                self._add(Command.ON_DEVICE, device, name, size)
                return
            if not is_shared:
                self._held.append(self._add(Command.ALLOC, device, name, size, is_timed=False))
            note = "read in place, not copied" if is_shared else ""
            self._add(Command.TRANSFER_HOST_TO_DEVICE_ALWAYS, device, name, size, note)

    def residents(self) -> None:
        """Records the weights and the state that are on each device as the call starts."""
        with self.paused():
            signature, state_bytes = self.manifest.signature, Counter[str]()
            for at, spec in enumerate(signature.state, len(signature.inputs)):
                state_bytes[self.manifest.device_of_operand(at)] += spec.byte_length()
            for device in self.manifest.devices:
                if (size := self._weight_bytes(device)) and not self._has_loaded:
                    self._add(Command.ON_DEVICE, device, _WEIGHTS, size)
                if state_bytes[device]:
                    self._add(Command.ON_DEVICE, device, "state", state_bytes[device])

    def commands(self, events: Iterable[Event], held: Iterable[Event]) -> None:
        """Records what the devices ran since the last pause, and the allocations still held.

        The events are timed by `time.monotonic`.
        """
        with self.paused():
            origin, own = self._recorder.origin, self._recorder.trace.events
            own += (replace(x, start=x.start - origin, call=self._call) for x in events)
            self._held += held

    def result(
        self, position: int, size: int, *, stays: bool = False, is_shared: bool = False
    ) -> None:
        """Records a result that stays on its GPU, is handed over, or else was copied."""
        with self.paused():
            device = self.manifest.device_of_result(position)
            name = self.manifest.signature.results[position].name
            if stays:
                self._add(Command.ON_DEVICE, device, name, size, "stays there")
            else:
                note = "handed over, not copied" if is_shared else ""
                self._add(Command.TRANSFER_DEVICE_TO_HOST, device, name, size, note)

    @contextmanager
    def call(self, keeps_results: bool) -> Iterator["EventLog"]:
        """Surrounds a call, and records its end with the release of what it still holds."""
        try:
            yield self
        except Error as failure:
            self._end(keeps_results, failure)
            raise
        self._end(keeps_results, None)

    def _end(self, keeps_results: bool, failure: Error | None) -> None:
        with self.paused():
            signature = self.manifest.signature
            keeps_results |= len(signature.in_place) < len(signature.state)
            for each in self._held:
                lasts = each.name == RESULTS and (keeps_results or each.device == CPU)
                note = PERSISTED if lasts else FREED
                self._add(Command.DEALLOC, each.device, each.name, each.bytes, note, is_timed=False)
            self._mark, device = self._start, self.manifest.devices[0]
            note = f"call {self._call}" + (f" failed: {failure}" if failure else "")
            self._add(Command.END, device, self.manifest.title, None, note)

    def _add(
        self,
        command: Command,
        device: str,
        name: str,
        size: int | None,
        note: str = "",
        is_timed: bool = True,
    ) -> Event:
        is_timed &= command is not Command.ON_DEVICE
        start = self._now if command is Command.DEALLOC else self._mark
        seconds = self._now - start if is_timed else None
        event = Event(command, device, name, size, start, seconds, note, self._call)
        self._recorder.trace.events.append(event)
        return event

    def _weight_bytes(self, device: str) -> int:
        return int(self.manifest.memory.scopes[device][Scope.WEIGHTS])
