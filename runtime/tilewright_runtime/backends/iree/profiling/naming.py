"""Names the commands of one invocation in the program's terms, since a driver knows only sizes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle, pairwise

from tilewright_runtime.format.costs import Amounts
from tilewright_runtime.format.manifest import GPU, Manifest
from tilewright_runtime.tracing.events import RESULTS, TRANSIENTS, Command, Event, as_launch


def name_launches(events: Sequence[Event], manifest: Manifest, amounts: Amounts) -> list[Event]:
    """Finds each launch's dispatch. Those that share a kernel are told apart by their order."""
    by_kernel = defaultdict[str, list[int]](list)
    for number in manifest.memory.launches:
        by_kernel[manifest.dispatches[number].name].append(number)
    turns = {name: cycle(numbers) for name, numbers in by_kernel.items()}

    def named(event: Event) -> Event:
        if event.command is not Command.LAUNCH or event.name not in turns:
            return event
        return as_launch(event, next(turns[event.name]), manifest, amounts)

    return list(map(named, events))


def name_transfers(events: Sequence[Event]) -> list[Event]:
    """Finds the transfers between devices, each of which shows as a copy on either device."""
    named = list(events)
    queued = [at for at, x in enumerate(events) if (x.command, x.name) == (Command.COPY, "queue")]
    for first, second in pairwise(queued):
        sender, receiver = named[first], named[second]
        is_pair = sender.device != receiver.device and sender.bytes == receiver.bytes
        if is_pair and sender.name == "queue":
            command, on_gpu, on_cpu = Command.TRANSFER_DEVICE_TO_HOST, first, second
            if receiver.device == GPU:
                command, on_gpu, on_cpu = Command.TRANSFER_HOST_TO_DEVICE_ALWAYS, second, first
            named[on_gpu] = replace(named[on_gpu], command=command, name="intermediate")
            named[on_cpu] = replace(named[on_cpu], name="staging")
    return [replace(x, name="") if x.name == "queue" else x for x in named]


def name_allocations(
    events: Sequence[Event], result_bytes: Mapping[str, int]
) -> tuple[list[Event], list[Event]]:
    """Names each allocation, and returns the events and the allocations that are still held.

    The last allocations that are held, up to `result_bytes` on each device, are the results.
    """
    freed = {(x.device, x.name) for x in events if x.command is Command.DEALLOC}
    wanted, named, held = dict(result_bytes), list(events), []
    for at, event in reversed(list(enumerate(events))):
        if event.command in (Command.ALLOC, Command.DEALLOC):
            is_held = (event.device, event.name) not in freed
            is_result = is_held and wanted.get(event.device, 0) > 0
            named[at] = replace(event, name=RESULTS if is_result else TRANSIENTS)
            if is_result:
                wanted[event.device] -= event.bytes or 0
            if is_held:
                held.append(named[at])
    return named, held[::-1]
