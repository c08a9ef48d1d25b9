"""Collects the events of one call, or of one load, as an engine goes through its steps."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tilewright_runtime import tensors
from tilewright_runtime.backends.iree.devices import Binding
from tilewright_runtime.backends.native.engine import NativeEngine
from tilewright_runtime.errors import Error
from tilewright_runtime.format.costs import Amounts, Scope
from tilewright_runtime.format.manifest import CPU, GPU, Manifest
from tilewright_runtime.tracing import naming, native
from tilewright_runtime.tracing.drivers import Drivers
from tilewright_runtime.tracing.events import FREED, PERSISTED, Command, Event, Trace

_WEIGHTS = "weights"


class Recorder:
    """What lasts from one call to the next."""

    def __init__(self) -> None:
        self.trace, self.calls = Trace(), 0
        self.origin = time.monotonic()
        """IREE reads the same clock."""

    def now(self) -> float:
        return time.monotonic() - self.origin

    def note(self, text: str) -> None:
        if text not in self.trace.notes:
            self.trace.notes.append(text)


class EventLog:
    """Each step is timed from the end of the one before."""

    def __init__(
        self, recorder: Recorder, manifest: Manifest, amounts: Amounts | None = None
    ) -> None:
        """A load has no amounts."""
        self._recorder, self._manifest, self._amounts = recorder, manifest, amounts or Amounts()
        recorder.calls += amounts is not None
        self._call = 0 if amounts is None else recorder.calls
        self._start = self._mark = self._now = recorder.now()
        self._held: list[Event] = []
        self._commands: list[Event] = []
        self._has_loaded = False

    @contextmanager
    def loading(self, binding: Binding) -> Iterator[None]:
        before = {name: _allocated(device) for name, device in binding.devices.items()}
        self._mark = self._recorder.now()
        yield
        with self._paused():
            self._has_loaded = True
            for name, device in binding.devices.items():
                if name == CPU:
                    self.mapped_weights()
                else:
                    self._add_upload(_allocated(device) - before[name])

    def mapped_weights(self) -> None:
        with self._paused():
            self._has_loaded, note = True, "mapped from the file, not copied"
            if size := self._weight_bytes(CPU):
                self._add(Command.TRANSFER_HOST_TO_DEVICE_ONCE, CPU, _WEIGHTS, size, note)

    def native_call(self, engine: NativeEngine, arguments: Sequence[Any]) -> list[Any]:
        """Makes the call, and records it."""
        manifest, entry = self._manifest, engine.entries[self._manifest.entry]
        arrays = entry.arrays(arguments)
        with self._paused():
            for at, (spec, array) in enumerate(zip(manifest.signature.inputs, arrays, strict=True)):
                is_aligned = array.ctypes.data % manifest.alignments[at] == 0
                is_shared = is_aligned and tensors.overlap(arguments[at], array)
                self._add_argument(CPU, spec.name, array.nbytes, is_shared)
            self._add_residents({CPU: sum(each.nbytes for each in engine.state())})
            engine.start_trace()
        try:
            results = entry.run_arrays(arrays, arguments)
        finally:
            self._add_steps(engine.end_trace)
        for position, result in enumerate(results):
            self.result(position, result.nbytes, is_native=True)
        return results

    def uploaded_weights(self) -> None:
        with self._paused():
            self._has_loaded = True
            self._add_upload(self._weight_bytes(GPU))

    @contextmanager
    def recording_steps(self, state_bytes: int) -> Iterator[list[list[int]]]:
        """Yields the list to which host code for a GPU adds the words of each `Step`."""
        with self._paused():
            self._add_residents({GPU: state_bytes})
        steps: list[list[int]] = []
        try:
            yield steps
        finally:
            self._add_steps(lambda: steps)

    def gpu_argument(self, position: int, size: int, is_copied: bool) -> None:
        with self._paused():
            name = self._manifest.signature.inputs[position].name
            if is_copied:
                self._add_argument(GPU, name, size, is_shared=False)
            else:
                self._add(Command.ON_DEVICE, GPU, name, size)

    def argument(self, position: int, given: Any, view: Any) -> None:
        """Once `view` stands for what the caller gave."""
        with self._paused():
            device, view = self._manifest.device_of_operand(position), tensors.as_view(view)
            name, size = self._manifest.signature.inputs[position].name, view.byte_length
            if getattr(given, "view", None) is view or (
                device != CPU and tensors.is_on_cuda(given)
            ):
                self._add(Command.ON_DEVICE, device, name, size)
            else:
                self._add_argument(
                    device, name, size, device == CPU and tensors.lies_in(view, given)
                )

    @contextmanager
    def invoking(self, binding: Binding, operands: Sequence[Any]) -> Iterator[None]:
        with self._paused():
            state = Counter[str]()
            for at in range(len(self._manifest.signature.inputs), len(operands)):
                size = tensors.as_view(operands[at]).byte_length
                state[self._manifest.device_of_operand(at)] += size
            self._add_residents(state)
            drivers = Drivers(binding, self._manifest.gpu, self._recorder.note)
        try:
            yield
        finally:
            origin = self._recorder.origin
            with self._paused():
                found = drivers.stop(origin + self._mark, self._now - self._mark)
                self._commands = [
                    replace(x, start=x.start - origin, call=self._call) for x in found
                ]

    def returned(self, views: Sequence[Any]) -> None:
        """What the entry point returned. It tells the results' memory from the transients'."""
        with self._paused():
            manifest, fresh = self._manifest, Counter[str]()
            state = len(views) - len(manifest.signature.state)
            for at, view in enumerate(views):
                device = manifest.device_of_result(at)
                is_copied_later = device == CPU and at in manifest.borrowed
                if not is_copied_later and at - state not in manifest.signature.in_place:
                    fresh[device] += tensors.as_view(view).byte_length
            self._flush(fresh)

    def result(
        self, position: int, size: int, stays: bool = False, is_native: bool = False
    ) -> None:
        """Once the caller's tensor is made."""
        with self._paused():
            manifest = self._manifest
            device = manifest.device_of_result(position)
            name = manifest.signature.results[position].name
            is_shared = device == CPU and (is_native or position not in manifest.borrowed)
            if stays:
                self._add(Command.ON_DEVICE, device, name, size, "stays there")
            else:
                note = "handed over, not copied" if is_shared else ""
                self._add(Command.TRANSFER_DEVICE_TO_HOST, device, name, size, note)

    @contextmanager
    def call(self, keeps_results: bool) -> Iterator["EventLog"]:
        try:
            yield self
        except Error as failure:
            self._end(keeps_results, failure)
            raise
        self._end(keeps_results, None)

    def _end(self, keeps_results: bool, failure: Error | None) -> None:
        with self._paused():
            self._flush({})
            signature = self._manifest.signature
            keeps_results |= len(signature.in_place) < len(signature.state)
            for each in self._held:
                lasts = each.name == naming.RESULTS and (keeps_results or each.device == CPU)
                note = PERSISTED if lasts else FREED
                self._add(Command.DEALLOC, each.device, each.name, each.bytes, note, is_timed=False)
            self._mark, device = self._start, self._manifest.devices[0]
            note = f"call {self._call}" + (f" failed: {failure}" if failure else "")
            self._add(Command.END, device, self._manifest.title, None, note)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """The trace's clock stands still while we do the recording's own work."""
        self._now = self._recorder.now()
        try:
            yield
        finally:
            self._recorder.origin, self._mark = time.monotonic() - self._now, self._now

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

    def _add_upload(self, size: int) -> None:
        if size:
            self._add(Command.ALLOC, GPU, _WEIGHTS, size, is_timed=False)
            self._add(Command.TRANSFER_HOST_TO_DEVICE_ONCE, GPU, _WEIGHTS, size)

    def _add_steps(self, read: Callable[[], list[list[int]]]) -> None:
        origin = self._recorder.origin
        with self._paused():
            events, held = native.events_of(read(), self._manifest, self._amounts)
            events = [replace(x, start=x.start - origin, call=self._call) for x in events]
            self._recorder.trace.events += events
            self._held += held

    def _weight_bytes(self, device: str) -> int:
        return int(self._manifest.memory.scopes[device][Scope.WEIGHTS])

    def _add_argument(self, device: str, name: str, size: int, is_shared: bool) -> None:
        if not is_shared:
            self._held.append(self._add(Command.ALLOC, device, name, size, is_timed=False))
        note = "read in place, not copied" if is_shared else ""
        self._add(Command.TRANSFER_HOST_TO_DEVICE_ALWAYS, device, name, size, note)

    def _add_residents(self, state: Mapping[str, int]) -> None:
        for device in self._manifest.devices:
            if (size := self._weight_bytes(device)) and not self._has_loaded:
                self._add(Command.ON_DEVICE, device, _WEIGHTS, size)
            if state[device]:
                self._add(Command.ON_DEVICE, device, "state", state[device])

    def _flush(self, result_bytes: Mapping[str, int]) -> None:
        events = naming.name_launches(self._commands, self._manifest, self._amounts)
        events.sort(key=lambda event: event.start)
        events, held = naming.name_allocations(naming.name_transfers(events), result_bytes)
        self._recorder.trace.events += events
        self._held, self._commands = [*self._held, *held], []


def _allocated(device: Any) -> int:
    counts = device.allocator.statistics
    return counts["device_bytes_allocated"] - counts["device_bytes_freed"]
